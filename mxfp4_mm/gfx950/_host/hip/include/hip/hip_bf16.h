// The emulator's stand-in for HIP's __hip_bfloat16.
#pragma once

#include <hip/hip_runtime.h>

#define EMULATOR_DEVICE static __device__ inline __attribute__((always_inline))
#define EMULATOR_BOTH __host__ __device__ inline __attribute__((always_inline))

struct __hip_bfloat16_raw { unsigned short x; };
struct alignas(4) __hip_bfloat162_raw { unsigned short x, y; };

struct __hip_bfloat16 {
  unsigned short __x;

  __hip_bfloat16() = default;
  EMULATOR_BOTH constexpr __hip_bfloat16(__hip_bfloat16_raw raw) : __x(raw.x) {}
  template <class T, class = std::enable_if_t<__is_arithmetic(T)>>
  EMULATOR_BOTH constexpr __hip_bfloat16(T value) : __x(rounded(value)) {}
  EMULATOR_BOTH constexpr operator __hip_bfloat16_raw() const { return {__x}; }
  EMULATOR_BOTH constexpr operator float() const { return __builtin_bit_cast(float, unsigned(__x) << 16); }

 private:
  template <class T> static EMULATOR_BOTH constexpr unsigned short rounded(T value) {
#ifdef __HIP_DEVICE_COMPILE__
    return __builtin_bit_cast(unsigned short, __bf16(value));
#else  // in integers: the host's compiler would call a library for it
    const unsigned bits = __builtin_bit_cast(unsigned, float(value));
    return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  }
};

typedef __bf16 __bf16_2 __attribute__((ext_vector_type(2)));

struct alignas(4) __hip_bfloat162 {
  __hip_bfloat16 x, y;

  __hip_bfloat162() = default;
  EMULATOR_BOTH constexpr __hip_bfloat162(__hip_bfloat16 low, __hip_bfloat16 high) : x(low), y(high) {}
  EMULATOR_BOTH constexpr __hip_bfloat162(__hip_bfloat162_raw raw)
      : x(__hip_bfloat16_raw{raw.x}), y(__hip_bfloat16_raw{raw.y}) {}
  EMULATOR_BOTH __hip_bfloat162(__bf16_2 pair) : __hip_bfloat162(__builtin_bit_cast(__hip_bfloat162_raw, pair)) {}
  EMULATOR_BOTH constexpr operator __hip_bfloat162_raw() const { return {x.__x, y.__x}; }
  EMULATOR_BOTH operator __bf16_2() const { return __builtin_bit_cast(__bf16_2, *this); }
  EMULATOR_BOTH operator float2() const { return {float(x), float(y)}; }
};

using _Brain = __hip_bfloat16;
using _Brain2 = __hip_bfloat162;

