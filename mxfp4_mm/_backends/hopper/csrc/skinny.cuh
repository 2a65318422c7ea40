// For up to 16 rows, where reading the weights should be all that takes time. A block keeps to a
// run of fragments of B, and its WARPS warps divide k, so no sums pass between blocks.
//
// A tile is ROWS by two fragments, and a warp's step is one k-tile of it. The codes go straight to
// registers. Each warp rounds the k-tiles of A that it will need, and keeps them for later tiles
// if there is room. The file that includes this one has defined the Scheduler.
#pragma once
#include "epilogues.cuh"
#include "own_activations.cuh"

constexpr u32 FRAGS_N = COLUMNS / FRAG_N;
static_assert(FRAGS_N == 2 && WARPS % 2 == 0);

struct Skinny {
  typedef float Memory[WARPS][ROWS][COLUMNS + 4];  // padded, so that a warp's rows miss each other
  struct Step { u32 tile, k_tile; };
  struct Fragment {  // a lane's block of two columns, which are 8 apart
    Array<Words, 2> codes;
    Array<u32, 2> scales;
  };

  const Problem p;
  const Scheduler& scheduler;
  const Epilogue& epilogue;
  Memory& memory;
  const u32 lane = threadIdx.x % WARP, warp = warp_index();
  const u32 k_tiles = ceil_div(p.k, K_TILE), steps = (k_tiles + WARPS - 1 - warp) / WARPS;
  const u32 frags = scheduler.frags, tiles = ceil_div(frags, FRAGS_N);
  const u32 frag_pitch = p.k * (FRAG_N / 2), scale_pitch = ceil_div(k_tiles, 2) * SCALE_TILE_BYTES;
  const u32 cell = lane_block(lane) * FRAG_N + lane_row(lane);
  u32 own_k_tiles;
  u64 own_codes, own_scales;

  DEVICE Step after(Step step) const {
    const u32 k_tile = step.k_tile + WARPS;
    return k_tile < k_tiles ? Step{step.tile, k_tile} : Step{step.tile + 1, warp};
  }

  // Starts a step's weights on their way to L2.
  DEVICE void prefetch(Step step) const {
    const u32 own = step.tile * FRAGS_N + lane / 16, line = lane % 16;
    const u64 frag = scheduler.frag(p, own);
    const u32 at = step.k_tile * B_K_TILE_BYTES + line * 128;
    const char* from = line < 8 ? p.b + frag * frag_pitch + at
                                : p.scales + frag / 2 * scale_pitch + step.k_tile / 2 * SCALE_TILE_BYTES + (line - 8) * 128;
    if (own < frags && (line < 8 ? at < frag_pitch : line < 10))
#if BULK
      if (line % 8 == 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(line ? 256 : least(1024, frag_pitch - at)));
#else
      asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
#endif
  }

