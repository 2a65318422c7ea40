// For few rows and a short k: each warp rounds its own part of A, with no wait for another.
// Such a launch lasts as long as one warp's chain of instructions, so a warp takes only a slice of
// k at a time, which is half a step. Two adjacent lanes share each of the slice's two blocks.
#include "rounding.cuh"

constexpr u32 SLICE = STEP / 2;

// A lane's half of a block: of one row of A, as it is read and as the operand; and of two columns.
typedef Array<Words, 2> HalfBlock;
typedef Array<uint2, LANE_COLUMNS> HalfCodes;

DEVICE HalfBlock operand_of(const HalfBlock& values) {
  u32 largest = larger(largest_of(values[0]), largest_of(values[1]));
  if (MODE == ROUNDED) largest = larger(largest, __shfl_xor_sync(~0u, largest, 1));
  const u32 scale = scales_of(larger(largest, __byte_perm(largest, 0, 0x1032)));
  HalfBlock out;
  UNROLLED (int i = 0; i < 8; ++i)
    out[i / 4].word[i % 4] = MODE == ROUNDED ? rounded_pair(values[i / 4], i % 4, scale)
                                             : pair_of(values[i / 4], i % 4);
  return out;
}

// The warps of a block divide k between them. Rows and tiles past the end repeat the last one,
// which takes fewer instructions than masks do.
template <u32 ROWS, u32 COLUMNS, u32 WAVES>
struct WarpSplit {
  static constexpr u32 BANDS = ROWS / BAND, TILES = COLUMNS / TILE, WARPS = WAVES;
  // A line is a word of C for each lane: every other row of a band, by a tile.
  static constexpr u32 LINES = BANDS * TILES * 2, OWN_LINES = ceil_div(LINES, WAVES);
  typedef float2 Memory[WAVES][LINES][WAVE];

  struct Slice {
    HalfBlock a[BANDS];
    HalfCodes codes[TILES];
    Array<u32, LANE_COLUMNS> scales[TILES];  // words as they are read, and then bytes
  };
  struct Output {
    u32* word;  // null if it lies outside C
    u32 bias;
  };

  const Problem p;
  const u32* const bias;
  Memory& memory;
  const u32 lane = threadIdx.x % WAVE, warp = threadIdx.x / WAVE;
  const u32 row0 = blockIdx.y * ROWS, tile0 = blockIdx.x * TILES, last_tile = p.n / TILE - 1;
  Sums sums[TILES][BANDS] = {};
  Output outputs[OWN_LINES];

  DEVICE Slice read(u32 slice) const {
    Slice got;
    UNROLLED (u32 band = 0; band < BANDS; ++band) {
      const size_t row = least(row0 + band * BAND + lane_row(lane), p.m - 1);
      got.a[band] = ((const HalfBlock*)(p.a + row * p.a_pitch))[slice * 4 + lane_block(lane)];
    }
    const u32 cell = (slice * 2 + lane_block(lane) / 2) * TILE + lane_row(lane) * LANE_COLUMNS;
    const u32 scale_at = slice / 4 * PATCH_BYTES + cell % (STEP / BLOCK * TILE) * SCALE_ROW;
    const u32 tile_pitch = p.k * (TILE / 2), scale_pitch = ceil_div(p.k, 2 * STEP) * PATCH_BYTES;
    UNROLLED (u32 i = 0; i < TILES; ++i) {
      const size_t tile = least(tile0 + i, last_tile);
      const uint2* codes = (const uint2*)(p.b + tile * tile_pitch) + (cell * 2 + lane % 2);
      got.codes[i] = {codes[0], codes[2]};
      if (TILES % 2 == 0 && i % 2) {
        got.scales[i] = got.scales[i - 1];  // a pair of tiles shares its words
      } else {
        const uint2 words = *(const uint2*)(p.scales + tile / 2 * scale_pitch + scale_at);
        got.scales[i] = {words.x, words.y};
      }
    }
    return got;
  }

  // Called while the first loads are on their way, which hides it.
  DEVICE void find_outputs() {
    keep_order();
    UNROLLED (u32 i = 0; i < OWN_LINES; ++i) {
      const u32 line = i * WAVES + warp, tile = tile0 + line / 2 % TILES;
      const u32 row = row0 + line / 2 / TILES * BAND + 2 * lane_block(lane) + line % 2;
      const u32 word = tile * (TILE / 2) + lane_row(lane);
      const bool inside = line < LINES && row < p.m && tile <= last_tile;
      outputs[i].word = inside ? (u32*)(p.c + size_t(row) * (p.n * BF16_BYTES)) + word : nullptr;
      outputs[i].bias = bias && inside ? bias[word] : 0;
      asm volatile("" : "+l"(outputs[i].word));
    }
  }

