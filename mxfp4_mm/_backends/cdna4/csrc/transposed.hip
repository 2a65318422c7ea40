// The input's gradient: C [m, n] = A [m, k] times weights of k rows by n. The sums run down the
// weights, across their blocks, so the FP4 unit cannot make them. A lane decodes one block to LDS,
// and a transposing read gives it back as the bf16 unit's operand.
//
// A wave has PAIRS blocks across, and SLICE rows of the weights in each stage. K_WAVES waves divide
// k. With EXPERTS = 0, the scheduler gives all rows to the one weight.
#include "bf16_operands.cuh"
#include "experts.cuh"
#include "schedulers.cuh"

constexpr u32 SLICE = 64, SLICE_UNITS = SLICE * BF16_BYTES / sizeof(Words);
constexpr u32 N_WAVES = TILE_COLUMNS / (PAIRS * BLOCK), FRAGS_M = TILE_ROWS / FRAG_M;
constexpr u32 ROWS_AT_ONCE = N_WAVES * WAVE / SLICE_UNITS, A_LOADS = TILE_ROWS / ROWS_AT_ONCE;
static_assert(SLICE == WAVE && A_LOADS * ROWS_AT_ONCE == TILE_ROWS);

// In both of these, the xor keeps the lanes off each other's banks.
struct SliceOfA {
  Words units[TILE_ROWS][SLICE_UNITS];
  DEVICE Words& at(u32 row, u32 unit) { return units[row][unit ^ row / 2 % SLICE_UNITS]; }
};

struct DecodedBlocks {
  Words units[SLICE][4];
  DEVICE Words& at(u32 row, u32 unit) { return units[row][unit ^ row / 2 % 4 ^ row / 8 % 2 * 2]; }

  // Half the columns by half the rows. Sixteen lanes read four rows, and each receives a column.
  DEVICE Words operand(u32 columns, u32 rows, u32 lane) {
    typedef Vector<short, 4> Column;
    Array<Column, 2> parts;
    UNROLLED (u32 i = 0; i < 2; ++i) {
      const u32 row = rows * (SLICE / 2) + lane_block(lane) * 8 + i * 4 + lane_row(lane) / 4;
      Column* from = (Column*)&at(row, columns * 2 + lane % 4 / 2) + lane % 2;
      parts[i] =
          __builtin_amdgcn_ds_read_tr16_b64_v4i16((__attribute__((address_space(3))) Column*)from);
    }
    return __builtin_bit_cast(Words, parts);
  }
};

struct Transposed {
  typedef Sums WaveSums[PAIRS][FRAGS_M][2];
  struct Memory {
    union {
      SliceOfA a[2][K_WAVES];
      Sums parts[K_WAVES > 1 ? K_WAVES - 1 : 1][K_WAVES > 1 ? N_WAVES : 1][PAIRS][FRAGS_M][2][WAVE];
    };
    union {
      DecodedBlocks decoded[PAIRS];
      StagedRow staging[2][FRAG_M];
    } of_wave[K_WAVES][N_WAVES];
  };

  const Problem p;  // of this tile's rows and expert
  Memory& memory;
  const u32 lane = thread_index() % WAVE;
  const u32 across = wave_index() % N_WAVES, along_k = wave_index() / N_WAVES;
  const u32 block0 = (group_x() * N_WAVES + across) * PAIRS;
  const u32 own_row = across * (WAVE / SLICE_UNITS) + lane / SLICE_UNITS;  // of A, to copy

  struct Loaded {
    Words a[A_LOADS], codes[PAIRS];
    u32 scales[PAIRS];
  };

