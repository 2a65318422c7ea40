// What the entry's split-K skeleton asks of a chip, for Hopper: lanes, loads, rounding, decoding,
// the matrix instruction and the store. Hopper has no FP4 unit, so both operands become bf16.
#pragma once
#include <cuda_runtime.h>

#include "entry_types.cuh"  // this and entry_split_k.cuh are text from submission.py

constexpr u32 WAVE = 32, BAND = 8, LANE_COLUMNS = 2;
DEVICE u32 lane_row(u32 lane) { return lane / 4; }
DEVICE u32 lane_block(u32 lane) { return lane % 4; }

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 wave_index() { return __shfl_sync(~0u, threadIdx.x / WAVE, 0); }
DEVICE u32 group_across() { return blockIdx.x; }
DEVICE u32 group_down() { return blockIdx.y; }
DEVICE u32 group_split() { return blockIdx.z; }
DEVICE u32 low_byte(u32 x) { return x & 0xFF; }
DEVICE void keep_order() { asm volatile("" ::: "memory"); }
DEVICE void sync_wave() { __syncwarp(); }
template <class T> DEVICE void fetch_now(T) {}
DEVICE void sync_group() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Predicated by hand, or the compiler works each address out again under its condition.
#define IF_BELOW(x, y, instruction) \
  "{ .reg .pred below; setp.lt.u32 below, %" #x ", %" #y "; @below " instruction "; }"

enum : u32 { CACHED, ONCE, COHERENT };  // gfx950's cache policies, which change nothing here

struct Window {
  const char* base;
  u32 bytes;
  template <u32 POLICY = CACHED, class T> DEVICE void read(T& got, u32 at) const {
    got = {};
    u32* word = (u32*)&got;
    if constexpr (sizeof(T) == 8)
      asm volatile(IF_BELOW(3, 4, "ld.global.v2.u32 {%0, %1}, [%2]")
                   : "+r"(word[0]), "+r"(word[1]) : "l"(base + at), "r"(at), "r"(bytes));
    else UNROLLED (u32 i = 0; i < sizeof(T) / 16; ++i, word += 4)
      asm volatile(IF_BELOW(5, 6, "ld.global.v4.u32 {%0, %1, %2, %3}, [%4]")
                   : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3])
                   : "l"(base + at + i * 16), "r"(at), "r"(bytes));
  }

  // Partial sums bypass the L1, which is not coherent.
  template <u32 POLICY> DEVICE Sums read_sums(u32 at) const {
    const float4 got = at < bytes ? __ldcg((const float4*)(base + at)) : float4{};
    return {got.x, got.y, got.z, got.w};
  }
  template <u32 POLICY> DEVICE void write_sums(u32 at, const Sums& sums) const {
    __stcg((float4*)(base + at), {sums.item[0], sums.item[1], sums.item[2], sums.item[3]});
  }
};

// Counts a warp in, and says whether it is the last. Hopper has only the fenced protocol.
template <u32 HAND_OVER> DEVICE bool arrives_last(u32* counter, u32 count, u32 lane) {
  __threadfence();
  __syncwarp();
  const u32 before = __shfl_sync(~0u, lane == 0 ? atomicInc(counter, count - 1) : 0, 0);
  __threadfence();
  return before == count - 1;
}

