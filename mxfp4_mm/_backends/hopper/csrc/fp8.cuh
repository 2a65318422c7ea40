// MXFP4 as FP8. E5M2 holds every code exactly, under any scale up to SPAN powers of two below the
// largest of its row, the row's `top`. So a row of A or of B becomes E5M2 values and one factor.
// A row that does not fit is unheld, and its outputs are worked out again in bf16.
#pragma once
#include "operands.cuh"

constexpr u32 SPAN = 26;
constexpr u32 TOP_POWER = 13;  // under the top scale a code is its value * 2^13, and 6 just fits
constexpr u32 LOWEST_TOP = 127 - 60, HIGHEST_TOP = 127 + 60;  // two factors multiply in fp32
constexpr float UNHELD = 0;  // in place of a factor

DEVICE float factor_of_row(u32 top, bool lost) {
  if (top == NAN_SCALE) return __uint_as_float(~0u);
  return lost || top > HIGHEST_TOP ? UNHELD : __uint_as_float((top - TOP_POWER) << 23);
}
DEVICE u32 top_of(float factor) { return (__float_as_uint(factor) >> 23) + TOP_POWER; }

struct Factors { float *of_a, *of_b; };
