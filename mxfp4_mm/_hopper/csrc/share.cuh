// Where a block's inputs and outputs lie.
#pragma once
#include "rounding.cuh"

#include "entry_split_k.cuh"

// A block's share of the problem: ROWS rows of A and C, and TILES tiles of B.
template <u32 ROWS, u32 TILES>
struct Share {
  const Problem p;
  const char* const bias;
  const u32 row0 = group_down() * ROWS, tile0 = group_across() * TILES;
  const u32 rows = least(p.m - row0, ROWS), tiles = least(p.n / TILE - tile0, TILES);
  const u32 tile_pitch = p.k * (TILE / 2), scale_pitch = ceil_div(p.k, 2 * STEP) * PATCH_BYTES;
  const char* const a = p.a + size_t(row0) * p.a_pitch;
  const char* const b = p.b + size_t(tile0) * tile_pitch;
  const char* const scales = p.scales + size_t(tile0 / 2) * scale_pitch;

  // Where a lane's first scale word lies, and the bit at which its byte starts.
  DEVICE u32 scale_offset(u32 tile, u32 step, u32 lane) const {
    const u32 patches = (tile0 % 2 + tile) / 2 * scale_pitch + step / 2 * PATCH_BYTES;
    return patches + cell_of(lane) * SCALE_ROW;
  }
  DEVICE u32 scale_shift(u32 tile, u32 step) const {
    return step % 2 * (SCALE_STEP * 8) + (tile0 + tile) % 2 * (SCALE_TILE * 8);
  }

  // Call it while the first loads are on their way. At the end, a warp would wait for the pointer
  // and then for the values.
  DEVICE void prefetch_bias(u32 tile) const {
    if (bias && tile < tiles)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(bias + (tile0 + tile) * TILE * BF16_BYTES));
  }

  DEVICE void write(u32 band, u32 tile, u32 lane, const Sums& sums) const {
    const u32 byte = (tile0 + tile) * TILE * BF16_BYTES, pitch = p.n * BF16_BYTES;
    store(p.c + size_t(row0) * pitch + byte, pitch, band * BAND, tile < tiles ? rows : 0, lane,
          sums, bias ? bias + byte : nullptr, RESTORE_SUMS);
  }
};
