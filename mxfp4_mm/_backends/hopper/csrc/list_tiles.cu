// The launch before a grouped product whose rows are in order already. It lists the tiles, and
// gives zeros to the rows of C that belong to no expert.
#include "row_tiles.cuh"

constexpr u32 THREADS = 256;

__global__ __launch_bounds__(THREADS) void list_tiles(Problem p, const int* offsets, u32 experts,
                                                      RowTileList tiles) {
  let_next_kernel_start(), await_previous_kernel();
  const bool lists = blockIdx.x == 0 && threadIdx.x < WARP;
  const u32 lane = threadIdx.x % WARP;
  u32 listed = 0, used = 0;
  for (u32 expert = lane; expert - lane < experts; expert += WARP) {
    // An offset counts as at least the one before it, and at most m.
    const u32 given = expert < experts ? least(max(offsets[expert], int(used)), p.m) : used;
    const u32 end = scan(given, [](u32 x, u32 y) { return max(x, y); });
    const u32 before = __shfl_up_sync(~0u, end, 1), start = lane ? before : used;
    if (lists) tiles.add(listed, expert, start, end - start);
    used = of_last_lane(end);
  }
  if (lists) tiles.close(listed);
  const u64 row_units = p.n * BF16_BYTES / sizeof(Words);
  for (u64 i = used * row_units + blockIdx.x * THREADS + threadIdx.x; i < p.m * row_units;
       i += gridDim.x * THREADS)
    ((Words*)p.c)[i] = {};
}
