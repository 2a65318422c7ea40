// A k-tile of B in a stage: how it gets there, and how a warp reads its fragment of it.
#pragma once
#include "prefetch.cuh"
#include "ring.cuh"

constexpr u32 B_LINES = B_K_TILE_BYTES / LINE_BYTES;  // of one fragment

// Where a lane finds its block of two rows of a fragment, 8 apart, among the codes and scales.
struct Place {
  u32 codes[2], scales;
  DEVICE Place(u32 frag, u32 lane, u32 k_tile) {
    const u32 block = lane_block(lane);
    UNROLLED (u32 i = 0; i < 2; ++i) {
      const u32 line = frag * B_LINES + 2 * block + i;
      codes[i] = kept(line * LINE_BYTES + swizzled(line, lane_row(lane)) * sizeof(Words), lane);
    }
    const u32 cell = block * FRAG_N + lane_row(lane);
    const u32 byte = k_tile % 2 * SCALE_K_STRIDE + frag % 2;
    scales = kept(frag / 2 * SCALE_TILE_BYTES + cell * SCALE_ROW_STRIDE + byte, lane);
  }
  DEVICE void advance() { scales ^= SCALE_K_STRIDE; }  // to the next k-tile
};

struct WeightTile {
  char b[FRAGS_N * B_K_TILE_BYTES];
  unsigned char scale_tiles[FRAGS_N / 2 * SCALE_TILE_BYTES];

  DEVICE static Corners corners(const Problem& p, const Tile& tile, u32 k_tile) {
    return {{0, k_tile * B_LINES, frags_before(tile.expert, p.n) + tile.frag0},
            {k_tile / 2 * (SCALE_TILE_BYTES / 4), pairs_before(tile.expert, p.n) + tile.frag0 / 2}};
  }

  DEVICE Array<Words, 2> codes(const Place& place) const {
    return {*(const Words*)(b + place.codes[0]), *(const Words*)(b + place.codes[1])};
  }
  DEVICE Array<u32, 2> scales(const Place& place) const {
    const auto* first = scale_tiles + place.scales;
    return {first[0], first[8 * SCALE_ROW_STRIDE]};
  }
};