// Arithmetic on two bf16 values at once. The sign of a larger or smaller is the xor of both signs.
#define PAIRWISE(name, instruction)                                 \
  DEVICE u32 name(u32 x, u32 y) {                                   \
    asm(instruction ".bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));      \
    return x;                                                       \
  }
PAIRWISE(times, "mul.rn")
PAIRWISE(plus, "add.rn")
PAIRWISE(minus, "sub.rn")
PAIRWISE(larger, "max.NaN.xorsign.abs")
PAIRWISE(smaller, "min.xorsign.abs")
DEVICE constexpr u32 power_of_two(int exponent) { return both((127 + exponent) << FRACTION_BITS); }

// Operands are bf16: activations at 1/64 of their value and weights at 1/4, which is exact for
// every scale and overflows for none.
constexpr float RESTORE_WEIGHTS = 4, RESTORE = 64 * RESTORE_WEIGHTS;

DEVICE u32 to_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 largest_of(const Words& x) {
  return larger(larger(x.word[0], x.word[1]), larger(x.word[2], x.word[3]));
}

// The scales of two blocks from their largest magnitudes. Scale byte 255 comes out as Inf.
DEVICE u32 scales_of(u32 largest) {
  constexpr u32 INFINITE = NAN_SCALE << FRACTION_BITS;
  u32 power = (smaller(largest, both(INFINITE - ROUND_UP)) + both(ROUND_UP)) & both(INFINITE);
  return larger(times(power, power_of_two(-2)), power_of_two(-126));
}

// Values i and i + 4 of eight, the order in which codes decode.
DEVICE u32 pair_of(const Words& eight, int i) {
  return __byte_perm(eight.word[i / 2], eight.word[i / 2 + 2], i % 2 ? 0x7632 : 0x5410);
}

// That pair, rounded to the FP4 grid. Added to its own power of two, x / 64 keeps just the bits
// that FP4 has. Nothing reaches 7, so no clamp.
DEVICE u32 rounded_pair(const Words& eight, int i, u32 scale) {
  u32 x = pair_of(eight, i);
  u32 pivot = larger(x & both(0xFF80), scale);
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(power_of_two(-6)), "r"(pivot));
  return minus(x, pivot);
}

// With its magnitude in bf16's lowest exponent bits, a code reads as its value * 2^-126.
constexpr u32 SPREAD_CODE = 0x81C0;
constexpr u32 DIRECT_SCALE = 130;  // one bf16 factor reaches no further
DEVICE u32 first_factor(u32 scale, bool live = true) {
  return least(scale, DIRECT_SCALE) * both(1 << 7) + (live ? both(124 << 7) : 0);
}
DEVICE u32 second_factor(u32 scale) {
  return scale == NAN_SCALE ? ~0u : both((max(scale, DIRECT_SCALE) - 3) << 7);
}

// Of a word's eight codes, i and i + 4 for i = 2 half and 2 half + 1.
DEVICE Array<u32, 2> decode_pairs(u32 word, u32 half, u32 factor) {
  u32 apart;  // the signs, moved away from their magnitudes
  asm("lop3.b32 %0, %1, %2, 0x01DC01DC, 0xE4;"
      : "=r"(apart) : "r"(half ? word >> 6 : word << 2), "r"(half ? word : word << 8));
  return {times(apart << 4 & both(SPREAD_CODE), factor), times(apart & both(SPREAD_CODE), factor)};
}

// A lane's two blocks of weights as eight operands: [half][w] comes from word w of each.
typedef Array<Block, 2> Weights;
DEVICE Weights decode(const Array<Words, 2>& codes, const Array<u32, 2>& scales, bool live = true) {
  Weights out;
  UNROLLED (u32 i = 0; i < 16; ++i) {
    const u32 half = i / 8, w = i / 2 % 4, column = i % 2;
    const auto pairs =
        decode_pairs(codes[column].word[w], half, first_factor(scales[column], live));
    out[half][w].word[column] = pairs[0], out[half][w].word[column + 2] = pairs[1];
  }
  if (__any_sync(~0u, max(scales[0], scales[1]) > DIRECT_SCALE))  // rare
    UNROLLED (u32 i = 0; i < 32; ++i) {
      u32& pair = out[i / 16][i / 4 % 4].word[i % 4];
      pair = times(pair, second_factor(scales[i % 2]));
    }
  return out;
}

struct Activations { u32 pair[16]; };

struct SharedActivations {
  Activations of[WAVE];
  DEVICE void put(u32 lane, const Activations& a) { of[lane] = a; }
  DEVICE Activations get(u32 lane) const { return of[lane]; }
};

DEVICE Activations quantise(const Block& block) {
  u32 halves = larger(larger(largest_of(block[0]), largest_of(block[1])),
                      larger(largest_of(block[2]), largest_of(block[3])));
  u32 scale = scales_of(larger(halves, __byte_perm(halves, 0, 0x1032)));
  Activations out;
  UNROLLED (int i = 0; i < 16; ++i) out.pair[i] = rounded_pair(block[i / 4], i % 4, scale);
  return out;
}

DEVICE void mma(Sums& sums, const Words& b, u32 a_low, u32 a_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.item[0]), "+f"(sums.item[1]), "+f"(sums.item[2]), "+f"(sums.item[3])
      : "r"(b.word[0]), "r"(b.word[1]), "r"(b.word[2]), "r"(b.word[3]), "r"(a_low), "r"(a_high));
}

// Any order of k serves if both operands share it, so no value moves between lanes.
DEVICE void multiply(Sums& sums, const Weights& b, const Activations& a) {
  UNROLLED (int i = 0; i < 8; ++i) mma(sums, b[i % 2][i / 2], a.pair[2 * i], a.pair[2 * i + 1]);
}

// A lane holds two adjacent columns of two rows.
DEVICE void store(char* corner, u32 pitch, u32 row0, u32 rows, u32 lane, const Sums& sums,
                  const char* bias = nullptr, float restore = RESTORE) {
  UNROLLED (int i = 0; i < 2; ++i) {
    const u32 row = row0 + 2 * lane_block(lane) + i;
    u32 pair = to_bf16(sums.item[i] * restore, sums.item[i + 2] * restore);
    if (bias && row < rows) pair = plus(pair, ((const u32*)bias)[lane_row(lane)]);
    asm volatile(IF_BELOW(2, 3, "st.global.u32 [%0], %1")
                 ::"l"(corner + lane_row(lane) * 4 + size_t(row) * pitch), "r"(pair), "r"(row),
                   "r"(rows));
  }
}

// The skeleton's form of it, which only skeleton.cu needs and defines.
template <u32 POLICY>
DEVICE void store(const Window&, u32, u32, u32, const Sums (&pair)[2], StagedRow*, u32);
