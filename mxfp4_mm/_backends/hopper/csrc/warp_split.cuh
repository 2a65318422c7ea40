// For few rows and a short k: each warp rounds its own part of A, with no wait for another.
// Such a launch lasts as long as one warp's chain of instructions, so a warp takes only a slice of
// k at a time, which is half a k-tile. Two adjacent lanes share each of the slice's two blocks.
//
// A block of WARPS warps has a tile of ROWS x COLUMNS. ONE_SLICE says that k is exactly one slice
// for each warp: then the compiler drops the loop and most of the arithmetic. The file that
// includes this one has defined the Scheduler.
#pragma once
#include "epilogues.cuh"
#include "operands.cuh"
#include "prologues.cuh"

constexpr u32 SLICE = 64;
constexpr u32 FRAGS_M = ROWS / FRAG_M, FRAGS_N = COLUMNS / FRAG_N;
// A line is a word of C for each lane: every other row of a fragment.
constexpr u32 LINES = FRAGS_M * FRAGS_N * 2, OWN_LINES = ceil_div(LINES, WARPS);

// A lane's half of a block: of one row of A, as it is read and as the operand; and of two columns.
typedef Array<Words, 2> HalfBlock;
typedef Array<uint2, LANE_COLUMNS> HalfCodes;

// From a quarter of each of two blocks, as a prologue has them, to half of one.
DEVICE HalfBlock halves_of(const HalfBlock& quarters, u32 lane) {
  const bool is_odd = lane % 2, has_second = lane % 4 / 2;
  HalfBlock halves;
  UNROLLED (u32 w = 0; w < 4; ++w) {
    const u32 x = quarters[0].word[w], y = quarters[1].word[w];
    const u32 first = __shfl_sync(~0u, is_odd ? y : x, 2 * is_odd + has_second, 4);
    const u32 second = __shfl_sync(~0u, is_odd ? x : y, 2 * is_odd + !has_second, 4);
    halves[0].word[w] = has_second ? second : first;
    halves[1].word[w] = has_second ? first : second;
  }
  return halves;
}

DEVICE HalfBlock operand_of(const HalfBlock& values) {
  u32 largest = larger(largest_of(values[0]), largest_of(values[1]));
  if (ROUNDS_A) largest = larger(largest, __shfl_xor_sync(~0u, largest, 1));
  const u32 scale = scales_of(larger(largest, __byte_perm(largest, 0, 0x1032)));
  HalfBlock out;
  UNROLLED (int i = 0; i < 8; ++i)
    out[i / 4].word[i % 4] =
        ROUNDS_A ? rounded_pair(values[i / 4], i % 4, scale) : pair_of(values[i / 4], i % 4);
  return out;
}

struct WarpSplit {
  typedef float2 Memory[WARPS][LINES][WARP];
  struct Slice {
    HalfBlock a[FRAGS_M];
    HalfCodes codes[FRAGS_N];
    Array<u32, LANE_COLUMNS> scales[FRAGS_N];  // words as they are read, and then bytes
  };
  struct Output {
    u32* word;  // null if it lies outside C
    u32 fetched;
  };

  const Problem p;
  const Scheduler& scheduler;
  const Prologue prologue;
  const Epilogue epilogue;
  Memory& memory;
  const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  // Rows and fragments past the end repeat the last one, which is quicker than masking them.
  const u32 row0 = scheduler.row0(), last_frag = p.n / FRAG_N - 1;
  Sums sums[FRAGS_N][FRAGS_M] = {};
  Output outputs[OWN_LINES];

  DEVICE void run() {
    const u32 slices = p.k / SLICE;
    Slice next = read(least(warp, slices - 1));
    if (Prologue::IS_IDENTITY) find_outputs();
    else prologue.stage(warp, WARPS), __syncthreads();
    _Pragma("unroll 1") for (u32 slice = warp; slice < slices; next = read(slice)) {
      multiply(next, slice);
      slice += WARPS;
      if (ONE_SLICE || slice >= slices) break;
    }
    if (!Prologue::IS_IDENTITY) find_outputs();  // the loop had no registers for them
    add_and_store();
  }

  DEVICE Slice read(u32 slice) const {
    Slice got;
    UNROLLED (u32 f = 0; f < FRAGS_M; ++f) {
      const u64 row = least(row0 + f * FRAG_M + lane_row(lane), p.m - 1);
      const Words* values = (const Words*)(p.a + row * p.a_pitch) + slice * 8;
      const u32 own = lane_block(lane);
      got.a[f] = Prologue::IS_IDENTITY ? ((const HalfBlock*)values)[own]
                                       : HalfBlock{values[own], values[own + 4]};
    }
    const u32 cell = (slice * 2 + lane_block(lane) / 2) * FRAG_N + lane_row(lane) * LANE_COLUMNS;
    const u32 scale_at =
        slice / 4 * SCALE_TILE_BYTES + cell % (K_TILE / BLOCK * FRAG_N) * SCALE_ROW_STRIDE;
    const u32 frag_pitch = p.k * (FRAG_N / 2);
    const u32 scale_pitch = ceil_div(p.k, 2 * K_TILE) * SCALE_TILE_BYTES;
    UNROLLED (u32 i = 0; i < FRAGS_N; ++i) {
      const u64 frag = least(scheduler.frag(p, i), last_frag);
      const uint2* codes = (const uint2*)(p.b + frag * frag_pitch) + (cell * 2 + lane % 2);
      got.codes[i] = {__ldcs(codes), __ldcs(codes + 2)};  // read once, so the caches keep A
      if (Scheduler::ADJACENT && FRAGS_N % 2 == 0 && i % 2) {
        got.scales[i] = got.scales[i - 1];  // a pair of fragments shares its words
      } else {
        const uint2 words = *(const uint2*)(p.scales + frag / 2 * scale_pitch + scale_at);
        got.scales[i] = {words.x, words.y};
      }
    }
    return got;
  }

