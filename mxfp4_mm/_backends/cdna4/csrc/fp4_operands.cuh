// W4A4: A is quantised, and the matrix unit multiplies FP4 by FP4.
#pragma once
#include "gfx950.cuh"

struct Operand { Words codes; u32 scale; };  // the matrix instruction reads the scale's low byte
typedef Operand Activations, Weights;

struct SharedActivations {  // a fragment's k-tile in LDS
  Words codes[WAVE];
  u32 scales[WAVE];
  DEVICE void put(u32 lane, const Operand& a) { codes[lane] = a.codes, scales[lane] = a.scale; }
  DEVICE Operand get(u32 lane) const { return {codes[lane], scales[lane]}; }
};

DEVICE Activations quantise(const Block& block) {
  Activations out;
  Vector<unsigned short, 2> halves = 0;
  UNROLLED (u32 i = 0; i < BLOCK / 2; ++i) {
    u32 magnitudes = block[i / 4].word[i % 4] & both(MAGNITUDE);
    halves = __builtin_elementwise_max(halves, __builtin_bit_cast(decltype(halves), magnitudes));
    out.codes.word[i % 4] = magnitudes;  // the converts overwrite it; a dead value costs no move
  }
  u32 exponent = ((halves.x > halves.y ? halves.x : halves.y) + ROUND_UP) >> FRACTION_BITS;
  u32 scale = __builtin_elementwise_max(exponent, FP4_EXPONENT + 1) - FP4_EXPONENT;
  // Each convert writes one byte. Going round the words spares the wait between two such writes.
#define CONVERT(byte) \
  UNROLLED (int i = 0; i < 4; ++i) \
    out.codes.word[i] = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16( \
        out.codes.word[i], __builtin_bit_cast(Vector<__bf16, 2>, block[i].word[byte]), \
        __builtin_bit_cast(float, scale << 23), byte)
  CONVERT(0); CONVERT(1); CONVERT(2); CONVERT(3);
  out.scale = exponent >= NAN_SCALE ? NAN_SCALE : scale;
  return out;
}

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
