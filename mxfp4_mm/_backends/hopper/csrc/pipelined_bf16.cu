// The pipelined kernel's usual main loop. An earlier launch has put A in the order of the codes.
#include "operands.cuh"
#include "weight_tile.cuh"

// Half a k-tile's four operands.
DEVICE Block decode_half(const Array<Words, 2>& codes, const Array<u32, 2>& scales, u32 half) {
  Block out;
  UNROLLED (u32 i = 0; i < 8; ++i) {
    const u32 w = i / 2, column = i % 2;
    const auto pairs = decode_pairs(codes[column].word[w], half, first_factor(scales[column]));
    UNROLLED (u32 j = 0; j < 2; ++j) out[2 * j + w / 2].word[w % 2 * 2 + column] = pairs[j];
  }
  if (__any_sync(~0u, max(scales[0], scales[1]) > DIRECT_SCALE))  // rare
    UNROLLED (u32 i = 0; i < 16; ++i)
      out[i / 4].word[i % 4] = times(out[i / 4].word[i % 4], second_factor(scales[i % 2]));
  return out;
}

struct MainLoop : Bf16Loop<WeightTile> {
  using Bf16Loop::Bf16Loop;

  template <class Ring> DEVICE void multiply(Sums (&sums)[FRAGS_M], Ring& ring, const Tile& tile) {
    const Place own{in.warp, in.lane};
    // Past the edges the codes read as zero, but the scales may be NaN.
    const bool inside = (tile.frag0 + in.warp) * FRAG_N < in.p.n;
    const u32 own_k_tiles =
        kept(inside ? (in.p.k / BLOCK + 3 - lane_block(in.lane)) / 4 : 0, in.lane);
    ring.multiply(sums, in, tile, RESTORE, [&](const Stage& from, u32 k_tile) {
      const auto codes = from.weights.codes(own);
      const auto scales = from.weights.scales(own, k_tile, k_tile < own_k_tiles);
      return [=](u32 half) { return decode_half(codes, scales, half); };
    });
  }
};

#include "pipelined.cuh"
