// The pipelined kernel's usual main loop. A has been put in the order of the codes.
#include "all_blocks.cuh"
#include "each_block.cuh"
#include "weight_tile.cuh"

// Half a k-tile's four operands. `is_inside` says whether the lane's block lies within k.
template <class IsInside> DEVICE Block decode_half(
    const Array<Words, 2>& codes, const Array<u32, 2>& scales, u32 half, IsInside is_inside) {
  Block out;
  UNROLLED (u32 i = 0; i < 8; ++i) {
    const u32 w = i / 2, column = i % 2;
    const auto pairs = decode_pairs(codes[column].word[w], half, first_factor(scales[column]));
    UNROLLED (u32 j = 0; j < 2; ++j) out[2 * j + w / 2].word[w % 2 * 2 + column] = pairs[j];
  }
  if (__any_sync(~0u, max(scales[0], scales[1]) > DIRECT_SCALE))  // rare
    UNROLLED (u32 i = 0; i < 16; ++i) {
      u32& pair = out[i / 4].word[i % 4];  // past k the codes read as zero, but a scale may be NaN
      pair = times(pair, second_factor(is_inside() ? scales[i % 2] : 0));
    }
  return out;
}

struct MainLoop : Bf16Loop<WeightTile> {
  using Bf16Loop::Bf16Loop;

  template <class Ring> DEVICE void multiply(Sums (&sums)[FRAGS_M], Ring& ring, const Tile& tile) {
    const Place own{in.warp, in.lane};
    ring.multiply(sums, in, tile, RESTORE, [&](const Stage& from, u32 k_tile) {
      const auto codes = from.weights.codes(own);
      const auto scales = from.weights.scales(own, k_tile);
      auto is_inside = [=] { return k_tile * K_TILE + lane_block(in.lane) * BLOCK < in.p.k; };
      return [=](u32 half) { return decode_half(codes, scales, half, is_inside); };
    });
  }
};

#include "pipelined.cuh"
