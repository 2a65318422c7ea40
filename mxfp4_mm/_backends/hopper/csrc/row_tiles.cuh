// The list that tells the grouped scheduler which rows each tile has, and for which expert.
#pragma once
#include "sm90.cuh"

struct alignas(16) RowTile { u32 row0, rows, expert, has_siblings; };

// Each lane gets its own value, combined with those of all lanes before it.
template <class Combine> DEVICE u32 scan(u32 value, Combine combine) {
  UNROLLED (u32 distance = 1; distance < WARP; distance *= 2) {
    const u32 before = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % WARP >= distance) value = combine(before, value);
  }
  return value;
}
DEVICE u32 running_sum(u32 value) { return scan(value, [](u32 x, u32 y) { return x + y; }); }
DEVICE u32 of_last_lane(u32 value) { return __shfl_sync(~0u, value, WARP - 1); }

struct RowTileList {
  RowTile* list;
  u32 room, most_rows;  // entries, and rows of a tile

  // One warp calls this with the rows of 32 experts at a time, and then `close`. An expert's tiles
  // are of nearly equal height, as a low tile takes almost as long to decode as a high one.
  DEVICE void add(u32& listed, u32 expert, u32 row0, u32 rows) const {
    constexpr u32 UNIT = 2 * FRAG_M;
    const u32 tiles = ceil_div(rows, most_rows), units = ceil_div(rows, UNIT);
    const u32 end = listed + running_sum(tiles);
    for (u32 i = 0, done = 0; i < tiles; ++i) {
      const u32 height = least((units / tiles + (i < units % tiles)) * UNIT, rows - done);
      list[end - tiles + i] = {row0 + done, height, expert, tiles > 1};
      done += height;
    }
    listed = of_last_lane(end);
  }
  DEVICE void close(u32 listed) const {
    for (u32 i = listed + threadIdx.x % WARP; i < room; i += WARP) list[i] = {};
  }
};
