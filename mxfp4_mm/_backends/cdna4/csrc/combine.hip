// The last launch of a layer of experts: each token's weighted sum, in the order of its choices.
#include "experts.cuh"

constexpr u32 COMBINE_THREADS = 256;
typedef Vector<__bf16, 8> Eight;

// A thread has eight columns of a token, whose row has `units` of those.
__global__ __launch_bounds__(COMBINE_THREADS) void combine(
    const Index* index, const Weight* weights, const Eight* outputs, Eight* c, u32 units) {
  const u32 token = group_y(), unit = group_x() * COMBINE_THREADS + thread_index();
  if (unit >= units) return;
  Eight own[CHOICES];  // read whether or not they were computed, so as not to wait for the indices
  UNROLLED (u32 i = 0; i < CHOICES; ++i) own[i] = outputs[(token * CHOICES + i) * units + unit];
  Vector<float, 8> sums = 0;
  UNROLLED (u32 i = 0; i < CHOICES; ++i) {
    const u64 chosen = index[token * CHOICES + i];
    const auto bits = __builtin_bit_cast(Vector<u32, 4>, own[i]) & (chosen < EXPERTS ? ~0u : 0);
    sums += factor_of(chosen, weights[token * CHOICES + i]) *
            __builtin_convertvector(__builtin_bit_cast(Eight, bits), Vector<float, 8>);
  }
  c[token * units + unit] = __builtin_convertvector(sums, Eight);
}
