// What the kernels for a number of EXPERTS share.
#pragma once
#include "gfx950.cuh"

// The pairs of fragments that each expert has scales for: its rows are padded to 256.
DEVICE u32 scale_pairs(u32 n) { return ceil_div(n, 256) * (256 / (2 * FRAG_N)); }
DEVICE u64 scale_bytes_of(u32 n, u32 k) {
  return u64(scale_pairs(n)) * ceil_div(k, 2 * K_TILE) * SCALE_TILE_BYTES;
}

// What a choice's output is multiplied by. If it names no expert, that output counts as zero.
DEVICE float factor_of(u64 chosen, float weight) {
  return chosen < EXPERTS ? weight : chosen == EXPERTS ? 0 : __builtin_nanf("");
}
