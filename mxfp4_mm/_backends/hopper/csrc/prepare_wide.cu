// In place of prepare.cu, for a wide rotation. That is worth staging, so a block takes job after
// job. A lane has the same job in two rows, which fills the matrix instruction.
#include "prepare.cuh"

constexpr u32 THREADS = 512;

__global__ __launch_bounds__(THREADS) void prepare_wide(Problem p, Prologue prologue,
                                                        Words* scratch) {
  let_next_kernel_start();
  // The blocks take turns by groups of warps, so that few rows still go to many multiprocessors.
  const u32 group = threadIdx.x / GROUP_THREADS * gridDim.x + blockIdx.x;
  const u32 first = group * GROUP_THREADS + threadIdx.x % GROUP_THREADS;
  const u32 jobs = ceil_div(p.k, K_TILE) * K_TILE_JOBS;
  u64 row = first / jobs * 2;
  u32 job = first % jobs;
  union { Block of_row[2]; Array<Words, 8> both; } values;
  auto read = [&] { values = {read_job(p, row, job), read_job(p, row + 1, job)}; };

  await_previous_kernel(), read();
  prologue.stage(warp_index(), THREADS / WARP), __syncthreads();
  _Pragma("unroll 1") while (__any_sync(~0u, row < p.m)) {
    values.both = prologue.staged(values.both);
    UNROLLED (u32 i = 0; i < 2; ++i) {
      const Block items = operand_of(values.of_row[i]);
      if (row + i < p.m) write_job(scratch + (row + i) * jobs * 4, job, items);
    }
    job += gridDim.x * THREADS, row += job / jobs * 2, job %= jobs, read();
  }
}
