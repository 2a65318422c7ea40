// Keeps memory busy between two launches.
#pragma once
#include "sm90.cuh"

// Starts some k-tiles of one fragment of B on their way to L2, with their scales. It is for one
// lane, and the fragment and the first k-tile must exist.
DEVICE void prefetch_weights(const char* b, const char* scales, u32 k, u32 frag, u32 k_tile0,
                             u32 k_tiles) {
  const u32 frag_pitch = k * (FRAG_N / 2), start = k_tile0 * B_K_TILE_BYTES;
  prefetch_to_l2(b + u64(frag) * frag_pitch + start,
                 least(k_tiles * B_K_TILE_BYTES, frag_pitch - start));
  const u32 scale_tiles = ceil_div(k, 2 * K_TILE), first = k_tile0 / 2;
  if (frag % 2 == 0)
    prefetch_to_l2(scales + (u64(frag / 2) * scale_tiles + first) * SCALE_TILE_BYTES,
                   least(ceil_div(k_tiles, 2), scale_tiles - first) * SCALE_TILE_BYTES);
}
