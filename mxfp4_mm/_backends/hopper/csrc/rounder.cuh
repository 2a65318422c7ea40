// One of the warps that round A for a block of the warpgroup kernel. In each step it rounds one
// fragment of one k-tile, while the next BATCH steps' values are on their way to its registers.
// If it PREFETCHES, later k-tiles are on their way to L2.
#pragma once
#include "operands.cuh"
#include "prologues.cuh"
#include "rounded_ring.cuh"

// The part of A that a block multiplies. The ring has its rows from `top` on, and then those above.
struct Slab {
  u32 row0, rows, top, k_tile0, length;
  DEVICE u32 k_tiles() const { return ceil_div(length, K_TILE); }
};

template <u32 FRAGS, u32 STAGES, u32 BATCH, bool PREFETCHES> class Rounder {
 public:
  // Each scheduler has up to two warps, so in a tall tile some or all have a second fragment. In a
  // low one, two warps take turns at the k-tiles.
  static constexpr u32 PER_K_TILE = least(FRAGS, 2 * GROUP_WARPS), SHARERS = FRAGS < 4 ? 2 : 1;
  static constexpr u32 OWN_FRAGS = ceil_div(FRAGS, PER_K_TILE), WARPS = PER_K_TILE * SHARERS;
  static_assert(OWN_FRAGS * PER_K_TILE == FRAGS || BATCH == OWN_FRAGS);  // only a batch can skip
  typedef RoundedRing<FRAGS, STAGES> Ring;

  // This starts the first loads.
  DEVICE Rounder(const Problem& p, const Slab& slab, u32 index, u32 lane)
      : p(p), slab(slab), lane(lane), first(SHARERS > 1 ? index / FRAGS : 0),
        frag(index - first * FRAGS) {
    UNROLLED (u32 i = 0; i < OWN_FRAGS; ++i)
      next[i] = row_of(i) + unit_of(lane_block(lane), 0) * UNIT;
    load_batch(0, first);
  }

  DEVICE void run(Ring& ring, const Prologue& prologue) {
    constexpr u32 LAP = ahead_of(2 * BATCH);  // the k-tiles that two batches span
    if (PREFETCHES) start_prefetching();
    // For stmatrix, a lane names the place of what another has: one value of one quarter.
    const u32 place = Ring::place_of(unit_of(lane % 8 / 2, 0), lane / 8 * 2 + lane % 2);
    const u32 to = kept(address_of(ring.stages[0][frag]) + place, lane);
    // Not a loop over the steps: with a rotation that stays rolled, and they go to local memory.
    _Pragma("unroll 1") for (u32 k_tile = first; k_tile < k_tiles; k_tile += LAP) {
      round_batch<0>(ring, prologue, to, k_tile);
      if (BATCH == OWN_FRAGS && k_tile + ahead_of(BATCH) >= k_tiles) return;
      round_batch<BATCH>(ring, prologue, to, k_tile);
      for (const char*& own : next) own += LAP * A_K_TILE_BYTES;
      if (PREFETCHES) line += LAP * A_K_TILE_BYTES;
    }
  }

 private:
  static constexpr u32 UNIT = sizeof(Words);
  // If fewer warps have a second fragment than there are schedulers, they take turns by k-tile.
  static constexpr u32 SECONDS = OWN_FRAGS > 1 ? FRAGS - PER_K_TILE : PER_K_TILE;
  static constexpr u32 TURNS = OWN_FRAGS > 1 ? ceil_div(GROUP_WARPS, SECONDS) : 1;
  // That is k-tile 0 if it takes two batches, or the second would wait for memory all over again.
  static constexpr u32 FIRST_PREFETCHED = BATCH == OWN_FRAGS;
  const Problem& p;
  const Slab& slab;
  const u32 lane, first, frag;  // the warp's first k-tile, and its first fragment
  const u32 k_tiles = slab.k_tiles(), whole_k_tiles = slab.length / K_TILE;
  const char *next[OWN_FRAGS], *line;
  u32 prefetched_k_tiles;
  Block values[2 * BATCH];  // of this batch and the next

  // A lane has four units of a row. A prologue needs a quarter of each block. Without one, halves
  // of two blocks take fewer instructions to round, and fewer requests to load.
  DEVICE static constexpr u32 unit_of(u32 quarter, u32 i) {
    return Prologue::IS_IDENTITY ? 2 * quarter + i % 2 + i / 2 * 8 : quarter + 4 * i;
  }
  DEVICE static constexpr u32 ahead_of(u32 step) { return step / OWN_FRAGS * SHARERS; }  // k-tiles
  DEVICE static constexpr u32 turn_of(u32 step) { return ahead_of(step) % TURNS; }

  DEVICE bool has(u32 step) const {
    return step % OWN_FRAGS == 0 || SECONDS == PER_K_TILE || frag / SECONDS == turn_of(step);
  }
  DEVICE const char* row_of(u32 own_frag) const {
    const u32 own = own_frag ? PER_K_TILE + (TURNS > 1 ? frag % SECONDS : frag) : frag;
    u32 row = slab.top + own * FRAG_M + lane_row(lane);
    if (slab.top && row >= FRAGS * FRAG_M) row -= FRAGS * FRAG_M;
    return p.a + u64(slab.row0 + least(row, slab.rows - 1)) * p.a_pitch +
           (slab.k_tile0 + first) * A_K_TILE_BYTES;
  }

  DEVICE void load(u32 step, u32 k_tile) {
    const Words* from = (const Words*)(next[step % OWN_FRAGS] + ahead_of(step) * A_K_TILE_BYTES);
    UNROLLED (u32 i = 0; i < 4; ++i)
      if (has(step) && k_tile + ahead_of(step) < (i < 2 ? k_tiles : whole_k_tiles))
        values[step % (2 * BATCH)][i] = from[unit_of(0, i)];
  }
  DEVICE void load_batch(u32 step, u32 k_tile) {
    UNROLLED (u32 i = 0; i < BATCH; ++i) load(step + i, k_tile);
  }

  // The blocks along a row of tiles all read the same lines, so they share the prefetching.
  DEVICE void start_prefetching() {
    const u32 quarter = lane_block(lane);
    const u32 sharing = gridDim.x >= 8 ? 7 : gridDim.x >= 4 ? 3 : gridDim.x >= 2;
    const bool is_turn = !((lane_row(lane) ^ blockIdx.x) & sharing);
    const bool has_line = is_turn && quarter < 2 * OWN_FRAGS && has(quarter / 2);
    line = row_of(quarter / 2 % OWN_FRAGS) + quarter % 2 * (A_K_TILE_BYTES / 2);
    prefetched_k_tiles = has_line ? whole_k_tiles : 0;
    prefetch(FIRST_PREFETCHED, first), prefetch(FIRST_PREFETCHED + 1, first);
    asm volatile("" : "+l"(line));
    prefetched_k_tiles = kept(prefetched_k_tiles, lane);
  }

  DEVICE void prefetch(u32 own_k_tiles, u32 k_tile) const {
    const u32 ahead = own_k_tiles * SHARERS;
    asm volatile(IF_BELOW(1, 2, "prefetch.global.L2 [%0]")
                 ::"l"(line + ahead * A_K_TILE_BYTES), "r"(k_tile + ahead),
                   "r"(prefetched_k_tiles));
  }

  DEVICE static Array<u32, 4> scales_by_unit(const Block& own) {
    if constexpr (Prologue::IS_IDENTITY) {
      const u32 x = larger(largest_of(own[0]), largest_of(own[1]));
      const u32 y = larger(largest_of(own[2]), largest_of(own[3]));
      const u32 two = scales_of(largest_of_two_lanes(x, y));
      return {both_of(two, 0), both_of(two, 0), both_of(two, 1), both_of(two, 1)};
    }
    const Array<u32, 2> largest = largest_of_blocks(own);
    const u32 low = scales_of(largest[0]), high = scales_of(largest[1]);
    return {both_of(low, 0), both_of(low, 1), both_of(high, 0), both_of(high, 1)};
  }

  template <u32 STEP> DEVICE void round(Ring& ring, const Prologue& prologue, u32 to, u32 k_tile) {
    constexpr u32 AHEAD = ahead_of(STEP), OWN_FRAG = STEP % OWN_FRAGS;
    Block& own = values[STEP];
    if (k_tile + AHEAD >= whole_k_tiles) own[2] = own[3] = {}, pin(own);  // so it stays a branch
    Block items = prologue.staged(own);
    // A wait for one load is a wait for all, so the next ones start once these have been used.
    if constexpr (ROUNDS_A) {
      const Array<u32, 4> scales = scales_by_unit(items);
      if (STEP % BATCH == 0) __syncwarp(), load_batch(STEP + BATCH, k_tile);
      UNROLLED (u32 i = 0; i < 16; ++i)
        items[i / 4].word[i % 4] = rounded(items[i / 4].word[i % 4], scales[i / 4]);
    }
    if (OWN_FRAG == 0) ring.barriers_of(k_tile, AHEAD).drained.wait(Ring::parity_of(k_tile) ^ 1);
    to += (k_tile % STAGES + AHEAD) * Ring::STAGE_BYTES;
    to += OWN_FRAG * (PER_K_TILE - turn_of(STEP) * SECONDS) * Ring::FRAGMENT_BYTES;
    UNROLLED (u32 i = 0; i < 4; ++i)
      store_transposed(to + Ring::place_of(unit_of(0, i), 0), items[i]);
  }
  template <u32 STEP>
  DEVICE void round_batch(Ring& ring, const Prologue& prologue, u32 to, u32 k_tile) {
    round<STEP>(ring, prologue, to, k_tile);
    if constexpr (BATCH > 1)
      if (has(STEP + 1)) round<STEP + 1>(ring, prologue, to, k_tile);
    // Without the warp's barrier, ptxas starts these before the stores, which then wait for them.
    if (!ROUNDS_A) __syncwarp(), load_batch(STEP + BATCH, k_tile);
    if ((STEP + BATCH) % OWN_FRAGS) return;
    publish_shared(), __syncwarp();
    if (lane == 0) ring.barriers_of(k_tile, ahead_of(STEP)).filled.arrive();
    if (PREFETCHES) prefetch(STEP / OWN_FRAGS + FIRST_PREFETCHED + 2, k_tile);
  }
};
