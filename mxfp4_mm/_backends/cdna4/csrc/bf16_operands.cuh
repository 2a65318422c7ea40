// W4A16: A stays bf16, and B is decoded to bf16.
#pragma once
#include "gfx950.cuh"

typedef Block Weights;

// A lane's block, which stays in LDS until it is multiplied. A whole stage of these would take so
// many registers that a CU held only one workgroup.
struct Activations {
  const Words* units[4];
};

// A fragment's k-tile in LDS. The xor keeps the reads off each other's banks.
struct SharedActivations {
  Words units[FRAG_M][16];
  static DEVICE u32 place(u32 row, u32 unit) { return unit ^ (row + 4) % 16; }

  DEVICE void put(u32 row, u32 half_block, const HalfBlock& values) {
    UNROLLED (u32 i = 0; i < 2; ++i) units[row][place(row, 2 * half_block + i)] = values[i];
  }

  DEVICE Activations get(u32 lane) const {
    const u32 row = lane_row(lane), first = 4 * lane_block(lane);
    Activations block;
    UNROLLED (u32 i = 0; i < 4; ++i) block.units[i] = &units[row][place(row, first + i)];
    return block;
  }
};

DEVICE Weights decode(const Array<Words, 1>& codes, const Array<u32, 1>& scales) {
  const float scale = __builtin_bit_cast(float, (scales[0] & 0xFF) << 23);
#define PAIR(word, byte) \
  __builtin_bit_cast(u32, __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, byte))
  Weights out;
  UNROLLED (u32 i = 0; i < 4; ++i) {
    const u32 word = codes[0].word[i];
    out[i] = {PAIR(word, 0), PAIR(word, 1), PAIR(word, 2), PAIR(word, 3)};
  }
  return out;
}

DEVICE void multiply(Sums& sums, const Words& b, const Words& a) {
  typedef Vector<__bf16, 8> Eight;
  sums = __builtin_bit_cast(Sums, __builtin_amdgcn_mfma_f32_16x16x32_bf16(
      __builtin_bit_cast(Eight, b), __builtin_bit_cast(Eight, a),
      __builtin_bit_cast(Vector<float, 4>, sums), 0, 0, 0));
}

// Any order of k serves if both operands share it, so a lane keeps to its own block.
DEVICE void multiply(Sums& sums, const Weights& b, const Activations& a) {
  UNROLLED (u32 i = 0; i < 4; ++i) multiply(sums, b[i], *a.units[i]);
}
