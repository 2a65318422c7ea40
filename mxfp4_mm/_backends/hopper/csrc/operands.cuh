// Hopper has no FP4 unit, so both operands become bf16: B is decoded, and if ROUNDS_A is set, A is
// rounded to the FP4 grid.
#pragma once
#include "sm90.cuh"

// Rounded activations are at 1/64 of their value and weights at 1/4, which is exact for every
// scale and overflows for none. The sums are multiplied by this.
constexpr float RESTORE = ROUNDS_A ? 64 * 4 : 4;

DEVICE u32 largest_of(const Words& x) {
  return larger(larger(x.word[0], x.word[1]), larger(x.word[2], x.word[3]));
}

DEVICE u32 largest_of(const Block& x) {
  return larger(larger(largest_of(x[0]), largest_of(x[1])),
                larger(largest_of(x[2]), largest_of(x[3])));
}

// From two pairs, the larger of each.
DEVICE u32 largest_of_each(u32 x, u32 y) {
  return larger(__byte_perm(x, y, 0x5410), __byte_perm(x, y, 0x7632));
}

// The scales of two blocks from their largest magnitudes, times 65/64 for the sake of
// `rounded`. Scale byte 255 comes out as Inf.
DEVICE u32 scales_of(u32 largest) {
  constexpr u32 INFINITE = NAN_SCALE << FRACTION_BITS, ONE_64TH = both(2);
  u32 power = (smaller(largest, both(INFINITE - ROUND_UP)) + both(ROUND_UP)) & both(INFINITE);
  return larger(times(power, power_of_two(-2) + ONE_64TH), power_of_two(-126) + ONE_64TH);
}

// Values i and i + 4 of eight, the order in which codes decode.
DEVICE u32 pair_of(const Words& eight, int i) {
  return __byte_perm(eight.word[i / 2], eight.word[i / 2 + 2], i % 2 ? 0x7632 : 0x5410);
}

// A pair, rounded to the FP4 grid. Taken from x itself, x / 64 keeps just the bits that FP4 has.
// Values below the scale share its grid, and the extra 64th keeps their difference within its power
// of two. Nothing reaches 7, so no clamp.
DEVICE u32 rounded(u32 x, u32 scale) {
  const u32 pivot = larger(x, scale), minus_a_64th = power_of_two(-6) | both(0x8000);
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(minus_a_64th), "r"(pivot));
  return minus(pivot, x);
}
DEVICE u32 rounded_pair(const Words& eight, int i, u32 scale) {
  return rounded(pair_of(eight, i), scale);
}

// From two pairs, the larger of each, and then of what an adjacent lane has.
DEVICE u32 largest_of_two_lanes(u32 x, u32 y) {
  const u32 own = largest_of_each(x, y);
  return larger(own, __shfl_xor_sync(~0u, own, 1));
}

// Four adjacent lanes share a row's k-tile, and each holds the same quarter of all four blocks.
// Each block's largest magnitude, of no particular sign: blocks 0 and 1, then 2 and 3.
DEVICE Array<u32, 2> largest_of_blocks(const Block& values) {
  Array<u32, 2> largest;
  UNROLLED (int i = 0; i < 2; ++i) {
    largest[i] = largest_of_two_lanes(largest_of(values[2 * i]), largest_of(values[2 * i + 1]));
    largest[i] = larger(largest[i], __shfl_xor_sync(~0u, largest[i], 2));
  }
  return largest;
}

// Item i has, of each block, the quarter's values i and i + 4: the order in which codes decode.
DEVICE Block operand_of(const Block& values) {
  Block out;
  if constexpr (!ROUNDS_A) {
    UNROLLED (int i = 0; i < 16; ++i) out[i / 4].word[i % 4] = pair_of(values[i % 4], i / 4);
  } else {
    const Array<u32, 2> largest = largest_of_blocks(values);
    UNROLLED (int block = 0; block < 4; ++block) {
      const u32 scale = both_of(scales_of(largest[block / 2]), block % 2);
      UNROLLED (int i = 0; i < 4; ++i) out[i].word[block] = rounded_pair(values[block], i, scale);
    }
  }
  return out;
}

