// clang and Triton call these functions for printf and assertions. ROCm's own wait for a thread on
// the host; these append records to a buffer, which printing.py reads when the kernel has ended.

#define GLOBAL __attribute__((address_space(1)))
#define CONSTANT __attribute__((address_space(4)))
#define INLINE __attribute__((always_inline))
#define ADD(counter, value) __scoped_atomic_fetch_add(&counter, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE)

enum { TO_STDERR, STRING, NUMBERS, HOSTCALL_SLOT = 10 };
struct Buffer { unsigned long asked; unsigned messages, capacity; char records[]; };
struct Record { unsigned message, kind; unsigned long length; };  // then the bytes, padded to 8

static INLINE GLOBAL struct Buffer* buffer() {
  return ((GLOBAL struct Buffer* CONSTANT*)__builtin_amdgcn_implicitarg_ptr())[HOSTCALL_SLOT];
}

static INLINE long append(long message, unsigned kind, const void* bytes, unsigned long length) {
  const unsigned long size = sizeof(struct Record) + (length + 7 & ~7ul), at = ADD(buffer()->asked, size);
  if (at + size > buffer()->capacity) return message;
  GLOBAL struct Record* record = (GLOBAL struct Record*)(buffer()->records + at);
  *record = (struct Record){message, kind, length};
  __builtin_memcpy(record + 1, bytes, length);
  return message;
}

INLINE long __ockl_printf_begin(long version) { return ADD(buffer()->messages, 1) + 1; }
INLINE long __ockl_fprintf_stderr_begin() { return append(__ockl_printf_begin(0), TO_STDERR, 0, 0); }

#define APPENDERS(name)                                                                                   \
  INLINE long name##_append_string_n(long message, const char* text, long length, int last) {             \
    return append(message, STRING, text, length);                                                         \
  }                                                                                                       \
  INLINE long name##_append_args(long message, int count, long a, long b, long c, long d, long e, long f, \
                                 long g, int last) {                                                      \
    return append(message, NUMBERS + count, (long[]){a, b, c, d, e, f, g}, 7 * sizeof(long));             \
  }
APPENDERS(__ockl_printf)
APPENDERS(__ockl_fprintf)