  // Past k everything reads as zero, as padding may be NaN.
  DEVICE Loaded load(u32 stage) const {
    const u32 k0 = (stage * K_WAVES + along_k) * SLICE, own_k = k0 + lane % SLICE_UNITS * 8;
    const u32 frag_bytes = p.n * (FRAG_N / 2), pair_bytes = ceil_div(p.n, 256) * SCALE_TILE_BYTES;
    const Buffer a{p.a, (p.m - 1) * p.a_pitch + p.k * BF16_BYTES};
    const Buffer codes{p.b + u64(k0 / FRAG_N) * frag_bytes, SLICE / FRAG_N * frag_bytes};
    const Buffer scales{p.scales + u64(k0 / (2 * FRAG_N)) * pair_bytes, 2 * pair_bytes};
    Loaded out;
    UNROLLED (u32 i = 0; i < PAIRS; ++i) {
      const u32 block = block0 + i;
      const u32 base = k0 + lane < p.k && block * BLOCK < p.n ? 0 : OUT_OF_RANGE;
      const u32 code = (block * FRAG_N + lane_row(lane)) * sizeof(Words);
      const u32 scale = block / 8 * SCALE_TILE_BYTES +
                        (block % 4 * FRAG_N + lane_row(lane)) * SCALE_ROW_STRIDE;
      codes.read(out.codes[i], base + lane / FRAG_N * frag_bytes + code);
      scales.read(out.scales[i], base + lane / (2 * FRAG_N) * pair_bytes + scale);
    }
    const u32 start = own_k < p.k ? own_k * BF16_BYTES : OUT_OF_RANGE;
    UNROLLED (u32 i = 0; i < A_LOADS; ++i)
      a.read(out.a[i], start + (i * ROWS_AT_ONCE + own_row) * p.a_pitch);
    keep_order();
    return out;
  }

  // The next stage's loads are always in flight.
  DEVICE void main_loop(WaveSums& sums) const {
    DecodedBlocks* const decoded = memory.of_wave[along_k][across].decoded;
    Loaded next = load(0);
    u32 stage = 0;
    do {
      SliceOfA& a = memory.a[stage % 2][along_k];
      UNROLLED (u32 i = 0; i < PAIRS; ++i) {
        const u32 byte = (block0 + i) / 4 % 2 * SCALE_K_STRIDE + lane / FRAG_N % 2;
        const Weights values = decode({next.codes[i]}, {next.scales[i] >> 8 * byte});
        UNROLLED (u32 unit = 0; unit < 4; ++unit) decoded[i].at(lane, unit) = values[unit];
      }
      UNROLLED (u32 i = 0; i < A_LOADS; ++i)
        a.at(i * ROWS_AT_ONCE + own_row, lane % SLICE_UNITS) = next.a[i];
      next = load(stage + 1);
      sync_group();
      UNROLLED (u32 half = 0; half < 2; ++half) {
        Words b[2 * PAIRS];
        UNROLLED (u32 j = 0; j < 2 * PAIRS; ++j) b[j] = decoded[j / 2].operand(j % 2, half, lane);
        UNROLLED (u32 i = 0; i < FRAGS_M; ++i) {
          const Words rows = a.at(i * FRAG_M + lane_row(lane), 4 * half + lane_block(lane));
          UNROLLED (u32 j = 0; j < 2 * PAIRS; ++j) multiply(sums[j / 2][i][j % 2], b[j], rows);
        }
      }
      sync_wave();
    } while (++stage * K_WAVES * SLICE < p.k);
  }

  // The first wave along k adds the others' sums, in order, and stores them.
  DEVICE void finish(WaveSums& sums) const {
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
    UNROLLED (u32 pair = 0; pair < PAIRS; ++pair)
      UNROLLED (u32 i = 0; i < FRAGS_M; ++i)
        store<CACHED>({p.c, p.m * pitch}, pitch, i * FRAG_M, (block0 + pair) * BLOCK * BF16_BYTES,
                      sums[pair][i], memory.of_wave[0][across].staging[i % 2], lane);
  }
};

__global__ __launch_bounds__(K_WAVES * N_WAVES * WAVE, 2) void transposed(
    const void* offsets, const char* a, const char* b, const char* scales, u32 a_pitch, u32 m,
    u32 n, u32 k, char* c) {
  __shared__ Transposed::Memory memory;
  const ByOffsets tile{offsets, nullptr, m, thread_index() % WAVE, nullptr};
  if (!tile.rows) return;
  const u64 expert = tile.expert, first = tile.first;
  const u64 scale_bytes = u64(scale_pairs(k)) * ceil_div(n, 2 * K_TILE) * SCALE_TILE_BYTES;
  a += first * a_pitch, c += first * n * BF16_BYTES;
  b += expert * k * (n / 2), scales += expert * scale_bytes;
  const Transposed own{{a, b, scales, c, a_pitch, tile.rows, n, k}, memory};
  Transposed::WaveSums sums = {};
  if (!EXPERTS || expert < EXPERTS) own.main_loop(sums);
  own.finish(sums);
}
