// The kernel of skinny.cuh for one product. The grid's axes are the runs of fragments, and the
// tiles down C.
#include "sm90.cuh"

struct Scheduler {
  static constexpr bool PAIRED = false, HAS_WAITED = false;
  static constexpr u64 column0 = 0;  // for the epilogue
  struct Arguments { u32 block_frags; } arguments;
  u32 rows, frags;

  // Narrows the problem to the block's rows, and says whether it has work.
  DEVICE bool start(Problem& p) {
    const u32 row0 = blockIdx.y * ROWS;
    rows = least(p.m - row0, ROWS), frags = least(p.n / FRAG_N - frag(p, 0), arguments.block_frags);
    p.a += u64(row0) * p.a_pitch, p.c += u64(row0) * (p.n * BF16_BYTES);
    return true;
  }
  DEVICE u32 frag(const Problem&, u32 own) const { return blockIdx.x * arguments.block_frags + own; }
  DEVICE const char* row_of_a(const Problem& p, u32 row) const { return p.a + row * p.a_pitch; }
  DEVICE void store(const Problem& p, u32 row, u32 column, u32 pair) const {
    *(u32*)(p.c + (row * p.n + column) * BF16_BYTES) = pair;
  }
};

#include "skinny.cuh"
