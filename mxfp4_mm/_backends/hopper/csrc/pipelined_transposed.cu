// The pipelined kernel's main loop for the input's gradient: C [m, n] = A [m, k] times weights of
// k rows by n. The sums run down the weights, so adjacent values along k have different scales.
//
// ldmatrix transposes 16-bit units, and so gives a lane four codes of each of two rows. Those
// decode to pairs along k, in A's own order, so no earlier launch is needed.
#include "operands.cuh"
#include "ring.cuh"

// A k-tile of the weights is FRAGS_K fragments by the tile's columns, within one scale tile.
constexpr u32 FRAGS_K = K_TILE / FRAG_N, FRAG_LINES = COLUMNS * (FRAG_N / 2) / LINE_BYTES;
static_assert(2 * K_TILE % COLUMNS == 0);

struct WeightTile {
  Line b[FRAGS_K][FRAG_LINES];
  uint2 scale_tiles[FRAGS_K / 2][SCALE_TILE_BYTES / 8];  // the words of two rows

  DEVICE static Corners corners(const Problem& p, const Tile& tile, u32 k_tile) {
    const u32 frag = tile.expert * (p.k / FRAG_N) + k_tile * FRAGS_K;
    const u32 pair = (tile.expert * ceil_div(p.k, 256) * 2 + k_tile) * (FRAGS_K / 2);
    return {{0, tile.frag0, frag}, {tile.frag0 / 16 * (SCALE_TILE_BYTES / 4), pair}};
  }
};

// As __byte_perm, but a selector from 8 up fills its byte with the sign of the one that it names.
DEVICE u32 permuted(u32 x, u32 y, u32 selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(selectors));
  return x;
}
constexpr u32 EACH_BYTE = 0x1111;  // added to the selectors, it takes the next byte for each

struct MainLoop : Bf16Loop<WeightTile> {
  using Bf16Loop::Bf16Loop;
  static constexpr bool INTERLEAVED = true;

  // What a lane has of a fragment. A word's halves are two adjacent rows, and index w is for
  // those that are 8 w further down.
  struct Fragment {
    u32 codes;      // byte w of a half has two columns
    u32 scales[2];  // by w, sign-extended
  };

  // Two warps share a block of the weights' columns, and each takes two of every four codes.
  template <class Ring> DEVICE void multiply(Sums (&sums)[FRAGS_M], Ring& ring, const Tile& tile) {
    const u32 block = (tile.frag0 + in.warp) / 2;
    const u32 line = in.lane / 16 * FRAG_LINES + in.warp / 2 * 2 + in.lane / 8 % 2;
    const u32 codes_at =
        kept(line * LINE_BYTES + swizzled(line, in.lane % 8) * sizeof(Words), in.lane);
    const u32 scales_at =
        kept((block % 4 * (FRAG_N / 2) + lane_block(in.lane)) * sizeof(uint2), in.lane);
    // The selectors take the same byte of each row.
    const u32 own_codes = kept(0x6240 + in.warp % 2 * EACH_BYTE);
    const u32 own_scales = kept(0xC480 + block / 4 % 2 * SCALE_K_STRIDE * EACH_BYTE);
    const u32 frags = in.p.k / FRAG_N;

    ring.multiply(sums, in, tile, RESTORE, [&](const Stage& from, u32 k_tile) {
      const u32 first_codes = address_of(from.weights.b) + codes_at;
      const u32 first_scales = address_of(from.weights.scale_tiles) + scales_at;
      Array<Fragment, FRAGS_K> own;
      u32 any_bits = 0;
      UNROLLED (u32 frag = 0; frag < FRAGS_K; frag += 2) {
        const Words codes = load_transposed(first_codes + frag * sizeof(from.weights.b[0]));
        const uint2* rows = &shared_at<uint2>(first_scales) + frag / 2 * (SCALE_TILE_BYTES / 8);
        UNROLLED (u32 i = 0; i < 2; ++i) {
          own[frag + i].codes = permuted(codes.word[2 * i], codes.word[2 * i + 1], own_codes);
          UNROLLED (u32 w = 0; w < 2; ++w) {
            const uint2 two = rows[4 * w];
            own[frag + i].scales[w] = permuted(two.x, two.y, own_scales + i * EACH_BYTE);
            any_bits |= own[frag + i].scales[w];
          }
        }
      }
      // Scale bytes below 128 need no second factor, and do no harm past k, where A is zero.
      const bool are_large = __any_sync(~0u, any_bits & both(0x80));
      return [=](u32 half) {
        const u32 inside = frags - least(k_tile * FRAGS_K + 4 * half, frags);
        return __builtin_expect(are_large, false) ? decode<true>(own.item + 4 * half, inside)
                                                  : decode<false>(own.item + 4 * half, inside);
      };
    });
  }

  template <bool ANY_SCALES> DEVICE static Block decode(const Fragment* four, u32 frags_inside) {
    Block out;
    UNROLLED (u32 i = 0; i < 8; ++i) {
      const u32 frag = i / 2, w = i % 2;
      u32 two = four[frag].scales[w];
      if (ANY_SCALES) two &= frag < frags_inside ? both(0xFF) : 0;
      const u32 direct = ANY_SCALES ? __vminu2(two, both(DIRECT_SCALE)) : two;
      auto pairs = decode_pairs(four[frag].codes, w, direct_factors(direct));
      if (ANY_SCALES) {
        const u32 rest = __byte_perm(second_factor(two & 0xFF), second_factor(two >> 16), 0x5410);
        for (u32& pair : pairs.item) pair = times(pair, rest);
      }
      out[frag].word[2 * w] = pairs[0], out[frag].word[2 * w + 1] = pairs[1];
    }
    return out;
  }
};

#include "pipelined.cuh"
