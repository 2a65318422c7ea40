// A scheduler gives a block of the pipelined kernel its tiles of C, one after another. The macro
// Scheduler names one of these.
#pragma once
#include "row_tiles.cuh"

constexpr u32 FRAGS_M = ROWS / FRAG_M, FRAGS_N = COLUMNS / FRAG_N;

struct Tile {
  u32 row0, rows, frag0, expert;
  bool shares_weights;  // with another tile, so L2 should keep them
};

// Tiles go down strips of a few rows, so that those in work at once share A and B in L2. The lowest
// ones move up to end with A, as TMA takes far longer over rows that it must fill with zeros.
constexpr u32 STRIP = 8;
struct Dense {
  static constexpr bool RAGGED = false;
  u32 across, down;

  DEVICE Tile at(const Problem& p, u32 index) const {
    const u32 top = index / (STRIP * across) * STRIP, height = least(down - top, STRIP);
    const u32 lowest = (max(p.m, ROWS) - ROWS + 3) / 4 * 4;  // FP8's factors are copied in fours
    const u32 within = index - top * across, row0 = least((top + within % height) * ROWS, lowest);
    return {row0, least(p.m - row0, ROWS), within / height * FRAGS_N, 0, down > 1};
  }
  // The block's first tile, or one of no rows if the previous kernel may still be deciding that.
  DEVICE Tile foreseen(const Problem& p) const { return at(p, blockIdx.x); }
  template <class Visit> DEVICE void for_each_tile(const Problem& p, Visit visit) const {
    u32 index;  // read anew by each kind of warp, or ptxas spills the one register that all share
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
    _Pragma("unroll 1") for (; index < across * down; index += gridDim.x) visit(at(p, index));
  }
};

// Each expert's rows have tiles of their own, which an earlier launch has listed. A tile may have
// any number of rows up to ROWS, and those below it are another tile's.
struct Grouped {
  static constexpr bool RAGGED = true;
  const RowTile* list;
  u32 across, most_down, is_listed;  // the last: by a launch before the previous one

  template <class Read> DEVICE Tile at(u32 index, Read read) const {
    const u32 down = index / across;
    const uint4 own = down < most_down ? read((const uint4*)list + down) : uint4{};
    return {own.x, own.y, (index - down * across) * FRAGS_N, own.z, own.w != 0};
  }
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
