// The last launch of a layer of experts: each token's weighted sum, in the order of its CHOICES.
#include "routing.cuh"
#include "sm90.cuh"

constexpr u32 THREADS = 128;

DEVICE float widened(float weight) { return weight; }
DEVICE float widened(unsigned short weight) { return half_of(weight, 0); }

// A is the last product's result, and C has a row for each of m tokens. A thread has 8 columns.
__global__ __launch_bounds__(THREADS) void combine(Problem p, const int* places,
                                                   const Weight* weights) {
  let_next_kernel_start();
  const u32 units = p.n / 8;
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x, token = index / units;
  if (token >= p.m) return;
  // The product before this launch let it start only once all earlier work had ended.
  int rows[CHOICES];
  float factors[CHOICES];
  UNROLLED (u32 i = 0; i < CHOICES; ++i) {
    rows[i] = __ldcg(places + token * CHOICES + i);
    const float weight = widened(__ldcg(weights + token * CHOICES + i));
    factors[i] = rows[i] >= 0 ? weight : rows[i] == SKIPPED ? 0 : __uint_as_float(~0u);
  }
  await_previous_kernel();

  const Words* column = (const Words*)p.a + (index - token * units);
  Words outputs[CHOICES] = {};
  UNROLLED (u32 i = 0; i < CHOICES; ++i)
    if (rows[i] >= 0) outputs[i] = column[u64(rows[i]) * units];
  Words sums;
  UNROLLED (u32 w = 0; w < 4; ++w) {
    float low = 0, high = 0;
    UNROLLED (u32 i = 0; i < CHOICES; ++i) {
      low += factors[i] * half_of(outputs[i].word[w], 0);
      high += factors[i] * half_of(outputs[i].word[w], 1);
    }
    sums.word[w] = to_bf16(low, high);
  }
  ((Words*)p.c)[index] = sums;
}
