// What a launcher is handed, by plans.py, which packs the same fields, or by shortcuts.cpp.
#pragma once

struct Call {
  const char *a, *b, *scales;
  char* c;
  const char* bias;  // null, or n bf16 values to add to each rounded row
  char* scratch;
  struct CUstream_st* stream;
  unsigned a_pitch, m, n, k, splits, units;
};

typedef const char* Launcher(const Call*);  // returns null, or the text of the error
