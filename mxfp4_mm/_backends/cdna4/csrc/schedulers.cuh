// A scheduler gives a workgroup an expert, and up to TILE_ROWS of its rows. It may get none.
// Every wave works that out for itself. The macro Scheduler names one of these.
//
// In a layer of experts, a row is one of a token's choices, and rows never move: a product gathers
// them from A, and scatters them to C.
#pragma once
#include "lanes.cuh"

constexpr u32 GRID_ROWS = 32768;  // the tiles go along y, and then along z
constexpr u32 MOST_SCANNED = 128;

// Each expert's rows follow the previous one's, to its offset. One more expert has the rest.
struct ByOffsets {
  static constexpr u32 ROOM = 1;  // words of LDS for each wave
  u32 expert = 0, rows = 0;
  u32 first = 0, extent = 0;  // the workgroup's part of A and C, within which `row` counts

  DEVICE ByOffsets(const void* offsets, const u32*, u32 m, u32 lane, u32*) {
    const u32 tile = group_z() * GRID_ROWS + group_y();
    for (u32 done = 0, tiles = 0; expert <= EXPERTS; expert += WAVE) {
      const int offset = expert + lane < EXPERTS ? ((const int*)offsets)[expert + lane] : m;
      const u32 end = running_most(offset < int(done) ? done : least(offset, m));
      const u32 start = of_previous_lane(end, done), own_tiles = ceil_div(end - start, TILE_ROWS);
      const u32 tiles_end = tiles + running_sum(own_tiles);
      if (const u64 later = lanes_where(tile < tiles_end)) {
        const u32 owner = __builtin_ctzll(later);
        first = of_lane(start + (tile + own_tiles - tiles_end) * TILE_ROWS, owner);
        extent = rows = least(of_lane(end, owner) - first, TILE_ROWS), expert += owner;
        return;
      }
      done = of_lane(end, WAVE - 1), tiles = of_lane(tiles_end, WAVE - 1);
    }
  }
  DEVICE u32 row(u32 i) const { return i; }
};

// The same runs, in the list of rows that `route` has sorted by expert.
struct BySortedList : ByOffsets {
  const u32* own;

  DEVICE BySortedList(const void* offsets, const u32* sorted, u32 m, u32 lane, u32*)
      : ByOffsets(offsets, nullptr, m, lane, nullptr), own(sorted + first) {
    first = 0, extent = m;
    if (expert >= EXPERTS) rows = 0;
  }
  DEVICE u32 row(u32 i) const { return own[least(i, rows - 1)]; }
};

// For up to MOST_SCANNED rows, with nothing sorted. There is a tile for each row, but only every
// TILE_ROWS-th row of an expert leads one, and takes that expert's next rows along.
template <class Index> struct ByIndex {
  static constexpr u32 ROOM = TILE_ROWS, PARTS = MOST_SCANNED / WAVE;
  const u32* own;
  u32 expert = 0, rows = 0, first = 0, extent;

  DEVICE ByIndex(const void* indices, const u32*, u32 m, u32 lane, u32* list)
      : own(list), extent(m) {
    const Index* index = (const Index*)indices;
    Index others[PARTS];
    UNROLLED (u32 i = 0; i < PARTS; ++i) others[i] = index[least(i * WAVE + lane, m - 1)];
    const u64 chosen = index[group_y()];
    keep_order();
    u32 earlier = 0, later = 0;
    UNROLLED (u32 i = 0; i < PARTS; ++i) {
      const u32 row = i * WAVE + lane;
      const bool is_same = row < m && u64(others[i]) == chosen, is_later = row >= group_y();
      earlier += __builtin_popcountll(lanes_where(is_same && !is_later));
      const u64 lanes = lanes_where(is_same && is_later);
      if (const u32 place = later + count_before(lanes); is_same && is_later && place < TILE_ROWS)
        list[place] = row;
      later += __builtin_popcountll(lanes);
    }
    sync_wave();
    if (chosen < EXPERTS && earlier % TILE_ROWS == 0)
      expert = chosen, rows = least(later, TILE_ROWS);
  }
  DEVICE u32 row(u32 i) const { return own[least(i, rows - 1)]; }
};
