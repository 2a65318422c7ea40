// The predecoded kernel's main loop. A warp reads WARP_ROWS of A from the ring, rounds them, and
// starts wgmma on half a k-tile at a time.
#pragma once
#include "predecoded_ring.cuh"
#include "wgmma.cuh"

constexpr u32 WARP_ROWS = 16, MULTIPLIERS = ROWS / WARP_ROWS;
typedef Sums TileSums[COLUMNS / 8];

class MainLoop {
  // Two groups read the next k-tile while they multiply. Three have no registers for it, and no
  // need. Unrounded values must not: ptxas would load them into registers that wgmma is reading.
  static constexpr bool READS_AHEAD = ROUNDS_A && MULTIPLIERS == 2 * GROUP_WARPS;

  Ring& ring;
  const u32 lane;
  Array<u32, 4> places;  // of this lane's block, in the first stage
  Descriptor weights;  // in the first stage
  Array<Block, 2> values;  // a lane has the same block of two rows, which are 8 apart

 public:
  DEVICE MainLoop(Ring& ring, u32 warp, u32 lane) : ring(ring), lane(lane) {
    const Line& line = ring.stages[0].a[warp * WARP_ROWS + lane_row(lane)][lane_block(lane) / 2];
    UNROLLED (u32 i = 0; i < 4; ++i)
      places[i] = kept(address_of(line + swizzled(lane / 2, lane % 2 * 4 + i)), lane);
    const u32 units = kept(units_of(address_of(ring.stages[0].b)));
    weights = describe_cores(units, sizeof(Core), sizeof(Core[8]));
  }

  DEVICE void multiply(TileSums& sums) {
    if constexpr (READS_AHEAD) multiply_reading_ahead(sums);
    else ring.for_each_k_tile([&](u32, u32 stage) { multiply_stage(sums, stage); });
  }

 private:
  DEVICE void multiply_stage(TileSums& sums, u32 stage) {
    read(stage, 0), read(stage, 1);
    const u32 scales = find_scales();
    UNROLLED (u32 half = 0; half < 2; ++half) {
      start(sums, operands_of(scales, half), stage, half);
      // An arrival does not wait for loads, so TMA may have A only once wgmma has needed it all.
      if (half == (ROUNDS_A ? 0 : 1)) ring.release(stage, OF_A, lane);
    }
    await_products<1>(), ring.release(stage, OF_B, lane);
    await_products<0>(), pin(sums), ring.release(stage, OF_B + 1, lane);
  }

  // A warp stalls until its last wgmma has begun, and then has only the other group's half k-tile
  // in which to prepare its own. So the reading is spread over both halves, each part of it as soon
  // as its registers are free.
  DEVICE void multiply_reading_ahead(TileSums& sums) {
    read(0, 0), read(0, 1);
    ring.for_each_k_tile([&](u32 k_tile, u32 stage) {
      const u32 last = (stage + STAGES - 1) % STAGES, next = (stage + 1) % STAGES;
      const bool has_next = k_tile + 1 < ring.k_tiles;
      const u32 scales = find_scales();
      start(sums, operands_of(scales, 0), stage, 0), ring.release(stage, OF_A, lane);
      if (has_next) read(next, 0);
      await_products<1>(), ring.release(last, OF_B + 1, lane, stage || k_tile);
      Block second = operands_of(scales, 1);
      pin(second);
      if (has_next) read(next, 1);
      start(sums, second, stage, 1);
      await_products<1>(), ring.release(stage, OF_B, lane);
    });
    await_products<0>(), pin(sums), ring.release((ring.k_tiles - 1) % STAGES, OF_B + 1, lane);
  }

  DEVICE void read(u32 stage, u32 half) {
    if (half == 0) ring.await_filled(stage, OF_A);
    UNROLLED (u32 i = 0; i < 4; ++i) {
      const u32 row = i / 2, unit = 2 * half + i % 2;
      values[row][unit] =
          shared_at<Words>(places[unit] + stage * sizeof(Stage) + row * 8 * A_K_TILE_BYTES);
    }
  }

  DEVICE u32 find_scales() const {
    return scales_of(largest_of_each(largest_of(values[0]), largest_of(values[1])));
  }

  DEVICE Block operands_of(u32 scales, u32 half) const {
    Block out;
    UNROLLED (u32 i = 0; i < 16; ++i) {
      const u32 row = i % 2, w = 8 * half + i / 2, pair = values[row][w / 4].word[w % 4];
      out[i / 4].word[i % 4] = ROUNDS_A ? rounded(pair, both_of(scales, row)) : pair;
    }
    return out;
  }

  DEVICE void start(TileSums& sums, Block operands, u32 stage, u32 half) const {
    const u32 units = (stage * sizeof(Stage) + half * COLUMNS * LINE_BYTES) / sizeof(Words);
    pin(operands), ring.await_filled(stage, OF_B + half), begin_products();
    UNROLLED (u32 i = 0; i < 4; ++i) wgmma(sums, operands[i], weights + units + 16 * i);
    commit_products();
  }
};
