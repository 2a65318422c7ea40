// Gated activations, as `Gate` in call.py describes them. The macro GATE names the function.
#pragma once
#include "mxfp4.cuh"

enum : u32 { SILU, GELU, GELU_TANH, RELU };

struct Gate {
  float alpha, limit, offset;

  DEVICE static float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

  // Every comparison is false for a NaN, which so passes through.
  DEVICE float operator()(float g, float u) const {
    g = g > limit ? limit : g;
    u = (u > limit ? limit : u < -limit ? -limit : u) + offset;
    if (GATE == SILU) return g * sigmoid(alpha * g) * u;
    if (GATE == GELU) return g * 0.5f * (1 + erff(g * 0.70710678f)) * u;
    if (GATE == GELU_TANH) return g * sigmoid(1.59576912f * (g + 0.044715f * g * g * g)) * u;
    return (g < 0 ? 0 : g) * u;
  }
};
