// Large tiles on the bf16 unit: W4A16 with many rows, and the input's gradient.
//
// A wave has PAIRS pairs of fragments across, and one SLICE of k in each stage. K_WAVES waves
// divide k. With EXPERTS = 0, the scheduler gives all rows to the one weight.
#include "bias.cuh"
#include "experts.cuh"
#include "schedulers.cuh"
#include "tiled_weights.cuh"

constexpr u32 N_WAVES = TILE_COLUMNS / (PAIRS * 2 * FRAG_N), FRAGS_M = TILE_ROWS / FRAG_M;
constexpr u32 ROWS_AT_ONCE = N_WAVES * WAVE / SLICE_UNITS, A_LOADS = TILE_ROWS / ROWS_AT_ONCE;
static_assert((PAIRS == 1 || PAIRS == 2) && A_LOADS * ROWS_AT_ONCE == TILE_ROWS);

struct SliceOfA {
  Words units[TILE_ROWS][SLICE_UNITS];  // the xor keeps the lanes off each other's banks
  DEVICE Words& at(u32 row, u32 unit) { return units[row][unit ^ row / 2 % SLICE_UNITS]; }
};

struct Tiled {
  typedef Sums WaveSums[PAIRS][FRAGS_M][2];
  struct Memory {
    union {
      SliceOfA a[2][K_WAVES];
      Sums parts[K_WAVES > 1 ? K_WAVES - 1 : 1][K_WAVES > 1 ? N_WAVES : 1][PAIRS][FRAGS_M][2][WAVE];
    };
    union {
      Layout::Memory weights[PAIRS];
      StagedRow staging[2][FRAG_M];
    } of_wave[K_WAVES][N_WAVES];
  };

  const Problem p;  // of this tile's rows and expert
  Memory& memory;
  const u32 lane = thread_index() % WAVE;
  const u32 across = wave_index() % N_WAVES, along_k = wave_index() / N_WAVES;
  const u32 pair0 = (group_x() * N_WAVES + across) * PAIRS;
  const u32 own_row = across * (WAVE / SLICE_UNITS) + lane / SLICE_UNITS;  // of A, to copy

  struct Loaded {
    Words a[A_LOADS];
    Layout weights[PAIRS];
  };

  DEVICE Loaded load(u32 k0) const {
    Loaded out;
    UNROLLED (u32 i = 0; i < PAIRS; ++i) out.weights[i].load(p, pair0 + i, k0, lane);
    const Buffer a{p.a, (p.m - 1) * p.a_pitch + p.k * BF16_BYTES};
    const u32 own_k = k0 + lane % SLICE_UNITS * 8;
    const u32 start = own_k < p.k ? own_k * BF16_BYTES : OUT_OF_RANGE;
    UNROLLED (u32 i = 0; i < A_LOADS; ++i)
      a.read(out.a[i], start + (i * ROWS_AT_ONCE + own_row) * p.a_pitch);
    keep_order();
    return out;
  }

  // The next stage's loads are always in flight.
  DEVICE void main_loop(WaveSums& sums) const {
    Layout::Memory* const own = memory.of_wave[along_k][across].weights;
    Loaded next = load(along_k * SLICE);
    u32 stage = 0;
    do {
      const u32 k0 = (stage * K_WAVES + along_k) * SLICE;
      SliceOfA& a = memory.a[stage % 2][along_k];
      const auto first = next.weights[0].decoded(own[0], pair0, k0, lane);
      const auto last =
          PAIRS == 1 ? first : next.weights[PAIRS - 1].decoded(own[PAIRS - 1], pair0 + 1, k0, lane);
      UNROLLED (u32 i = 0; i < A_LOADS; ++i)
        a.at(i * ROWS_AT_ONCE + own_row, Layout::place_of(lane % SLICE_UNITS)) = next.a[i];
      next = load(k0 + K_WAVES * SLICE);
      sync_group();
      UNROLLED (u32 half = 0; half < 2; ++half) {
        Words b[2 * PAIRS];
        UNROLLED (u32 j = 0; j < 2 * PAIRS; ++j) b[j] = (j / 2 ? last : first)(j % 2, half);
        UNROLLED (u32 i = 0; i < FRAGS_M; ++i) {
          const Words rows = a.at(i * FRAG_M + lane_row(lane), 4 * half + lane_block(lane));
          UNROLLED (u32 j = 0; j < 2 * PAIRS; ++j) multiply(sums[j / 2][i][j % 2], b[j], rows);
        }
      }
      sync_wave();
    } while (++stage * K_WAVES * SLICE < p.k);
  }

  // The first wave along k adds the others' sums, in order, and stores them.
  DEVICE void finish(WaveSums& sums, const Four* bias) const {
    if (K_WAVES > 1) {
      constexpr u32 COUNT = sizeof(WaveSums) / sizeof(Sums);
      Sums* const own = sums[0][0];
      auto part = [&](u32 wave) { return memory.parts[wave - 1][across][0][0]; };
      sync_group();
      if (along_k) UNROLLED (u32 i = 0; i < COUNT; ++i) part(along_k)[i][lane] = own[i];
      sync_group();
      if (along_k) return;
      for (u32 wave = 1; wave < K_WAVES; ++wave)
        UNROLLED (u32 i = 0; i < COUNT; ++i) own[i] += part(wave)[i][lane];
    }
    const u32 pitch = p.n * BF16_BYTES;
    UNROLLED (u32 pair = 0; pair < PAIRS; ++pair) {
      const u32 column = (pair0 + pair) * 2 * FRAG_N;
      if (BIAS && bias)
        for (auto& fragments : sums[pair]) AddBias{bias}(fragments, column, p.n, lane);
      UNROLLED (u32 i = 0; i < FRAGS_M; ++i)
        store<CACHED>({p.c, p.m * pitch}, pitch, i * FRAG_M, column * BF16_BYTES, sums[pair][i],
                      memory.of_wave[0][across].staging[i % 2], lane);
    }
  }
};

__global__ __launch_bounds__(K_WAVES * N_WAVES * WAVE, 2) void tiled(
    const void* offsets, const char* a, const char* b, const char* scales, u32 a_pitch, u32 m,
    u32 n, u32 k, char* c, const Four* bias) {
  __shared__ Tiled::Memory memory;
  const ByOffsets tile{offsets, nullptr, m, thread_index() % WAVE, nullptr};
  if (!tile.rows) return;
  const u64 expert = tile.expert, first = tile.first;
  const u64 scale_bytes = scale_bytes_of(Layout::rows_of(n, k), Layout::columns_of(n, k));
  a += first * a_pitch, c += first * n * BF16_BYTES;
  b += expert * k * (n / 2), scales += expert * scale_bytes;
  const Tiled own{{a, b, scales, c, a_pitch, tile.rows, n, k}, memory};
  Tiled::WaveSums sums = {};
  const bool has_weights = !EXPERTS || expert < EXPERTS;
  if (has_weights) own.main_loop(sums);
  own.finish(sums, has_weights ? bias + expert * n / 4 : nullptr);
}
