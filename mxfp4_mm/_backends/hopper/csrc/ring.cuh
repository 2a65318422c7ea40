// The pipelined kernel's ring of stages in shared memory, as one warp goes round it.
#pragma once
#include "schedulers.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

constexpr u32 GROUP_WARPS = 4, GROUP_THREADS = GROUP_WARPS * WARP, GROUPS = FRAGS_N / GROUP_WARPS;

// What every main loop is given.
struct Inputs {
  const Problem& p;
  const Map &a, &b, &scales;
  const u32 k_tile0, end_k_tile;  // this block's part of k
  const u32 lane = threadIdx.x % WARP, warp = warp_index();

  DEVICE void sync_own_group() const {
    asm volatile("barrier.sync %0, %1;" ::"r"(1 + warp / GROUP_WARPS), "n"(GROUP_THREADS) : "memory");
  }

  // A's rows of a tile, in boxes of BOX_ROWS. This is the stage's second arrival.
  template <u32 LINES>
  DEVICE void copy_rows(Line (&to)[LINES][ROWS], Barrier& done, const Tile& tile, u32 k_tile,
                        u32 more_bytes = 0) const {
    const u32 boxes = Scheduler::RAGGED ? ceil_div(tile.rows, BOX_ROWS) : 1;
    done.arrive_expecting(boxes * (LINES * BOX_ROWS * LINE_BYTES) + more_bytes);
    _Pragma("unroll 1") for (u32 row = 0; row < boxes * BOX_ROWS; row += BOX_ROWS)
      UNROLLED (u32 line = 0; line < LINES; ++line)
        a.load(to[line] + row, done, AS_USUAL, (k_tile * LINES + line) * LINE_WORDS, tile.row0 + row);
  }
};

template <class Stage, u32 STAGES> struct Ring {
  Stage (&stages)[STAGES];
  Barrier (&filled)[STAGES], (&drained)[STAGES];
  u32 stage = 0, round = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, ++round;
  }
  DEVICE Stage& current() const { return stages[stage]; }
  DEVICE void await_filled() const { filled[stage].wait(round); }
  DEVICE void await_drained() const {
    if (round > 0) drained[stage].wait(round - 1);
  }
  DEVICE void release(u32 which) const {
    __syncwarp();
    if (threadIdx.x % WARP == 0) drained[which].arrive();
  }

  // Multiplies a tile in bf16. Half a k-tile is decoded while the half before it multiplies.
  // `read` takes a stage and a k-tile, and returns what decodes either half.
  template <u32 FRAGS, class Read>
  DEVICE void multiply(Sums (&sums)[FRAGS], const Inputs& in, float restore, Read read) {
    u32 previous = 0;
    for (u32 k_tile = in.k_tile0; k_tile < in.end_k_tile; ++k_tile, previous = stage, advance()) {
      await_filled();
      const auto decode_half = read(current(), k_tile);
      UNROLLED (u32 half = 0; half < 2; ++half) {
        Block weights = decode_half(half);
        pin(weights), begin_products();
        UNROLLED (u32 i = 0; i < 4; ++i)
          wgmma(sums, weights[i], describe(current().a) + (half * ROWS * 8 + 2 * i));
        commit_products(), await_products<1>();
        if (half == 0 && k_tile > in.k_tile0) release(previous);
      }
    }
    await_products<0>(), release(previous), pin(sums);
    UNROLLED (u32 i = 0; i < FRAGS * 4; ++i) sums[i / 4].item[i % 4] *= restore;
  }
};

// What a main loop need not define.
struct LoopDefaults {
  static constexpr u32 SUMS_PER_OUTPUT = 1;  // in registers at once
  static constexpr bool INTERLEAVED = false;  // see pipelined.cuh
  struct Arguments {};
  struct Memory {
    DEVICE void set_up(u32 warp) {}
  };
  template <class Kernel> DEVICE void finish(Kernel&) {}
};
