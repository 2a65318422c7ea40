// Linked into every library, in place of the C runtime's start-up files.

extern "C" {
void* __real_dlopen(const char* name, int flags);
void* __real_fopen(const char* path, const char* mode);
#if PROGRAM
int __cxa_atexit(void (*)(void*), void*, void*);
#endif
const char* emulator_library(const char* name);
const char* emulator_file(const char* path);

#pragma GCC visibility push(hidden)
void* __dso_handle = &__dso_handle;
#if PROGRAM
int atexit(void (*function)()) { return __cxa_atexit((void (*)(void*))function, nullptr, nullptr); }
#else  // a static object's destructor would call into Python after Python has gone
int atexit(void (*)()) { return 0; }
int __cxa_atexit(void (*)(void*), void*, void*) { return 0; }
int __cxa_thread_atexit(void (*)(void*), void*, void*) { return 0; }
#endif

// C code finds the runner's libraries and files where Python does. Null means "as it is".
void* __wrap_dlopen(const char* name, int flags) {
  const char* ours = name ? emulator_library(name) : nullptr;
  return __real_dlopen(ours ? ours : name, flags);
}
void* __wrap_fopen(const char* path, const char* mode) {
  const char* ours = emulator_file(path);
  return __real_fopen(ours ? ours : path, mode);
}
#pragma GCC visibility pop
}
