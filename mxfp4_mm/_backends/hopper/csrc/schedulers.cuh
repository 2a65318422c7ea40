// A scheduler gives a block its tiles of C, one after another. For the pipelined kernel, the macro
// Scheduler names one of these.
#pragma once
#include "divisor.cuh"
#include "row_tiles.cuh"

constexpr u32 FRAGS_M = ROWS / FRAG_M, FRAGS_N = COLUMNS / FRAG_N;

struct Tile {
  u32 row0, rows, frag0, expert;
  bool shares_weights;  // with another tile, so L2 should keep them
};

// Tiles go down strips, column by column, so that those in work at once share A and B in L2. The
// lowest move up to end with A, as TMA takes far longer over rows that it must fill with zeros.
struct Dense {
  static constexpr bool RAGGED = false;
  u32 tiles, down, whole_strips;
  Divisor strip_tiles, whole_height, last_height;  // the last strip may be lower than the others

  DEVICE Tile at(const Problem& p, u32 index) const {
    const u32 strip = index / strip_tiles, within = index - strip * strip_tiles;
    const Divisor whole = whole_height, last = last_height;  // copies, so no address is chosen
    const Divisor height = strip < whole_strips ? whole : last;
    const u32 column = within / height, row = strip * whole.value + within - column * height.value;
    const u32 row0 = least(row * ROWS, lowest_row0(p));
    return {row0, least(p.m - row0, ROWS), column * FRAGS_N, 0, down > 1};
  }
  // FP8's factors are copied in fours.
  DEVICE static u32 lowest_row0(const Problem& p) { return (max(p.m, ROWS) - ROWS + 3) / 4 * 4; }
  // Those that the tile below does not have too.
  DEVICE static u32 own_rows(const Problem& p, const Tile& tile) {
    const u32 above_lowest = lowest_row0(p) - tile.row0;
    return above_lowest ? least(above_lowest, ROWS) : tile.rows;
  }
  // The block's first tile, or one of no rows if the previous kernel may still be deciding that.
  DEVICE Tile foreseen(const Problem& p) const { return at(p, blockIdx.x); }
  template <class Visit> DEVICE void for_each_tile(const Problem& p, Visit visit) const {
    u32 index;  // read anew by each kind of warp, or ptxas spills the one register that all share
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
    _Pragma("unroll 1") for (; index < tiles; index += gridDim.x) visit(at(p, index));
  }
};

// Each expert's rows have tiles of their own, which an earlier launch has listed. A tile may have
// any number of rows up to ROWS, and those below it are another tile's.
struct Grouped {
  static constexpr bool RAGGED = true;
  const RowTile* list;
  Divisor across;
  u32 most_down, is_listed;  // the last: by a launch before the previous one

  template <class Read> DEVICE Tile at(u32 index, Read read) const {
    const u32 down = index / across;
    const uint4 own = down < most_down ? read((const uint4*)list + down) : uint4{};
    return {own.x, own.y, (index - down * across) * FRAGS_N, own.z, own.w != 0};
  }
  DEVICE static u32 own_rows(const Problem&, const Tile& tile) { return tile.rows; }
  DEVICE Tile foreseen(const Problem&) const {
    return is_listed ? at(blockIdx.x, [](const uint4* own) { return __ldcg(own); }) : Tile{};
  }
  template <class Visit> DEVICE void for_each_tile(const Problem&, Visit visit) const {
    _Pragma("unroll 1") for (u32 index = blockIdx.x;; index += gridDim.x) {
      const Tile tile = at(index, [](const uint4* own) { return *own; });
      if (!tile.rows) return;
      const RowTile* next = list + least((index + gridDim.x) / across, most_down - 1);
      asm volatile("prefetch.global.L1 [%0];" ::"l"(next));
      visit(tile);
    }
  }
};
