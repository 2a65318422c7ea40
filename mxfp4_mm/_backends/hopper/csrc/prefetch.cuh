// Finds an expert's weights, and keeps memory busy between two launches.
#pragma once
#include "sm90.cuh"

// The experts' weights follow one another. Their scales are padded to a multiple of 256 rows.
DEVICE u32 frags_before(u32 expert, u32 n) { return expert * (n / FRAG_N); }
DEVICE u32 pairs_before(u32 expert, u32 n) { return expert * ceil_div(n, 256) * (128 / FRAG_N); }
DEVICE u64 weights_before(u32 expert, const Problem& p) {
  return u64(frags_before(expert, p.n)) * (p.k * (FRAG_N / 2));
}
DEVICE u64 scales_before(u32 expert, const Problem& p) {
  return u64(pairs_before(expert, p.n)) * (ceil_div(p.k, 2 * K_TILE) * SCALE_TILE_BYTES);
}

// This is safe before the wait for the previous kernel, as every write passes through L2.
DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
DEVICE void prefetch_to_l2(const char* from, u32 bytes) {
  constexpr u32 LINE = 128;
  _Pragma("unroll 1") for (u32 at = threadIdx.x % WARP * LINE; at < bytes; at += WARP * LINE)
    prefetch_line(from + at);
}

// A warp starts the first k-tiles of one fragment of B on their way to L2, with their scales. The
// fragment must exist.
DEVICE void prefetch_weights(const Problem& p, u32 frag, u32 k_tiles) {
  const u32 frag_pitch = p.k * (FRAG_N / 2), scale_tiles = ceil_div(p.k, 2 * K_TILE);
  prefetch_to_l2(p.b + u64(frag) * frag_pitch, least(k_tiles * B_K_TILE_BYTES, frag_pitch));
  prefetch_to_l2(p.scales + u64(frag / 2) * scale_tiles * SCALE_TILE_BYTES,
                 least(ceil_div(k_tiles, 2), scale_tiles) * SCALE_TILE_BYTES);
}