// With its magnitude in bf16's lowest exponent bits, a code reads as its value * 2^-126.
constexpr u32 SPREAD_CODE = 0x81C0;
constexpr u32 DIRECT_SCALE = 130;  // one bf16 factor reaches no further
DEVICE u32 direct_factor(u32 scale) { return scale * both(1 << 7) + both(124 << 7); }
DEVICE u32 first_factor(u32 scale) { return direct_factor(least(scale, DIRECT_SCALE)); }
// Of two direct scales, which are the halves of a word.
DEVICE u32 direct_factors(u32 scales) { return (scales << FRACTION_BITS) + direct_factor(0); }
DEVICE u32 second_factor(u32 scale) {
  return scale == NAN_SCALE ? ~0u : both((max(scale, DIRECT_SCALE) - 3) << 7);
}

// The scales of two columns, as the halves of a word. All lanes of a warp make theirs at once.
struct ScalePair {
  const u32 scales, direct = __vminu2(scales, both(DIRECT_SCALE));
  const u32 firsts = direct_factors(direct);
  const bool are_large = __any_sync(~0u, direct != scales);  // which is rare

  DEVICE ScalePair(u32 low, u32 high) : scales(low + (high << 16)) {}
  DEVICE u32 first(u32 column) const { return both_of(firsts, column); }

  // Applies the second factors. Past k a scale may be NaN, so there they are zero.
  template <u32 COUNT, class IsInside>
  DEVICE void finish(Words (&operands)[COUNT], IsInside is_inside) const {
    if (!are_large) return;
    const u32 mask = is_inside() ? ~0u : 0;
    const u32 seconds[] = {second_factor(scales & 0xFF) & mask, second_factor(scales >> 16) & mask};
    UNROLLED (u32 i = 0; i < 4 * COUNT; ++i)
      operands[i / 4].word[i % 4] = times(operands[i / 4].word[i % 4], seconds[i % 2]);
  }
};

// Of a word's eight codes, i and i + 4 for i = 2 half and 2 half + 1.
DEVICE Array<u32, 2> decode_pairs(u32 word, u32 half, u32 factor) {
  u32 apart;  // the magnitudes, moved away from their signs by a rotation that both halves share
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(apart)
      : "r"(__funnelshift_r(word, word, 6)), "r"(word), "r"(both(half ? 0x01DC : 0xDC01)));
  if (!half) apart = __funnelshift_l(apart, apart, 8);
  return {times(apart << 4 & both(SPREAD_CODE), factor), times(apart & both(SPREAD_CODE), factor)};
}

// The same of two columns, as the operand of one mma. Most scales need no second factor.
template <bool LARGE_SCALES>
DEVICE Words decode_operand(const Array<u32, 2>& words, const Array<u32, 2>& scales, u32 half) {
  Words out;
  UNROLLED (u32 column = 0; column < LANE_COLUMNS; ++column) {
    const u32 scale = scales[column];
    auto pairs = decode_pairs(words[column], half,
                              LARGE_SCALES ? first_factor(scale) : direct_factor(scale));
    if (LARGE_SCALES) for (u32& pair : pairs.item) pair = times(pair, second_factor(scale));
    out.word[column] = pairs[0], out.word[column + 2] = pairs[1];
  }
  return out;
}

// A lane's two blocks of weights make eight operands: 4 half + w comes from word w of each.
typedef Array<Words, 8> Weights;
template <u32 COUNT = 8> DEVICE Array<Words, COUNT> decode(
    const Array<Words, 2>& codes, const ScalePair& scales, u32 first = 0) {
  Array<Words, COUNT> out;
  UNROLLED (u32 i = 0; i < 2 * COUNT; ++i) {
    const u32 operand = first + i / 2, column = i % 2;
    const u32 word = codes[column].word[operand % 4];
    const auto pairs = decode_pairs(word, operand / 4, scales.first(column));
    out[i / 2].word[column] = pairs[0], out[i / 2].word[column + 2] = pairs[1];
  }
  scales.finish(out.item, [] { return true; });
  return out;
}

// The plainest way to use all that: a lane rounds a whole block, and mma takes it from there.
struct Activations { u32 pair[16]; };

DEVICE Activations quantise(const Block& block) {
  const u32 halves = largest_of(block);
  const u32 scale = scales_of(larger(halves, __byte_perm(halves, 0, 0x1032)));
  Activations out;
  UNROLLED (int i = 0; i < 16; ++i) out.pair[i] = rounded_pair(block[i / 4], i % 4, scale);
  return out;
}

// Any order of k serves if both operands share it, so no value moves between lanes.
DEVICE void multiply(Sums& sums, const Weights& b, const Activations& a) {
  UNROLLED (int i = 0; i < 8; ++i)
    mma(sums, b[i % 2 * 4 + i / 2], a.pair[2 * i], a.pair[2 * i + 1]);
}