  // Called while the first loads are on their way, which hides it.
  DEVICE void find_outputs() {
    keep_order();
    UNROLLED (u32 i = 0; i < OWN_LINES; ++i) {
      const u32 line = i * WARPS + warp, frag = scheduler.frag(p, line / 2 % FRAGS_N);
      const u32 row = row0 + line / 2 / FRAGS_N * FRAG_M + 2 * lane_block(lane) + line % 2;
      const u32 word = frag * (FRAG_N / 2) + lane_row(lane);
      const bool inside = line < LINES && row < p.m && frag <= last_frag;
      outputs[i].word = inside ? scheduler.word(p, row, word, line / 2 % FRAGS_N) : nullptr;
      outputs[i].fetched = inside ? epilogue.fetch_adjacent(scheduler.column0 + 2 * word) : 0;
      asm volatile("" : "+l"(outputs[i].word));
    }
  }

  template <bool LARGE_SCALES> DEVICE void decode_and_multiply(const Slice& in) {
    UNROLLED (u32 i = 0; i < FRAGS_N * 4; ++i) {
      const u32 frag = i / 4, word = i / 2 % 2, half = i % 2;
      const uint2 x = in.codes[frag][0], y = in.codes[frag][1];
      const Words b =
          decode_operand<LARGE_SCALES>({word ? x.y : x.x, word ? y.y : y.x}, in.scales[frag], half);
      UNROLLED (u32 f = 0; f < FRAGS_M; ++f) {
        const Words& a = in.a[f][word];
        mma(sums[frag][f], b, a.word[2 * half], a.word[2 * half + 1]);
      }
    }
  }

  // One vote for the whole slice leaves the usual path without a branch.
  DEVICE void multiply(Slice in, u32 slice) {
    for (HalfBlock& values : in.a)
      values =
          operand_of(Prologue::IS_IDENTITY ? values : halves_of(prologue.staged(values), lane));
    u32 largest = 0;
    UNROLLED (u32 i = 0; i < FRAGS_N; ++i) {
      const u32 byte = slice / 2 % 2 * SCALE_K_STRIDE + scheduler.frag(p, i) % 2;
      for (u32& scale : in.scales[i].item)
        scale = __byte_perm(scale, 0, 0x4440 + byte), largest = max(largest, scale);
    }
    if (!__any_sync(~0u, largest > DIRECT_SCALE)) decode_and_multiply<false>(in);
    else decode_and_multiply<true>(in);
  }

  // Each warp adds up its own lines, in the order of the warps.
  DEVICE void add_and_store() {
    UNROLLED (u32 line = 0; line < LINES; ++line) {
      const Sums& own = sums[line / 2 % FRAGS_N][line / 2 / FRAGS_N];
      memory[warp][line][lane] = {own.item[line % 2], own.item[line % 2 + 2]};
    }
    __syncthreads();
    UNROLLED (u32 i = 0; i < OWN_LINES; ++i) {
      const u32 line = i * WARPS + warp;
      if (line >= LINES) break;
      float2 total = memory[0][line][lane];
      UNROLLED (u32 other = 1; other < WARPS; ++other)
        total.x += memory[other][line][lane].x, total.y += memory[other][line][lane].y;
      const u32 pair = epilogue(to_bf16(total.x * RESTORE, total.y * RESTORE), outputs[i].fetched);
      asm volatile("{ .reg .pred inside; setp.ne.u64 inside, %0, 0; @inside st.u32 [%0], %1; }"
                   ::"l"(outputs[i].word), "r"(pair) : "memory");
    }
  }
};

__global__ __launch_bounds__(WARPS * WARP, RESIDENT) void warp_split(
    Problem p, Prologue prologue, Epilogue epilogue, Scheduler::Arguments arguments) {
  __shared__ WarpSplit::Memory memory;
  if (ONE_SLICE) p.k = WARPS * SLICE;
  __builtin_assume(threadIdx.x < WARPS * WARP);
  Scheduler scheduler{arguments};
  if (!scheduler.start(p)) return;
  WarpSplit{p, scheduler, prologue, epilogue, memory}.run();
  scheduler.finish(p);
}
