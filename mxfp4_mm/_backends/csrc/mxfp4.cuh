// MXFP4's sizes and layouts, and the types that every kernel uses.
#pragma once

typedef unsigned u32;
typedef unsigned long long u64;
#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll") for

// A block is the values of a row that share a scale. A fragment is what one matrix instruction
// takes or gives: of B, it is FRAG_N rows.
constexpr u32 BLOCK = 32, K_TILE = 128, FRAG_N = 16;

// B_shuffle is [fragment][block][row of the fragment][16 bytes], the even value in the low nibble.
constexpr u32 BF16_BYTES = 2, A_K_TILE_BYTES = K_TILE * BF16_BYTES;
constexpr u32 B_K_TILE_BYTES = FRAG_N * K_TILE / 2;

// B_scale_sh is made of scale tiles, each for a pair of fragments by two k-tiles:
// [pair][k-tile / 2][block of the k-tile][row of the fragment][k-tile % 2][fragment % 2].
// Its padding holds anything, NaN included, and must never reach a sum.
constexpr u32 SCALE_TILE_BYTES = 256, SCALE_ROW_STRIDE = 4, SCALE_K_STRIDE = 2;

// The scale rule, on the bits of a bf16. ROUND_UP carries into the exponent from 1.75 up.
constexpr u32 MAGNITUDE = 0x7FFF, FRACTION_BITS = 7, ROUND_UP = 0x20;
constexpr u32 FP4_EXPONENT = 2, NAN_SCALE = 255;  // the largest code's exponent; a scale byte

struct alignas(16) Words { u32 word[4]; };   // 8 bf16 values, or a block of 32 codes
struct alignas(16) Sums { float item[4]; };  // a lane's share of a fragment of C

DEVICE void operator+=(Sums& sums, const Sums more) {
  UNROLLED (u32 i = 0; i < 4; ++i) sums.item[i] += more.item[i];
}

template <class T, u32 N> struct Array {
  T item[N];
  DEVICE T& operator[](u32 i) { return item[i]; }
  DEVICE const T& operator[](u32 i) const { return item[i]; }
};
typedef Array<Words, 4> Block;  // 32 bf16 values
typedef Array<Words, 2> HalfBlock;

struct Problem {
  const char *a, *b, *scales;
  char* c;
  u32 a_pitch, m, n, k;  // the pitch is in bytes
};

DEVICE constexpr u32 ceil_div(u32 x, u32 y) { return (x + y - 1) / y; }
DEVICE constexpr u32 least(u32 x, u32 y) { return x < y ? x : y; }
DEVICE constexpr u32 both(u32 half) { return half * 0x10001; }
