// The emulator's stand-in for HIP's microscaling extensions: FP4 and FP8, rounded to nearest, in
// device code. Each conversion of a pair is one gfx950 instruction.
#pragma once

#include <hip/hip_bf16.h>
#include <hip/hip_fp16.h>

using __amd_scale_t = signed char;  // the exponent, without E8M0's bias
using __amd_fp4x2_storage_t = unsigned char;
using __amd_fp4x8_storage_t = unsigned;
using __amd_fp8_storage_t = unsigned char;
using __amd_fp8x2_storage_t = unsigned short;
using __amd_fp16_storage_t = _Float16;
using __amd_bf16_storage_t = __bf16;
#define EMULATOR_VECTOR(name, T, n) typedef T __amd_##name##x##n##_storage_t __attribute__((ext_vector_type(n)));
#define EMULATOR_VECTORS(name, T) \
  EMULATOR_VECTOR(name, T, 2) EMULATOR_VECTOR(name, T, 8) EMULATOR_VECTOR(name, T, 32)
EMULATOR_VECTORS(float, float) EMULATOR_VECTORS(fp16, _Float16) EMULATOR_VECTORS(bf16, __bf16)
EMULATOR_VECTOR(float, float, 16) EMULATOR_VECTOR(short, short, 2)
#undef EMULATOR_VECTORS
#undef EMULATOR_VECTOR

enum __amd_fp4_interpretation_t { __AMD_OCP_E2M1 };
enum __amd_fp8_interpretation_t { __AMD_OCP_E4M3, __AMD_OCP_E5M2 };

EMULATOR_BOTH float __amd_scale_to_float(__amd_scale_t scale) {
  return __builtin_bit_cast(float, (scale + 127u & 0xff) << 23);
}

EMULATOR_BOTH unsigned char __amd_extract_fp4(__amd_fp4x2_storage_t pair, size_t index) {
  return index ? pair >> 4 : pair & 15;
}
EMULATOR_BOTH __amd_fp4x2_storage_t __amd_create_fp4x2(unsigned char low, unsigned char high) {
  return low | high << 4;
}
EMULATOR_BOTH __amd_fp4x2_storage_t __amd_extract_fp4x2(__amd_fp4x8_storage_t all, size_t index) {
  return all >> 8 * index;
}
EMULATOR_BOTH __amd_fp4x8_storage_t __amd_create_fp4x8(
    __amd_fp4x2_storage_t a, __amd_fp4x2_storage_t b, __amd_fp4x2_storage_t c, __amd_fp4x2_storage_t d) {
  return a | b << 8 | c << 16 | unsigned(d) << 24;
}
EMULATOR_BOTH __amd_fp8_storage_t __amd_extract_fp8(__amd_fp8x2_storage_t pair, size_t index) {
  return pair >> 8 * index;
}
EMULATOR_BOTH __amd_fp8x2_storage_t __amd_create_fp8x2(__amd_fp8_storage_t low, __amd_fp8_storage_t high) {
  return low | high << 8;
}

