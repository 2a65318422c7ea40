// W4A4: A is quantised, and the matrix unit multiplies FP4 by FP4.
#pragma once
#include "gfx950.cuh"

struct Operand { Words codes; u32 scale; };  // the matrix instruction reads the scale's low byte
typedef Operand Activations, Weights;

// A fragment's k-tile in LDS. The xor keeps both the writes and the reads off each other's banks.
struct SharedActivations {
  Words codes[WAVE];
  u32 scales[WAVE];
  static DEVICE u32 place(u32 row, u32 block) { return block * FRAG_M + (row ^ 2 * block); }

  // Two adjacent lanes quantise a block, half each.
  DEVICE void put(u32 row, u32 half_block, const HalfBlock& values) {
    Vector<unsigned short, 2> halves = 0;
    Vector<u32, 2> out;
    UNROLLED (u32 i = 0; i < 8; ++i) {
      const u32 sizes = values[i / 4].word[i % 4] & both(MAGNITUDE);
      halves = __builtin_elementwise_max(halves, __builtin_bit_cast(decltype(halves), sizes));
      out[i % 2] = sizes;  // the converts overwrite it; a dead value costs no move
    }
    constexpr int SWAP_NEIGHBOURS = 0xB1;
    const u32 own = halves.x > halves.y ? halves.x : halves.y;
    const u32 other = __builtin_amdgcn_update_dpp(0, own, SWAP_NEIGHBOURS, 15, 15, true);
    put(row, half_block, values, __builtin_elementwise_max(own, other), out);
  }

  DEVICE void put(u32 row, u32 half_block, HalfBlock values, u32 largest, Vector<u32, 2> out) {
    const u32 exponent = (largest + ROUND_UP) >> FRACTION_BITS;
    const u32 scale = __builtin_elementwise_max(exponent, FP4_EXPONENT + 1) - FP4_EXPONENT;
    // Each convert writes one byte. Taking the words in turn spares a wait between two such writes.
#define CONVERT(byte) \
  UNROLLED (int i = 0; i < 2; ++i) \
    out[i] = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16( \
        out[i], __builtin_bit_cast(Vector<__bf16, 2>, values[i].word[byte]), \
        __builtin_bit_cast(float, scale << 23), byte)
    CONVERT(0); CONVERT(1); CONVERT(2); CONVERT(3);
    __builtin_memcpy((u64*)&codes[place(row, half_block / 2)] + half_block % 2, &out, 8);
    scales[4 * row + half_block / 2] = exponent >= NAN_SCALE ? NAN_SCALE : scale;
  }

  DEVICE Operand get(u32 lane) const {
    const u32 row = lane_row(lane), block = lane_block(lane);
    return {codes[place(row, block)], scales[4 * row + block]};
  }
};

DEVICE Weights decode(const Array<Words, 1>& codes, const Array<u32, 1>& scales) {
  return {codes[0], scales[0]};
}

DEVICE Vector<int, 8> widen(const Words& codes) {  // FP4 leaves the operand's upper half unused
  auto low = __builtin_bit_cast(Vector<int, 4>, codes);
  return __builtin_shufflevector(low, low, 0, 1, 2, 3, -1, -1, -1, -1);
}

DEVICE void multiply(Sums& sums, const Weights& b, const Activations& a) {
  constexpr int FP4 = 4;
  sums = __builtin_bit_cast(Sums, __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
      widen(b.codes), widen(a.codes), __builtin_bit_cast(Vector<float, 4>, sums),
      FP4, FP4, 0, b.scale, 0, a.scale));
}
