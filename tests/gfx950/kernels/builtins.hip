// The compiler's own spelling and spacing of instructions that only builtins reach.
#include "launch.h"

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));
template <class T, int N>
__device__ Vector<T, N> load(const u32* in) {
  return reinterpret_cast<const Vector<T, N>*>(in)[THREAD];
}

KERNEL(fp6_round_trip_and_product) {
  auto ones = load<float, 16>(in);
  auto codes = __builtin_amdgcn_cvt_scalef32_2xpk16_fp6_f32(ones, ones, 1.0f);
  auto again = __builtin_amdgcn_cvt_scalef32_sr_pk32_bf6_f32(
      __builtin_amdgcn_cvt_scalef32_pk32_f32_fp6(codes, 2.0f), in[THREAD], 1.0f);
  i32x8 a = {}, b = {};
  for (int i = 0; i < 6; ++i) a[i] = codes[i], b[i] = again[i];
  f32x4 sums = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, f32x4{}, 2, 3, 0, 0, 0, 0);
  out[THREAD] = sums[0] + sums[3];
}

KERNEL(stochastic_bytes) {
  u32 word = n, noise = __builtin_amdgcn_prng_b32(in[THREAD]);
  word = __builtin_amdgcn_cvt_scalef32_sr_pk_fp4_f32(word, load<float, 2>(in), noise, 1.0f, 0);
  word = __builtin_amdgcn_cvt_scalef32_sr_fp8_f32(word, load<float, 2>(in)[0], noise, 2.0f, 1);
  word = __builtin_amdgcn_cvt_sr_bf8_f32(load<float, 2>(in)[1], noise, word, 2);
  out[THREAD] = word & 0xFFFFFF;  // clang 20 loses the old word in the first of these
}

KERNEL(sparse_products) {
  auto a = __builtin_convertvector(load<float, 8>(in), Vector<_Float16, 8>);
  auto b = __builtin_convertvector(load<float, 16>(in), Vector<_Float16, 16>);
  f32x4 sums = __builtin_amdgcn_smfmac_f32_16x16x64_f16(a, b, f32x4{}, 0x44444444, 0, 1);
  int places = sums[0] > 0 ? 0xEE : 0x44;
  sums = __builtin_amdgcn_smfmac_f32_16x16x32_f16(a.lo, b.lo, sums, places, 0, 0);
  out[THREAD] = sums[1];
}

KERNEL(double_products) {
  double one = load<float, 2>(in)[0];
  auto sums = __builtin_amdgcn_mfma_f64_16x16x4f64(one, one, Vector<double, 4>{}, 0, 0, 0);
  double sum = __builtin_amdgcn_mfma_f64_4x4x4f64(sums[2], one, 0, 0, 0, 2);
  sum = __builtin_amdgcn_mfma_f64_4x4x4f64(one, one, sum, 0, 0, 0);
  out[THREAD] = __builtin_fma(sum, -one, one);
}

KERNEL(clocks) {
  long cycles = clock64(), ticks = wall_clock64();
  __builtin_amdgcn_s_sleep(100);
  out[THREAD] = (clock64() - cycles) / 6400 + (wall_clock64() - ticks) / 266 + __smid();
}

KERNEL(sine) {
  reinterpret_cast<double*>(out)[THREAD] = sin(reinterpret_cast<const double*>(in)[THREAD]);
}
