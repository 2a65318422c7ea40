// The pipelined kernel's ring of stages in shared memory, as one warp goes round it.
#pragma once
#include "schedulers.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

constexpr u32 GROUPS = FRAGS_N / GROUP_WARPS;
// A taller tile leaves no memory to stage C, which goes by way of the tile's last stage instead.
constexpr u32 TALLEST_STAGED = 192;
constexpr bool LENDS_STAGE = ROWS > TALLEST_STAGED;

struct Corners { Corner codes, scales; };  // of a k-tile of the weights

// What every main loop is given.
struct Inputs {
  const Problem& p;
  const Map &a, &b, &scales;
  const u32 split_k_tiles, k_tile0 = blockIdx.z * split_k_tiles;  // this block's part of k
  const u32 end_k_tile = least(k_tile0 + split_k_tiles, ceil_div(p.k, K_TILE));
  const u32 lane = threadIdx.x % WARP, warp = warp_index();

  DEVICE void sync_own_group() const {
    asm volatile("barrier.sync %0, %1;"
                 ::"r"(1 + warp / GROUP_WARPS), "n"(GROUP_THREADS) : "memory");
  }

  // A's rows of a tile, in boxes of BOX_ROWS, or of all that A has.
  template <u32 LINES>
  DEVICE void copy_rows(const Map& from, Line (&to)[LINES][ROWS], Barrier& done, const Tile& tile,
                        u32 k_tile, u32 more_bytes = 0) const {
    const u32 boxes = Scheduler::RAGGED ? ceil_div(tile.rows, BOX_ROWS) : 1;
    const u32 rows = Scheduler::RAGGED ? boxes * BOX_ROWS : least(p.m, ROWS);
    done.arrive_expecting(rows * (LINES * LINE_BYTES) + more_bytes);
    _Pragma("unroll 1") for (u32 row = 0; row < boxes * BOX_ROWS; row += BOX_ROWS)
      UNROLLED (u32 line = 0; line < LINES; ++line)
        from.load(to[line] + row, done, AS_USUAL,
                  {(k_tile * LINES + line) * LINE_WORDS, tile.row0 + row});
  }
};

template <class Stage, u32 STAGES> struct Ring {
  struct Barriers { Barrier landed, filled, drained; };  // the first is the preparers' to use
  const u32 first_stage_at, first_barriers_at;  // in shared memory
  u32 stage_at = first_stage_at, barriers_at = first_barriers_at, parity = 0;
  u32 lent = 0;  // the receipt for a stage that is lent to C

  DEVICE Ring(Stage* stages, Barriers* barriers)
      : first_stage_at(kept(address_of(stages))), first_barriers_at(kept(address_of(barriers))) {}
  DEVICE Stage& current() const { return shared_at<Stage>(stage_at); }
  DEVICE Stage& last() const {
    return (&current())[stage_at == first_stage_at ? int(STAGES) - 1 : -1];
  }
  DEVICE Barriers& barriers() const { return shared_at<Barriers>(barriers_at); }

  DEVICE void advance() {
    stage_at += sizeof(Stage), barriers_at += sizeof(Barriers);
    if (barriers_at == first_barriers_at + STAGES * u32(sizeof(Barriers)))
      stage_at = first_stage_at, barriers_at = first_barriers_at, parity ^= 1;
  }
  DEVICE void await_filled() const { barriers().filled.wait(parity); }
  DEVICE void await_drained() const { barriers().drained.wait(parity ^ 1); }

  // A warp gives a stage back later, by its receipt. That is 0 in all lanes but one.
  DEVICE u32 receipt(u32 lane) const { return lane ? 0 : address_of(&barriers().drained); }
  DEVICE static void release(u32 receipt) {
    __syncwarp();
    asm volatile(IF_BELOW(1, 0, "mbarrier.arrive.shared.b64 _, [%0]")
                 ::"r"(receipt), "n"(0) : "memory");
  }

  // By the lowest instruction from LOW to HIGH rows that covers the tile. The choice is made here
  // because ptxas serialises wgmma in a kernel that has several main loops.
  template <u32 LOW, u32 HIGH>
  DEVICE void start_products(Sums (&sums)[FRAGS_M], const Block& weights, Descriptor a, u32 rows) {
    constexpr u32 MIDDLE = (LOW + HIGH) / 32 * 16;
    if constexpr (LOW == HIGH) {
      // No instruction may need more registers than a thread starts with, so the tallest take two.
      constexpr u32 UPPER = LOW > TALLEST_STAGED ? 128 : LOW, REST = (LOW - UPPER) / FRAG_M;
      begin_products();
      UNROLLED (u32 i = 0; i < 4; ++i) {
        wgmma((Sums(&)[UPPER / FRAG_M])sums, weights[i], a + 2 * i);
        if constexpr (REST > 0)
          wgmma((Sums(&)[REST])sums[UPPER / FRAG_M], weights[i], a + UPPER * 8 + 2 * i);
      }
      commit_products();
    } else if (rows <= MIDDLE) start_products<LOW, MIDDLE>(sums, weights, a, rows);
    else start_products<MIDDLE + 16, HIGH>(sums, weights, a, rows);
  }

  // Multiplies a tile in bf16. Half a k-tile is decoded while the half before it multiplies.
  // `read` takes a stage and a k-tile, and returns what decodes either half.
  template <class Read> DEVICE void multiply(Sums (&sums)[FRAGS_M], const Inputs& in,
                                             const Tile& tile, float restore, Read read) {
    const u32 end = kept(in.end_k_tile), rows = kept(tile.rows);
    u32 previous = lent, k_tile = kept(in.k_tile0);
    auto start = [&](Block weights, Descriptor a) {
      pin(weights);
      start_products<Scheduler::RAGGED ? 16 : ROWS, ROWS>(sums, weights, a, rows);
      await_products<1>();
    };
    _Pragma("unroll 1") do {
      await_filled();
      const auto decode_half = read(current(), k_tile);
      const Descriptor a = describe_rows(units_of(stage_at));
      start(decode_half(0), a);
      if (LENDS_STAGE) await_sources_read();
      release(previous), previous = receipt(in.lane);
      const Block second = decode_half(1);
      advance(), start(second, a + ROWS * 8);
    } while (++k_tile < end);
    await_products<0>();
    if (LENDS_STAGE) lent = previous;
    else release(previous);
    pin(sums);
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
    in.copy_rows(in.a, to.a, done, tile, k_tile);
  }
};
