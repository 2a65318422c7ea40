// The split-K kernel's main loop, with k left whole, on each expert's rows and weights.
#include "operands.cuh"

#include "bias.cuh"
#include "experts.cuh"
#include "prologues.cuh"
#include "schedulers.cuh"

constexpr u32 STAGE_K_TILES = 4, PAIRS = MOST_PAIRS;
typedef SplitK<TILE_ROWS, STAGE_K_TILES, WEIGHTS_POLICY, CACHED, Unsplit> Dense;
typedef Sums TileSums[Dense::FRAGS_M][2];

// An epilogue says which pair of fragments a wave takes, and stores the tile. `part` counts the
// waves that multiply. The macro Output names one of these.
struct Store {
  static DEVICE u32 pair_of(u32 part, u32 n) { return group_x() * PAIRS + part; }

  DEVICE void operator()(const Dense& own, const Scheduler& tile, u32 part,
                         const TileSums& sums) const {
    const u32 pitch = own.p.n * BF16_BYTES, lane = own.lane;
    const Buffer c{own.p.c + u64(tile.first) * pitch, tile.extent * pitch};
    UNROLLED (u32 i = 0; i < Dense::FRAGS_M; ++i) {
      const u32 place = i * FRAG_M + lane / 4, row = tile.row(place);
      store<CACHED>(c, pitch, (place < tile.rows ? row : tile.extent) - lane / 4,
                    pair_of(part, own.p.n) * 2 * FRAG_N * BF16_BYTES, sums[i],
                    own.memory.c_staging[part] + i * FRAG_M, lane);
    }
  }
};

#ifdef GATE
#include "gates.cuh"

// C has n / 2 columns. The waves meet in LDS, and a thread then activates eight values of a row.
struct Activate {
  Gate gate;

  static DEVICE u32 pair_of(u32 part, u32 n) {
    return INTERLEAVED ? group_x() * PAIRS + part
                       : group_x() * (PAIRS / 2) + part % 2 + part / 2 * (n / (4 * FRAG_N));
  }

  DEVICE void operator()(const Dense& own, const Scheduler& tile, u32 part,
                         const TileSums& sums) const {
    typedef Vector<__bf16, 8> Eight;
    auto& staged = own.memory.c_staging;
    const u32 lane = own.lane, place = part * (WAVE / 8) + lane / 8, unit = lane % 8;
    const u32 row = tile.row(place);
    UNROLLED (u32 i = 0; i < 2 * Dense::FRAGS_M; ++i) {
      const Four four = rounded(sums[i / 2][i % 2]);
      Four* to = (Four*)&staged[part][i / 2 * FRAG_M + lane_row(lane)];
      __builtin_memcpy(to + i % 2 * 4 + lane_block(lane), &four, sizeof(Four));
    }
    sync_group();
    if (place >= tile.rows) return;
    Eight inputs[2], out;
    UNROLLED (u32 i = 0; i < 2; ++i) {
      const u32 from = INTERLEAVED ? 2 * unit + i : unit + 8 * i;
      inputs[i] = __builtin_bit_cast(Eight, staged[from / 4][place][from % 4]);
    }
    UNROLLED (u32 i = 0; i < 8; ++i)
      out[i] = INTERLEAVED ? gate(inputs[i / 4][i % 4 * 2], inputs[i / 4][i % 4 * 2 + 1])
                           : gate(inputs[0][i], inputs[1][i]);
    const u32 pitch = own.p.n / 2 * BF16_BYTES;
    const Buffer c{own.p.c + u64(tile.first) * pitch, tile.extent * pitch};
    c.write<CACHED>(row * pitch + (group_x() * 8 + unit) * sizeof(Eight), out);
  }
};
#endif

// SHARERS rows of C are made from one row of A. `routing` and `sorted` are the scheduler's.
template <class... More>
__global__ __launch_bounds__(Dense::MOST_THREADS) void grouped(
    const void* routing, const char* a, const char* b, const char* scales, u32 a_pitch, u32 m,
    u32 n, u32 k, const u32* sorted, char* c, const Four* bias, const char* matrix, More... more) {
  __shared__ Dense::Memory memory;
  __shared__ u32 lists[QUANTISERS + PAIRS][Scheduler::ROOM];
  if (group_x() * PAIRS * 2 * FRAG_N >= n) return;
  const u32 lane = thread_index() % WAVE, wave = wave_index();
  const Scheduler tile{routing, sorted, m, lane, lists[wave]};
  if (!tile.rows) return;

  const u64 expert = tile.expert;
  const u64 scale_bytes = scale_bytes_of(n, k);
  const Problem p{a, b + expert * n * (k / 2), scales + expert * scale_bytes, c, a_pitch, m, n, k};
  // Every tile starts at the first stage, so that a row's sum does not depend on which one has it.
  const Dense own{.p = p, .memory = memory, .first_stage = 0};
  const bool has_weights = expert < EXPERTS;
  if (wave < QUANTISERS) {
    if (!has_weights) return;
    const Buffer rows{a + u64(tile.first) * a_pitch,
                      (tile.extent - 1) / SHARERS * a_pitch + k * BF16_BYTES};
    auto start_of = [&](u32 i) {
      const u32 row = tile.row(i);
      return i < tile.rows ? row / SHARERS * a_pitch : OUT_OF_RANGE;
    };
    return Quantiser<TILE_ROWS, STAGE_K_TILES>{rows, k, lane, wave, start_of}.feed(own, matrix);
  }
  const u32 part = wave - QUANTISERS, pair = Output::pair_of(part, n), column = 2 * pair * FRAG_N;
  if (column >= n) return;
  TileSums sums = {};
  if (has_weights) {
    own.main_loop(sums, pair);
    if (BIAS)
      for (auto& fragments : sums) AddBias{bias + expert * n / 4}(fragments, column, n, lane);
  }
  Output{more...}(own, tile, part, sums);
}
