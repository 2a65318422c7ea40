// The launch before the pipelined kernel's bf16 main loop.
#include "prepare.cuh"

constexpr u32 THREADS = 256;

__global__ __launch_bounds__(THREADS) void prepare(Problem p, Prologue prologue, Words* scratch) {
  let_next_kernel_start(), await_previous_kernel();
  const u32 jobs = ceil_div(p.k, K_TILE) * K_TILE_JOBS;
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x, row = index / jobs;
  const u32 job = index - row * jobs;
  const Block operand = operand_of(prologue(read_job(p, row, job)));
  if (row < p.m) write_job(scratch + row * jobs * 4, job, operand);
}
