// For many rows: one launch quantises A, and a second multiplies large tiles of C.
#include "bias.cuh"
#include "fp4_operands.cuh"
#include "prologues.cuh"

// Quantised A is a row of these for each 32 rows: two fragments by two k-tiles, in the operands'
// order. A scale word has its bytes in the order of B's.
constexpr u32 A_TILE_ROWS = 32, A_TILE_K = 256, A_TILE_BYTES = 4352;
struct ATile {
  Words codes[2][2][WAVE];  // by k-tile and fragment
  u32 scales[WAVE];
};
static_assert(sizeof(ATile) == A_TILE_BYTES);

// The prologue. A workgroup makes A_TILES_AT_ONCE tiles of a row, which hold zeros past m and k.
constexpr u32 A_TILES_AT_ONCE = 2;
__global__ __launch_bounds__(QUANTISERS * WAVE) void quantise_a(
    const char* a, ATile* tiles, const char* matrix, u32 a_pitch, u32 m, u32 k) {
  __shared__ SharedActivations quantised[2 * A_TILES_AT_ONCE][2];
  const u32 lane = thread_index() % WAVE, wave = wave_index(), row0 = group_y() * A_TILE_ROWS;
  const Buffer rows{a + u64(row0) * a_pitch,
                    (least(m - row0, A_TILE_ROWS) - 1) * a_pitch + k * BF16_BYTES};
  auto start_of = [&](u32 row) { return row * a_pitch; };
  Quantiser<A_TILE_ROWS, 2 * A_TILES_AT_ONCE> quantiser{rows, k, lane, wave, start_of};
  const Prologue prologue{matrix, wave % Prologue::SPAN, lane, [&] { quantiser.load(group_x()); }};
  quantiser.put(quantised, prologue, [](u32) {});
  sync_group();
  const u32 across = ceil_div(k, A_TILE_K), own = group_x() * A_TILES_AT_ONCE + wave / 2;
  if (own >= across) return;
  ATile& tile = tiles[u64(group_y()) * across + own];
  const Operand upper = quantised[wave][0].get(lane), lower = quantised[wave][1].get(lane);
  tile.codes[wave % 2][0][lane] = upper.codes, tile.codes[wave % 2][1][lane] = lower.codes;
  ((unsigned short*)&tile.scales[lane])[wave % 2] = upper.scale | lower.scale << 8;
}

// Picks a byte of each scale word in the instruction itself, which wants constants for that.
template <u32 BYTES = 0>
DEVICE void multiply(Sums& sums, const Operand& b, u32 b_byte, const Operand& a, u32 a_byte) {
  constexpr int FP4 = 4;
  if (b_byte * 4 + a_byte == BYTES)
    sums = __builtin_bit_cast(Sums, __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
        widen(b.codes), widen(a.codes), __builtin_bit_cast(Vector<float, 4>, sums),
        FP4, FP4, BYTES / 4, b.scale, BYTES % 4, a.scale));
  else if constexpr (BYTES < 15)
    multiply<BYTES + 1>(sums, b, b_byte, a, a_byte);
}

// A workgroup has 32 rows for each wave. In a stage, each wave copies one tile of A to LDS, and
// multiplies all those tiles by PAIRS pairs of fragments of its own, which go straight to registers.
template <u32 ROWS, u32 COLUMNS>
struct Large {
  static constexpr u32 WAVES = ROWS / A_TILE_ROWS, PAIRS = COLUMNS / (WAVES * 2 * FRAG_N);
  static constexpr u32 FRAGS_M = ROWS / FRAG_M, THREADS = WAVES * WAVE;
  struct Memory {
    ATile a[2][WAVES];
    StagedRow staging[WAVES][2][FRAG_M];
  };

  const Problem p;  // whose A is the quantised one
  Memory& memory;
  const u32 lane = thread_index() % WAVE, wave = wave_index();

  // The scheduler: each die takes a run of tiles, down the columns, so its L2 needs little of B.
  const u32 down = ceil_div(p.m, ROWS), tiles = down * ceil_div(p.n, COLUMNS);
  const u32 tile = group_x() % DIES * ceil_div(tiles, DIES) + group_x() / DIES;
  const u32 row0 = tile % down * ROWS, pair0 = (tile / down * WAVES + wave) * PAIRS;

