// The launch before the pipelined kernel's bf16 main loop.
#include "prepare.cuh"

constexpr u32 THREADS = 256;

// What this launch prepares of each of p.m rows: `k_tiles` from the start of each split. If that
// is not all of A, it clears the counts of those who prepare the rest.
struct Head {
  u32 k_tiles, splits, split_k_tiles, count_words;
  u32* counts;
};

__global__ __launch_bounds__(THREADS) void prepare(Problem p, Prologue prologue, Words* scratch,
                                                   Head head) {
  let_next_kernel_start();
  const u32 jobs = ceil_div(p.k, K_TILE) * K_TILE_JOBS, split_jobs = head.k_tiles * K_TILE_JOBS;
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x, run = index / split_jobs;
  const u32 row = u32(run) / head.splits, split = u32(run) - row * head.splits;
  const u32 job = split * head.split_k_tiles * K_TILE_JOBS + (index - run * split_jobs);
  await_previous_kernel();
  const Block values = read_job(p, row, job);
  _Pragma("unroll 1") for (u64 i = index; i < head.count_words; i += u64(gridDim.x) * THREADS)
    head.counts[i] = 0;
  const Block operand = operand_of(prologue(values));
  if (row < p.m && job < jobs) write_job(scratch + u64(row) * jobs * 4, job, operand);
}
