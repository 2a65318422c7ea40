// Gated activations, as `Gate` in call.py describes them. The macro GATE names the function.
#pragma once
#include "mxfp4.cuh"

enum : u32 { SILU, GELU, GELU_TANH, RELU };

struct Gate {
  float alpha, limit, offset;

  // Every comparison is false for a NaN, which so passes through.
  DEVICE float operator()(float g, float u) const { return activated(capped(g)) * shifted(u); }

  // The gradients of g and u, from that of the result. As in torch, a limit itself is inside.
  DEVICE void backward(float g, float u, float d, float& d_g, float& d_u) const {
    d_g = g <= limit ? d * shifted(u) * slope(g) : 0;
    d_u = fabsf(u) <= limit ? d * activated(capped(g)) : 0;
  }

 private:
  static constexpr float TANH_SCALE = 1.59576912f, TANH_CUBIC = 0.044715f;

  DEVICE float capped(float g) const { return g > limit ? limit : g; }
  DEVICE float shifted(float u) const { return (u < -limit ? -limit : capped(u)) + offset; }
  DEVICE static float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

  // How much of g a smooth function lets through.
  DEVICE float share(float g) const {
    if (GATE == GELU) return 0.5f * (1 + erff(g * 0.70710678f));
    return sigmoid(GATE == SILU ? alpha * g : TANH_SCALE * (g + TANH_CUBIC * g * g * g));
  }
  DEVICE float activated(float g) const { return GATE != RELU ? g * share(g) : g < 0 ? 0 : g; }

  DEVICE float slope(float g) const {
    if (GATE == RELU) return g > 0;
    const float own = share(g);
    if (GATE == GELU) return own + g * 0.39894228f * __expf(-0.5f * g * g);
    const float inner = GATE == SILU ? alpha : TANH_SCALE * (1 + 3 * TANH_CUBIC * g * g);
    return own + g * own * (1 - own) * inner;
  }
};