  template <bool LARGE_SCALES> DEVICE void decode_and_multiply(const Slice& in) {
    UNROLLED (u32 i = 0; i < TILES * 4; ++i) {
      const u32 tile = i / 4, word = i / 2 % 2, half = i % 2;
      Words b;
      UNROLLED (u32 column = 0; column < LANE_COLUMNS; ++column) {
        const uint2 codes = in.codes[tile][column];
        const u32 scale = in.scales[tile][column];
        auto pairs = decode_pairs(word ? codes.y : codes.x, half, first_factor(scale));
        if (LARGE_SCALES) for (u32& pair : pairs.item) pair = times(pair, second_factor(scale));
        b.word[column] = pairs[0], b.word[column + 2] = pairs[1];
      }
      UNROLLED (u32 band = 0; band < BANDS; ++band) {
        const Words& a = in.a[band][word];
        mma(sums[tile][band], b, a.word[2 * half], a.word[2 * half + 1]);
      }
    }
  }

  // One vote for the whole slice leaves the usual path without a branch.
  DEVICE void multiply(Slice in, u32 slice) {
    for (HalfBlock& values : in.a) values = operand_of(values);
    u32 largest = 0;
    UNROLLED (u32 i = 0; i < TILES; ++i) {
      const u32 byte = slice / 2 % 2 * SCALE_STEP + (tile0 + i) % 2 * SCALE_TILE;
      for (u32& scale : in.scales[i].item)
        scale = __byte_perm(scale, 0, 0x4440 + byte), largest = max(largest, scale);
    }
    if (!__any_sync(~0u, largest > DIRECT_SCALE)) decode_and_multiply<false>(in);
    else decode_and_multiply<true>(in);
  }

  // Each warp adds up its own lines, in the order of the warps.
  DEVICE void add_and_store() {
    UNROLLED (u32 line = 0; line < LINES; ++line) {
      const Sums& own = sums[line / 2 % TILES][line / 2 / TILES];
      memory[warp][line][lane] = {own.item[line % 2], own.item[line % 2 + 2]};
    }
    __syncthreads();
    UNROLLED (u32 i = 0; i < OWN_LINES; ++i) {
      const u32 line = i * WAVES + warp;
      if (line >= LINES) break;
      float2 total = memory[0][line][lane];
      UNROLLED (u32 other = 1; other < WAVES; ++other)
        total.x += memory[other][line][lane].x, total.y += memory[other][line][lane].y;
      const u32 pair = to_bf16(total.x * RESTORE_SUMS, total.y * RESTORE_SUMS);
      asm volatile("{ .reg .pred inside; setp.ne.u64 inside, %0, 0;"
                   " @inside st.global.u32 [%0], %1; }"
                   ::"l"(outputs[i].word), "r"(bias ? plus(pair, outputs[i].bias) : pair));
    }
  }
};

// If k is exactly ONE_TURN for each warp, the compiler drops the loop and most of the arithmetic.
template <class Kernel, bool ONE_TURN, bool BIASED>
__global__ __launch_bounds__(Kernel::WARPS * WAVE, 1) void warp_split(Problem p, const u32* bias) {
  __shared__ typename Kernel::Memory memory;
  if (ONE_TURN) p.k = Kernel::WARPS * SLICE;
  __builtin_assume(threadIdx.x < Kernel::WARPS * WAVE && (!BIASED || bias));
  Kernel kernel{p, BIASED ? bias : nullptr, memory};
  const u32 slices = p.k / SLICE;
  auto next = kernel.read(least(kernel.warp, slices - 1));
  kernel.find_outputs();
  _Pragma("unroll 1") for (u32 slice = kernel.warp; slice < slices; next = kernel.read(slice)) {
    kernel.multiply(next, slice);
    slice += Kernel::WARPS;
    if (ONE_TURN || slice >= slices) break;
  }
  kernel.add_and_store();
}

// Even a bias that is null would cost 2% of a launch this short.
template <class Kernel> auto kernel_for(bool one_turn, bool biased) {
  if (one_turn) return biased ? warp_split<Kernel, true, true> : warp_split<Kernel, true, false>;
  return biased ? warp_split<Kernel, false, true> : warp_split<Kernel, false, false>;
}

template <u32... SIZES> const char* load() {
  typedef WarpSplit<SIZES...> Kernel;
  for (u32 i = 0; i < 4; ++i)
    if (const char* error = load_kernel(kernel_for<Kernel>(i / 2, i % 2))) return error;
  return nullptr;
}

template <u32 ROWS, u32 COLUMNS, u32 WAVES>
const char* launch(const Call& call) {
  typedef WarpSplit<ROWS, COLUMNS, WAVES> Kernel;
  const auto kernel = kernel_for<Kernel>(call.k == WAVES * SLICE, call.bias);
  return in_slabs(problem_of(call), [&](Problem p) {
    const dim3 grid(ceil_div(p.n, COLUMNS), ceil_div(p.m, ROWS));
    return Launch{grid, WAVES * WAVE, 0, call.stream}(kernel, p, (const u32*)call.bias);
  });
}
