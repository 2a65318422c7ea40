// In the backward pass of a layer of experts: copies each token's row to those of its CHOICES.
#include "sm90.cuh"

constexpr u32 THREADS = 128;

// A has a row of k values for each of m tokens. A thread has 8 columns.
__global__ __launch_bounds__(THREADS) void spread(Problem p, const int* places) {
  let_next_kernel_start(), await_previous_kernel();
  const u32 units = p.k / 8;
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x, token = index / units;
  if (token >= p.m) return;
  int rows[CHOICES];
  UNROLLED (u32 i = 0; i < CHOICES; ++i) rows[i] = places[token * CHOICES + i];
  const Words values = ((const Words*)p.a)[index];
  Words* column = (Words*)p.c + (index - token * units);
  for (const int row : rows)
    if (row >= 0) column[u64(row) * units] = values;
}