#ifdef __HIP__
// `name` is the wide type in HIP's names, `isa` in the instructions', and OPERANDS spells a pair.
#define EMULATOR_CONVERSIONS(name, isa, OPERANDS)                                                   \
  EMULATOR_DEVICE __amd_fp4x2_storage_t __amd_cvt_##name##x2_to_fp4x2_scale(                        \
      __amd_##name##x2_storage_t x, __amd_fp4_interpretation_t, __amd_scale_t scale) {              \
    return __builtin_amdgcn_cvt_scalef32_pk_fp4_##isa(0, OPERANDS(x), __amd_scale_to_float(scale), 0); \
  }                                                                                                 \
  EMULATOR_DEVICE __amd_fp4x8_storage_t __amd_cvt_##name##x8_to_fp4x8_scale(                        \
      __amd_##name##x8_storage_t x, __amd_fp4_interpretation_t, __amd_scale_t scale) {              \
    const float by = __amd_scale_to_float(scale);                                                   \
    unsigned all = __builtin_amdgcn_cvt_scalef32_pk_fp4_##isa(0, OPERANDS(x.s01), by, 0);           \
    all = __builtin_amdgcn_cvt_scalef32_pk_fp4_##isa(all, OPERANDS(x.s23), by, 1);                  \
    all = __builtin_amdgcn_cvt_scalef32_pk_fp4_##isa(all, OPERANDS(x.s45), by, 2);                  \
    return __builtin_amdgcn_cvt_scalef32_pk_fp4_##isa(all, OPERANDS(x.s67), by, 3);                 \
  }                                                                                                 \
  EMULATOR_DEVICE __amd_##name##x2_storage_t __amd_cvt_fp4x2_to_##name##x2_scale(                   \
      __amd_fp4x2_storage_t x, __amd_fp4_interpretation_t, __amd_scale_t scale) {                   \
    return __builtin_amdgcn_cvt_scalef32_pk_##isa##_fp4(x, __amd_scale_to_float(scale), 0);         \
  }                                                                                                 \
  EMULATOR_DEVICE __amd_##name##x8_storage_t __amd_cvt_fp4x8_to_##name##x8_scale(                   \
      __amd_fp4x8_storage_t x, __amd_fp4_interpretation_t, __amd_scale_t scale) {                   \
    const float by = __amd_scale_to_float(scale);                                                   \
    __amd_##name##x8_storage_t all;                                                                 \
    all.s01 = __builtin_amdgcn_cvt_scalef32_pk_##isa##_fp4(x, by, 0);                               \
    all.s23 = __builtin_amdgcn_cvt_scalef32_pk_##isa##_fp4(x, by, 1);                               \
    all.s45 = __builtin_amdgcn_cvt_scalef32_pk_##isa##_fp4(x, by, 2);                               \
    all.s67 = __builtin_amdgcn_cvt_scalef32_pk_##isa##_fp4(x, by, 3);                               \
    return all;                                                                                     \
  }                                                                                                 \
  EMULATOR_DEVICE __amd_fp8x2_storage_t __amd_cvt_##name##x2_to_fp8x2_scale(                        \
      __amd_##name##x2_storage_t x, __amd_fp8_interpretation_t format, __amd_scale_t scale) {       \
    const float by = __amd_scale_to_float(scale);                                                   \
    const __amd_shortx2_storage_t none = {};                                                        \
    return format == __AMD_OCP_E4M3                                                                 \
               ? __builtin_amdgcn_cvt_scalef32_pk_fp8_##isa(none, OPERANDS(x), by, false)[0]        \
               : __builtin_amdgcn_cvt_scalef32_pk_bf8_##isa(none, OPERANDS(x), by, false)[0];       \
  }                                                                                                 \
  EMULATOR_DEVICE __amd_##name##x2_storage_t __amd_cvt_fp8x2_to_##name##x2_scale(                   \
      __amd_fp8x2_storage_t x, __amd_fp8_interpretation_t format, __amd_scale_t scale) {            \
    const float by = __amd_scale_to_float(scale);                                                   \
    return format == __AMD_OCP_E4M3 ? __builtin_amdgcn_cvt_scalef32_pk_##isa##_fp8(x, by, false)    \
                                    : __builtin_amdgcn_cvt_scalef32_pk_##isa##_bf8(x, by, false);   \
  }
#define EMULATOR_APART(pair) pair[0], pair[1]
#define EMULATOR_TOGETHER(pair) pair
EMULATOR_CONVERSIONS(float, f32, EMULATOR_APART)
EMULATOR_CONVERSIONS(fp16, f16, EMULATOR_TOGETHER)
EMULATOR_CONVERSIONS(bf16, bf16, EMULATOR_TOGETHER)

EMULATOR_DEVICE float __amd_cvt_fp8_to_float(__amd_fp8_storage_t x, __amd_fp8_interpretation_t format) {
  return __amd_cvt_fp8x2_to_floatx2_scale(x, format, 0)[0];
}
#endif