  // Past k a lane keeps what it had, which meets zeros. That is nothing, or of the same columns.
  DEVICE void load(Fragment& to, Step step, u32 i) const {
    if (step.tile * FRAGS_N + i >= frags || step.k_tile >= own_k_tiles) return;
    const u32 frag = scheduler.frag(p, step.tile * FRAGS_N + i);
    const Words* codes =
        (const Words*)(own_codes + u64(step.k_tile) * B_K_TILE_BYTES + u64(frag) * frag_pitch);
    const u64 scales = own_scales + u64(step.k_tile) * (SCALE_TILE_BYTES / 2) +
                       u64(frag / 2) * scale_pitch | frag % 2;
    UNROLLED (u32 column = 0; column < 2; ++column) {
      u32* w = to.codes[column].word;
#if EVICT
      asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(codes + 8 * column), "l"(0x12F0000000000000ull));
#else
      asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(codes + 8 * column));
#endif
      asm volatile("ld.global.u8 %0, [%1];"
                   : "=r"(to.scales[column]) : "l"(scales + 8 * column * SCALE_ROW_STRIDE));
    }
  }

  template <bool LARGE_SCALES> DEVICE static void multiply(
      Sums (&sums)[FRAGS_M], const Fragment& b, const Array<Block, FRAGS_M>& a) {
    UNROLLED (u32 i = 0; i < 8; ++i) {
      const u32 w = i / 2, half = i % 2;
      const Words weights =
          decode_operand<LARGE_SCALES>({b.codes[0].word[w], b.codes[1].word[w]}, b.scales, half);
      UNROLLED (u32 f = 0; f < FRAGS_M; ++f)
        mma(sums[f], weights, a[f][w].word[2 * half], a[f][w].word[2 * half + 1]);
    }
  }

  DEVICE void run(const Prologue& prologue, OwnActivations::Slot* rings, u32 slots) {
    Step next = {0, warp}, ahead = next;
    if (steps)
      _Pragma("unroll 1") for (u32 i = 0; i < BEFORE; ++i) prefetch(ahead), ahead = after(ahead);
    own_k_tiles = kept((p.k / BLOCK + 3 - lane_block(lane)) / 4, lane);
    own_codes = kept(u64(p.b) + cell * sizeof(Words), lane);
    own_scales = kept(u64(p.scales) + cell * SCALE_ROW_STRIDE - warp % 2 * (SCALE_TILE_BYTES / 2 - SCALE_K_STRIDE), lane);
    OwnActivations activations{p, scheduler, prologue, rings + warp * slots, slots, steps, tiles};
    Fragment weights[FRAGS_N] = {};
    if (!Scheduler::HAS_WAITED) await_previous_kernel();
    if (!LATE) let_next_kernel_start();
    if (steps) activations.fetch(0, 0), load(weights[0], next, 0), load(weights[1], next, 1);
    if (warp == WARPS - 1) prologue.stage();
    if (!Prologue::IS_IDENTITY) __syncthreads();

    _Pragma("unroll 1") for (u32 tile = 0; tile < tiles; ++tile) {
      Sums sums[FRAGS_N][FRAGS_M] = {};
      if (warp < FRAGS_N && tile * FRAGS_N + warp < frags)
        epilogue.prefetch(scheduler.column0 + scheduler.frag(p, tile * FRAGS_N + warp) * FRAG_N);
      _Pragma("unroll 1") for (u32 step = 0; step < steps; ++step) {
        const auto a = activations.operands(step);
        next = after(next);
        if (LATE && tile + 1 == tiles && step + LATE >= steps) let_next_kernel_start();
        if (AHEAD) prefetch(ahead), ahead = after(ahead);
        UNROLLED (u32 i = 0; i < FRAGS_N; ++i) {
          if (i && tile * FRAGS_N + i >= frags) break;
          const Fragment& b = weights[i];
          if (!__any_sync(~0u, max(b.scales[0], b.scales[1]) > DIRECT_SCALE))
            multiply<false>(sums[i], b, a);
          else multiply<true>(sums[i], b, a);
          load(weights[i], next, i);
        }
      }
      if (LATE && tile + 1 == tiles) let_next_kernel_start();
      add_and_store(sums, tile);
    }
  }

  // A thread adds up two values of a row, in the order of the warps. They are adjacent columns or,
  // if the scheduler says that the fragments are PAIRED, one column of each.
  DEVICE void add_and_store(const Sums (&sums)[FRAGS_N][FRAGS_M], u32 tile) {
    if (tile) __syncthreads();
    UNROLLED (u32 j = 0; j < FRAGS_N * FRAGS_M * 4; ++j) {
      const u32 i = j / 4 % FRAGS_N, f = j / 4 / FRAGS_N, column = lane_row(lane) + j / 2 % 2 * 8;
      const u32 place = Scheduler::PAIRED ? 2 * column + i : i * FRAG_N + column;
      memory[warp][f * FRAG_M + 2 * lane_block(lane) + j % 2][place] = sums[i][f].item[j % 4];
    }
    __syncthreads();
    const u32 own = threadIdx.x % FRAG_N, first = tile * FRAGS_N + own / 8 * !Scheduler::PAIRED;
    const u32 row = (threadIdx.x / FRAG_N + 2 * tile) % (2 * WARPS);  // the warps take turns
    static_assert(2 * WARPS >= ROWS);
    if (row >= scheduler.rows || first >= frags) return;
    const u32 column = scheduler.frag(p, first) * FRAG_N + (Scheduler::PAIRED ? own : own % 8 * 2);
    const u64 at = scheduler.column0 + column;
    const u32 fetched = Scheduler::PAIRED
                            ? __byte_perm(epilogue.fetch(at), epilogue.fetch(at + p.n / 2), 0x5410)
                            : epilogue.fetch_adjacent(at);
    float2 total = {};
    UNROLLED (u32 other = 0; other < WARPS; ++other) {
      const float2 part = ((const float2*)memory[other][row])[own];
      total.x += part.x, total.y += part.y;
    }
    scheduler.store(p, row, column, epilogue(to_bf16(total.x * RESTORE, total.y * RESTORE), fetched));
  }
};

// The launch makes room for `slots` slots for each warp: at least two, or as many as k needs.
__global__ __launch_bounds__(WARPS * WARP, RESIDENT) void skinny(
    Problem p, Prologue prologue, Epilogue epilogue, Scheduler::Arguments arguments, u32 slots) {
  alignas(float2) __shared__ Skinny::Memory memory;
  extern __shared__ OwnActivations::Slot rings[];
  Scheduler scheduler{arguments};
  if (scheduler.start(p)) Skinny{p, scheduler, epilogue, memory}.run(prologue, rings, slots);
}
