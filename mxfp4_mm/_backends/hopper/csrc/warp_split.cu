// The kernel of warp_split.cuh for one product. The grid's axes are the tiles across and down C.
#include "prefetch.cuh"

constexpr u32 PREFETCHED_K_TILES = 16;

struct Scheduler {
  static constexpr bool ADJACENT = true;  // a block's fragments are
  static constexpr u64 column0 = 0;       // for the epilogue
  struct Arguments {} arguments;

  DEVICE u32 row0() const { return blockIdx.y * ROWS; }
  DEVICE u32 frag(const Problem&, u32 own) const { return blockIdx.x * (COLUMNS / FRAG_N) + own; }
  DEVICE u32* word(const Problem& p, u32 row, u32 word, u32 own_frag) const {
    return (u32*)(p.c + u64(row) * (p.n * BF16_BYTES)) + word;
  }

  // Waits for the previous kernel, and says whether the block has work.
  DEVICE bool start(Problem& p) const {
    const u32 warp = threadIdx.x / WARP;
    if (!ONE_SLICE && warp < COLUMNS / FRAG_N && frag(p, warp) < p.n / FRAG_N)
      prefetch_weights(p, frag(p, warp), PREFETCHED_K_TILES);
    await_previous_kernel(), let_next_kernel_start();
    return true;
  }
  DEVICE void finish(const Problem&) const {}
};

#include "warp_split.cuh"
