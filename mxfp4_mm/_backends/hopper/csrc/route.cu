// The first launch of a layer of experts. It sorts the pairs by expert, lists the tiles, and writes
// each token's operand to the row of each of its CHOICES.
//
// Every block counts all the pairs for itself, which is quicker than a launch for counting would
// be. The order of an expert's rows varies from run to run, but no row's result depends on it.
#include "prepare.cuh"
#include "routing.cuh"
#include "row_tiles.cuh"

constexpr u32 THREADS = 512;

// A has a row for each token. A block takes `block_tokens` of them.
__global__ __launch_bounds__(THREADS) void route(Problem p, Prologue prologue, const Index* index,
                                                 u32 block_tokens, RowTileList tiles, int* places,
                                                 u32* used_rows, Words* operand) {
  __shared__ u32 counts[EXPERTS], next_row[EXPERTS];
  let_next_kernel_start();
  for (u32 expert = threadIdx.x; expert < EXPERTS; expert += THREADS)
    counts[expert] = next_row[expert] = 0;
  __syncthreads();
  await_previous_kernel();

  const u32 token0 = blockIdx.x * block_tokens, end_token = least(token0 + block_tokens, p.m);
  const u32 jobs = ceil_div(p.k, K_TILE) * K_TILE_JOBS, lane = threadIdx.x % WARP;
  u32 token = token0 + threadIdx.x / jobs, job = threadIdx.x % jobs;
  auto read = [&] { return read_job(p, token < end_token ? token : p.m, job); };
  Block values = read();

  // 1. Count each expert's pairs, and those of them that belong to earlier blocks.
  constexpr u32 AT_ONCE = 8;  // loads in flight
  const u32 pairs = p.m * CHOICES, pair0 = token0 * CHOICES;
  for (u32 first = threadIdx.x; first < pairs; first += AT_ONCE * THREADS) {
    u64 experts[AT_ONCE];
    UNROLLED (u32 i = 0; i < AT_ONCE; ++i)
      experts[i] = first + i * THREADS < pairs ? index[first + i * THREADS] : EXPERTS;
    UNROLLED (u32 i = 0; i < AT_ONCE; ++i)
      if (experts[i] < EXPERTS)
        atomicAdd((first + i * THREADS < pair0 ? next_row : counts) + experts[i], 1);
  }
  __syncthreads();

  // 2. One warp finds where each expert's rows start, and so where this block's do.
  if (threadIdx.x < WARP) {
    u32 listed = 0, used = 0;
    for (u32 expert = lane; expert - lane < EXPERTS; expert += WARP) {
      const u32 rows = expert < EXPERTS ? counts[expert] + next_row[expert] : 0;
      const u32 end = used + running_sum(rows);
      if (expert < EXPERTS) next_row[expert] += end - rows;
      if (blockIdx.x == 0) tiles.add(listed, expert, end - rows, rows);
      used = of_last_lane(end);
    }
    if (blockIdx.x == 0) tiles.close(listed), *used_rows = used;
  }
  __syncthreads();
  for (u32 pair = pair0 + threadIdx.x; pair < end_token * CHOICES; pair += THREADS) {
    const u64 expert = index[pair];
    places[pair] = expert < EXPERTS ? int(atomicAdd(next_row + expert, 1))
                                    : expert == EXPERTS ? SKIPPED : INVALID;
  }
  __syncthreads();

  // 3. Round each token once, and write it to all its rows.
  while (__any_sync(~0u, token < end_token)) {
    int rows[CHOICES];
    UNROLLED (u32 i = 0; i < CHOICES; ++i)
      rows[i] = token < end_token ? places[token * CHOICES + i] : SKIPPED;
    const Block items = operand_of(prologue(values));
    const u32 own_job = job;
    token += (job + THREADS) / jobs, job = (job + THREADS) % jobs, values = read();
    for (const int row : rows)
      if (row >= 0) write_job(operand + u64(row) * jobs * 4, own_job, items);
  }
}
