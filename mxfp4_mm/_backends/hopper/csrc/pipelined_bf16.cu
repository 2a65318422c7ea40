// The pipelined kernel's usual main loop. A has been put in the order of the codes.
#include "all_blocks.cuh"
#include "each_block.cuh"
#include "weight_tile.cuh"

// Half a k-tile's four operands. `is_inside` says whether the lane's block lies within k.
template <class IsInside> DEVICE Block decode_half(
    const Array<Words, 2>& codes, const ScalePair& scales, u32 half, IsInside is_inside) {
  Block out;
  UNROLLED (u32 i = 0; i < 8; ++i) {
    const u32 w = i / 2, column = i % 2;
    const auto pairs = decode_pairs(codes[column].word[w], half, scales.first(column));
    UNROLLED (u32 j = 0; j < 2; ++j) out[2 * j + w / 2].word[w % 2 * 2 + column] = pairs[j];
  }
  scales.finish(out.item, is_inside);
  return out;
}

struct MainLoop : Bf16Loop<WeightTile> {
  using Bf16Loop::Bf16Loop;

  template <class Ring> DEVICE void multiply(Sums (&sums)[FRAGS_M], Ring& ring, const Tile& tile) {
    Place own{in.warp, in.lane, in.k_tile0};
    ring.multiply(sums, in, tile, RESTORE, [&](const Stage& from, u32 k_tile) {
      const auto codes = from.weights.codes(own);
      const auto bytes = from.weights.scales(own);
      own.advance();
      const ScalePair scales(bytes[0], bytes[1]);
      auto is_inside = [=] { return k_tile * K_TILE + lane_block(in.lane) * BLOCK < in.p.k; };
      return [=](u32 half) { return decode_half(codes, scales, half, is_inside); };
    });
  }
};

#include "pipelined.cuh"