EMULATOR_BOTH _Brain __float2bfloat16(float x) { return x; }
EMULATOR_BOTH _Brain __float2bfloat16_rn(float x) { return x; }
EMULATOR_BOTH _Brain __double2bfloat16(double x) { return x; }
EMULATOR_BOTH _Brain __int2bfloat16_rn(int x) { return float(x); }
EMULATOR_BOTH float __bfloat162float(_Brain x) { return x; }
EMULATOR_BOTH int __bfloat162int_rz(_Brain x) { return float(x); }
EMULATOR_BOTH int __bfloat162int_rn(_Brain x) { return __builtin_rintf(x); }
EMULATOR_BOTH short __bfloat16_as_short(_Brain x) { return x.__x; }
EMULATOR_BOTH ushort __bfloat16_as_ushort(_Brain x) { return x.__x; }
EMULATOR_BOTH _Brain __ushort_as_bfloat16(ushort x) { return __hip_bfloat16_raw{x}; }
EMULATOR_BOTH _Brain __short_as_bfloat16(short x) { return __ushort_as_bfloat16(x); }
EMULATOR_BOTH _Brain2 make_bfloat162(_Brain x, _Brain y) { return {x, y}; }
EMULATOR_BOTH _Brain2 __halves2bfloat162(_Brain x, _Brain y) { return {x, y}; }
EMULATOR_BOTH _Brain2 __bfloat162bfloat162(_Brain x) { return {x, x}; }
EMULATOR_BOTH _Brain2 __floats2bfloat162_rn(float x, float y) { return {x, y}; }
EMULATOR_BOTH _Brain2 __float2bfloat162_rn(float x) { return {x, x}; }
EMULATOR_BOTH _Brain2 __float22bfloat162_rn(float2 x) { return {x.x, x.y}; }
EMULATOR_BOTH _Brain __low2bfloat16(_Brain2 x) { return x.x; }
EMULATOR_BOTH _Brain __high2bfloat16(_Brain2 x) { return x.y; }
EMULATOR_BOTH _Brain2 __low2bfloat162(_Brain2 x) { return {x.x, x.x}; }
EMULATOR_BOTH _Brain2 __high2bfloat162(_Brain2 x) { return {x.y, x.y}; }
EMULATOR_BOTH _Brain2 __lows2bfloat162(_Brain2 x, _Brain2 y) { return {x.x, y.x}; }
EMULATOR_BOTH _Brain2 __highs2bfloat162(_Brain2 x, _Brain2 y) { return {x.y, y.y}; }
EMULATOR_BOTH _Brain2 __lowhigh2highlow(_Brain2 x) { return {x.y, x.x}; }
EMULATOR_BOTH float __low2float(_Brain2 x) { return x.x; }
EMULATOR_BOTH float __high2float(_Brain2 x) { return x.y; }
EMULATOR_BOTH float2 __bfloat1622float2(_Brain2 x) { return x; }

// Each is computed in fp32 and rounded. The compiler narrows that again where the chip can.
#define EMULATOR_BINARY(function, expression)                                                            \
  EMULATOR_BOTH _Brain function(_Brain left, _Brain right) { const float x = left, y = right; return expression; } \
  EMULATOR_BOTH _Brain2 function##2(_Brain2 x, _Brain2 y) { return {function(x.x, y.x), function(x.y, y.y)}; }
#define EMULATOR_OPERATOR(T, sign, function)                                                             \
  EMULATOR_BOTH T operator sign(T x, T y) { return function(x, y); }                                     \
  EMULATOR_BOTH T& operator sign##=(T& x, T y) { return x = function(x, y); }
