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
    asm volatile("barrier.sync %0, %1;"
                 ::"r"(1 + warp / GROUP_WARPS), "n"(GROUP_THREADS) : "memory");
  }

  // A's rows of a tile, in boxes of BOX_ROWS. This is the stage's second arrival.
  template <u32 LINES>
  DEVICE void copy_rows(Line (&to)[LINES][ROWS], Barrier& done, const Tile& tile, u32 k_tile,
                        u32 more_bytes = 0) const {
    const u32 boxes = Scheduler::RAGGED ? ceil_div(tile.rows, BOX_ROWS) : 1;
    done.arrive_expecting(boxes * (LINES * BOX_ROWS * LINE_BYTES) + more_bytes);
    _Pragma("unroll 1") for (u32 row = 0; row < boxes * BOX_ROWS; row += BOX_ROWS)
      UNROLLED (u32 line = 0; line < LINES; ++line)
        a.load(to[line] + row, done, AS_USUAL, (k_tile * LINES + line) * LINE_WORDS,
               tile.row0 + row);
  }
};

// Through a shuffle, or ptxas would work the value out again wherever it is used.
DEVICE u32 kept(u32 value, u32 lane = 0) { return __shfl_sync(~0u, value, lane); }

template <class Stage, u32 STAGES> struct Ring {
  struct Barriers { Barrier filled, drained; };
  const u32 stages_at, barriers_at;  // in shared memory
  u32 stage = 0, round = 0;

  DEVICE Ring(Stage* stages, Barriers* barriers)
      : stages_at(kept(address_of(stages))), barriers_at(kept(address_of(barriers))) {}
  DEVICE u32 current_at() const { return stages_at + stage * u32(sizeof(Stage)); }
  DEVICE Stage& current() const { return *(Stage*)__cvta_shared_to_generic(current_at()); }
  DEVICE Barriers& barriers(u32 which) const {
    return *(Barriers*)__cvta_shared_to_generic(barriers_at + which * u32(sizeof(Barriers)));
  }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, ++round;
  }
  DEVICE void await_filled() const { barriers(stage).filled.wait(round); }
  DEVICE void await_drained() const {
    if (round > 0) barriers(stage).drained.wait(round - 1);
  }
  DEVICE void release(u32 which) const {
    __syncwarp();
    if (threadIdx.x % WARP == 0) barriers(which).drained.arrive();
  }

  // By the lowest instruction from LOW to HIGH rows that covers the tile. The choice is made here
  // because ptxas serialises wgmma in a kernel that has several main loops.
  template <u32 LOW, u32 HIGH>
  DEVICE void start_products(Sums (&sums)[FRAGS_M], const Block& weights, u32 half, u32 rows) {
    constexpr u32 MIDDLE = (LOW + HIGH) / 32 * 16;
    if constexpr (LOW == HIGH) {
      begin_products();
      UNROLLED (u32 i = 0; i < 4; ++i)
        wgmma((Sums(&)[LOW / FRAG_M])sums, weights[i],
              describe(current_at(), half * ROWS * 8 + 2 * i));
      commit_products();
    } else if (rows <= MIDDLE) start_products<LOW, MIDDLE>(sums, weights, half, rows);
    else start_products<MIDDLE + 16, HIGH>(sums, weights, half, rows);
  }

  // Multiplies a tile in bf16. Half a k-tile is decoded while the half before it multiplies.
  // `read` takes a stage and a k-tile, and returns what decodes either half.
  template <class Read> DEVICE void multiply(Sums (&sums)[FRAGS_M], const Inputs& in,
                                             const Tile& tile, float restore, Read read) {
    const u32 first = kept(in.k_tile0), end = kept(in.end_k_tile), rows = kept(tile.rows);
    u32 previous = 0, k_tile = first;
    _Pragma("unroll 1") do {
      await_filled();
      const auto decode_half = read(current(), k_tile);
      UNROLLED (u32 half = 0; half < 2; ++half) {
        Block weights = decode_half(half);
        pin(weights);
        start_products<Scheduler::RAGGED ? 16 : ROWS, ROWS>(sums, weights, half, rows);
        await_products<1>();
        if (half == 0 && k_tile > first) release(previous);
      }
      previous = stage, advance();
    } while (++k_tile < end);
    await_products<0>(), release(previous), pin(sums);
    UNROLLED (u32 i = 0; i < FRAGS_M * 4; ++i) sums[i / 4].item[i % 4] *= restore;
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

// What the main loops that multiply in bf16 share.
template <class WeightTile> struct Bf16Loop : LoopDefaults {
  struct alignas(1024) Stage {
    Line a[2][ROWS];
    WeightTile weights;
  };
  const Inputs& in;

  DEVICE Bf16Loop(const Inputs& in, const Arguments&, Memory&) : in(in) {}
  DEVICE void copy_activations(Stage& to, Barrier& done, const Tile& tile, u32 k_tile) {
    in.copy_rows(to.a, done, tile, k_tile);
  }
};
