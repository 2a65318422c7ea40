// In the backward pass of a layer of experts: takes a pair's gradient back through the activation.
//
// The pair's weight is left for `combine` to apply. So that weight's own gradient is the activated
// row times the gradient here, plus the bias's share, and the second product need not run again.
#include "operands.cuh"
#include "routing.cuh"
#include "ungated.cuh"

constexpr u32 THREADS = 128;

DEVICE void narrow(float& to, float value) { to = value; }
DEVICE void narrow(unsigned short& to, float value) { to = to_bf16(value, 0); }

DEVICE float dot(const Words& x, const Words& y) {
  float sum = 0;
  UNROLLED (u32 i = 0; i < 8; ++i)
    sum += half_of(x.word[i / 2], i % 2) * half_of(y.word[i / 2], i % 2);
  return sum;
}

// As the second product took them. Four adjacent lanes hold a block.
DEVICE float dot_as_multiplied(Words values, const Words& y) {
  if (!ROUNDS_A) return dot(values, y);
  u32 largest = largest_of_two_lanes(largest_of(values), largest_of(values));
  largest = larger(largest, __shfl_xor_sync(~0u, largest, 2));
  for (u32& pair : values.word) pair = times(rounded(pair, scales_of(largest)), power_of_two(6));
  return dot(values, y);
}

// In one order, and only for thread 0.
DEVICE float sum_over_block(float own) {
  __shared__ float of_warps[THREADS / WARP];
  UNROLLED (u32 distance = 1; distance < WARP; distance *= 2)
    own += __shfl_xor_sync(~0u, own, distance);
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = own;
  __syncthreads();
  UNROLLED (u32 warp = 1; warp < THREADS / WARP; ++warp) own += of_warps[warp];
  return own;
}

// A block has one pair. A is the gradient of the k activated values, and C the first product's
// result, which its own gradient replaces. The second product has n columns.
__global__ __launch_bounds__(THREADS) void gate_gradient(
    Problem p, Gate activate, const Index* index, const Words* bias, const Words* d_output,
    int* places, Weight* d_weights) {
  let_next_kernel_start(), await_previous_kernel();
  const u32 pair = blockIdx.x, units = p.k / 8;
  const int row = places[pair];
  float sum = 0;
  if (row >= 0) {
    Words* const own = (Words*)p.c + u64(row) * 2 * units;
    for (u32 unit = threadIdx.x; unit - threadIdx.x % WARP < units; unit += THREADS) {
      Ungated x = {};
      Words d = {};
      if (unit < units)
        x = Ungated::read(own, unit, p.k), d = ((const Words*)p.a)[u64(row) * units + unit];
      float d_g[8], d_u[8];
      UNROLLED (u32 i = 0; i < 8; ++i)
        activate.backward(x.g(i), x.u(i), half_of(d.word[i / 2], i % 2), d_g[i], d_u[i]);
      if (unit < units) Ungated::of(d_g, d_u).write(own, unit, p.k);
      sum += dot_as_multiplied(x.activated(activate), d);
    }
    if (const u32 pitch = p.n / 8; bias)
      for (u32 unit = threadIdx.x; unit < pitch; unit += THREADS)
        sum += dot(bias[u64(index[pair]) * pitch + unit],
                   d_output[u64(pair / CHOICES) * pitch + unit]);
  }
  sum = sum_over_block(sum);
  if (threadIdx.x) return;
  narrow(d_weights[pair], sum);
  if (row == INVALID) places[pair] = SKIPPED;  // it made its token NaN, but passes no gradient back
}
