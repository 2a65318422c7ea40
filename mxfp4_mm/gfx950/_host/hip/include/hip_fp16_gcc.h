// What AMD's hip_fp16.h includes in a C++ file: the types, and conversions to and from float.
#pragma once

struct __half_raw { unsigned short x; };
struct __half {
  _Float16 data;
  __half() = default;
  __half(__half_raw raw) : data(__builtin_bit_cast(_Float16, raw)) {}
  __half(float value) : data(value) {}
  operator __half_raw() const { return __builtin_bit_cast(__half_raw, data); }
  operator float() const { return data; }
};
struct alignas(4) __half2 { __half x, y; };
using half = __half;
using half2 = __half2;

inline __half __float2half(float x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline __half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline __half2 __float2half2_rn(float x) { return {x, x}; }
inline float __half2float(__half x) { return x; }
inline float __low2float(__half2 pair) { return pair.x; }
inline float __high2float(__half2 pair) { return pair.y; }