#define EMULATOR_ARITHMETIC(function, sign)                                                              \
  EMULATOR_BINARY(function, x sign y) EMULATOR_OPERATOR(_Brain, sign, function) EMULATOR_OPERATOR(_Brain2, sign, function##2)
#define EMULATOR_TEST(function, sign)                                                                    \
  EMULATOR_BOTH bool function(_Brain x, _Brain y) { return float(x) sign float(y); }                     \
  EMULATOR_BOTH bool operator sign(_Brain x, _Brain y) { return function(x, y); }
EMULATOR_ARITHMETIC(__hadd, +) EMULATOR_ARITHMETIC(__hsub, -) EMULATOR_ARITHMETIC(__hmul, *) EMULATOR_ARITHMETIC(__hdiv, /)
EMULATOR_BINARY(__hmax, __builtin_fmaxf(x, y)) EMULATOR_BINARY(__hmin, __builtin_fminf(x, y))
EMULATOR_TEST(__heq, ==) EMULATOR_TEST(__hlt, <) EMULATOR_TEST(__hle, <=)
EMULATOR_TEST(__hneu, !=) EMULATOR_TEST(__hgt, >) EMULATOR_TEST(__hge, >=)
EMULATOR_BOTH bool __hne(_Brain x, _Brain y) { return x < y || x > y; }
EMULATOR_BOTH bool __hisnan(_Brain x) { return __builtin_isnan(float(x)); }
EMULATOR_BOTH bool __hisinf(_Brain x) { return __builtin_isinf(float(x)); }
EMULATOR_BOTH _Brain __habs(_Brain x) { return __ushort_as_bfloat16(x.__x & 0x7fff); }
EMULATOR_BOTH _Brain __hneg(_Brain x) { return __ushort_as_bfloat16(x.__x ^ 0x8000); }
EMULATOR_BOTH _Brain operator-(_Brain x) { return __hneg(x); }
EMULATOR_BOTH _Brain __hfma(_Brain x, _Brain y, _Brain z) { return __builtin_fmaf(x, y, z); }
EMULATOR_BOTH _Brain2 __habs2(_Brain2 x) { return {__habs(x.x), __habs(x.y)}; }
EMULATOR_BOTH _Brain2 __hneg2(_Brain2 x) { return {-x.x, -x.y}; }
EMULATOR_BOTH _Brain2 __h2div(_Brain2 x, _Brain2 y) { return x / y; }
EMULATOR_BOTH _Brain2 __hfma2(_Brain2 x, _Brain2 y, _Brain2 z) { return {__hfma(x.x, y.x, z.x), __hfma(x.y, y.y, z.y)}; }

#ifdef __HIP__
#define EMULATOR_UNARY(name, function)                                                                   \
  EMULATOR_DEVICE _Brain h##name(_Brain x) { return function(float(x)); }                                \
  EMULATOR_DEVICE _Brain2 h2##name(_Brain2 x) { return {h##name(x.x), h##name(x.y)}; }
EMULATOR_UNARY(sqrt, sqrtf) EMULATOR_UNARY(rsqrt, rsqrtf) EMULATOR_UNARY(rcp, __frcp_rn) EMULATOR_UNARY(sin, sinf)
EMULATOR_UNARY(exp, expf) EMULATOR_UNARY(exp2, exp2f) EMULATOR_UNARY(log, logf) EMULATOR_UNARY(log2, log2f) EMULATOR_UNARY(cos, cosf)
EMULATOR_UNARY(floor, floorf) EMULATOR_UNARY(ceil, ceilf) EMULATOR_UNARY(rint, rintf) EMULATOR_UNARY(trunc, truncf)

#define EMULATOR_SHUFFLE(T, Bits, function, Lane)                                                        \
  __device__ inline T function(T x, Lane lane, int width = warpSize) {                                   \
    return __builtin_bit_cast(T, Bits(function(int(__builtin_bit_cast(Bits, x)), lane, width)));         \
  }
// The atomic updates the word that holds *address until no other thread has come between.
#define EMULATOR_MOVES(T, Bits)                                                                          \
  EMULATOR_SHUFFLE(T, Bits, __shfl, int) EMULATOR_SHUFFLE(T, Bits, __shfl_up, unsigned)                  \
  EMULATOR_SHUFFLE(T, Bits, __shfl_xor, int) EMULATOR_SHUFFLE(T, Bits, __shfl_down, unsigned)            \
  __device__ inline T __ldg(const T* address) { return *address; }                                       \
  __device__ inline T atomicAdd(T* address, T addend) {                                                  \
    const int shift = size_t(address) % 4 * 8;                                                           \
    auto* word = reinterpret_cast<unsigned*>(reinterpret_cast<char*>(address) - shift / 8);              \
    for (unsigned seen = __hip_atomic_load(word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);;) {        \
      const T old = __builtin_bit_cast(T, Bits(seen >> shift));                                          \
      const unsigned expected = seen, sum = __builtin_bit_cast(Bits, old + addend);                      \
      seen = atomicCAS(word, expected, (seen & ~(unsigned(Bits(~0u)) << shift)) | sum << shift);         \
      if (seen == expected) return old;                                                                  \
    }                                                                                                    \
  }
EMULATOR_MOVES(_Brain, ushort) EMULATOR_MOVES(_Brain2, unsigned)
__device__ inline _Brain unsafeAtomicAdd(_Brain* address, _Brain x) { return atomicAdd(address, x); }
__device__ inline _Brain2 unsafeAtomicAdd(_Brain2* address, _Brain2 x) {
  using Pair = short __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(_Brain2, __builtin_amdgcn_flat_atomic_fadd_v2bf16((Pair*)address, __builtin_bit_cast(Pair, x)));
}
#endif