  template <class... Epilogues> DEVICE void run(Epilogues... epilogues) const {
    if (tile >= tiles) return;
    Sums sums[PAIRS][FRAGS_M][2] = {};
    main_loop(sums);
    const u32 pitch = p.n * BF16_BYTES;
    UNROLLED (u32 pair = 0; pair < PAIRS; ++pair) {
      const u32 column = (pair0 + pair) * 2 * FRAG_N;
      for (auto& fragments : sums[pair]) (epilogues(fragments, column, p.n, lane), ...);
      UNROLLED (u32 i = 0; i < FRAGS_M; ++i) {
        const u32 top = row0 + i * FRAG_M, rows = top < p.m ? least(p.m - top, FRAG_M) : 0;
        store<ONCE>({p.c + u64(top) * pitch, rows * pitch}, pitch, 0, column * BF16_BYTES,
                    sums[pair][i], memory.staging[wave][i % 2], lane);
      }
    }
  }

  // The next stage's loads are always in flight. Past k they read as zero.
  DEVICE void main_loop(Sums (&sums)[PAIRS][FRAGS_M][2]) const {
    const u32 stages = ceil_div(p.k, A_TILE_K);
    const Buffer a{p.a + u64(row0 / A_TILE_ROWS + wave) * stages * A_TILE_BYTES,
                   row0 + wave * A_TILE_ROWS < p.m ? stages * A_TILE_BYTES : 0};
    const u32 frag_bytes = p.k * (FRAG_N / 2), frags = p.n / FRAG_N;
    auto fragment = [&](u32 index) {
      return Buffer{p.b + u64(index) * frag_bytes, index < frags ? frag_bytes : 0};
    };
    auto scale_tiles = [&](u32 pair) {
      return Buffer{p.scales + u64(pair) * stages * SCALE_TILE_BYTES,
                    2 * pair < frags ? stages * SCALE_TILE_BYTES : 0};
    };
    struct Operands { Words codes[2][2]; u32 scales; };
    Operands next_a, next_b[PAIRS];
    auto load = [&](u32 stage) {
      const u32 at = stage * A_TILE_BYTES;
      UNROLLED (u32 i = 0; i < 4; ++i)
        a.read(next_a.codes[i / 2][i % 2], at + (i * WAVE + lane) * u32(sizeof(Words)));
      a.read(next_a.scales, at + u32(sizeof(ATile::codes)) + lane * 4);
      UNROLLED (u32 pair = 0; pair < PAIRS; ++pair) {
        Operands& next = next_b[pair];
        scale_tiles(pair0 + pair)
            .read(next.scales, stage * SCALE_TILE_BYTES + cell_of(lane) * SCALE_ROW_STRIDE);
        UNROLLED (u32 i = 0; i < 4; ++i)
          fragment(2 * (pair0 + pair) + i % 2).read(
              next.codes[i / 2][i % 2], (2 * stage + i / 2) * B_K_TILE_BYTES + weights_offset(lane));
      }
      keep_order();
    };
    load(0);
    u32 stage = 0;
    do {
      ATile(&now)[WAVES] = memory.a[stage % 2];
      UNROLLED (u32 i = 0; i < 4; ++i)
        now[wave].codes[i / 2][i % 2][lane] = next_a.codes[i / 2][i % 2];
      now[wave].scales[lane] = next_a.scales;
      const u32 block_k = stage * A_TILE_K + lane_block(lane) * BLOCK;  // padding may be NaN
      const u32 inside =
          block_k + K_TILE < p.k ? ~0u : block_k < p.k ? (1 << 8 * SCALE_K_STRIDE) - 1 : 0;
      Operands b[PAIRS];
      UNROLLED (u32 pair = 0; pair < PAIRS; ++pair) b[pair] = next_b[pair], b[pair].scales &= inside;
      load(stage + 1);
      sync_group();
      UNROLLED (u32 i = 0; i < FRAGS_M; ++i)
        UNROLLED (u32 t = 0; t < 2; ++t) {
          const Operand rows{now[i / 2].codes[t][i % 2][lane], now[i / 2].scales[lane]};
          UNROLLED (u32 j = 0; j < 2 * PAIRS; ++j)
            multiply(sums[j / 2][i][j % 2], {b[j / 2].codes[t][j % 2], b[j / 2].scales},
                     t * SCALE_K_STRIDE + j % 2, rows, t * SCALE_K_STRIDE + i % 2);
        }
    } while (++stage < stages);
  }
};

template <class Kernel, class... More>
__global__ __launch_bounds__(Kernel::THREADS, 2) void multiply_large(
    const char* a, const char* b, const char* scales, char* c, u32 m, u32 n, u32 k, More... more) {
  __shared__ typename Kernel::Memory memory;
  Kernel{{a, b, scales, c, 0, m, n, k}, memory}.run(more...);
}
