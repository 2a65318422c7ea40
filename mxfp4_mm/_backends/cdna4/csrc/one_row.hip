// A layer of experts for a token or a few, in two launches. Too few tiles then exist to fill the
// chip, so the waves of a workgroup divide k, and add their sums in LDS.
//
// A workgroup makes FRAG_N values of one row, from PARTS fragments of weights. K_SPLITS waves share
// a fragment, and each takes ROW_STAGES stages of ROW_K_TILES k-tiles.
#include "operands.cuh"

#include "experts.cuh"
#include "prologues.cuh"

constexpr u32 MOST_WAVES = 16, MOST_K_TILES = 8;
static_assert(ROW_K_TILES <= MOST_K_TILES && MOST_K_TILES == PASS_ROWS && ROW_K_TILES % 2 == 0);

#ifdef GATE
#include "gates.cuh"

// The first product. The row is one of a token's choices, and the parts are its gate and its up.
struct Activate {
  static constexpr u32 PARTS = 2, INPUTS = 2;
  Gate gate;

  static DEVICE u32 choice_of(u32 row, u32 part) { return row; }
  static DEVICE u32 row_of_a(u32 choice) { return choice / CHOICES; }
  static DEVICE u32 fragment_of(u32 tile, u32 part, u32 n) {
    return INTERLEAVED ? 2 * tile + part : tile + part * (n / (2 * FRAG_N));
  }
  DEVICE float factor(u32 choice, u64 chosen) const { return 0; }
  template <class Value> DEVICE float operator()(Value value, const float*, u32 column) const {
    if (!INTERLEAVED) return gate(value(0, column), value(1, column));
    const u32 part = 2 * column / FRAG_N, first = 2 * column % FRAG_N;
    return gate(value(part, first), value(part, first + 1));
  }
};
#else
// The second product. The row is a token, and the parts are its choices.
struct Combine {
  static constexpr u32 PARTS = CHOICES, INPUTS = 1;
  const Weight* weights;

  static DEVICE u32 choice_of(u32 row, u32 part) { return row * CHOICES + part; }
  static DEVICE u32 row_of_a(u32 choice) { return choice; }
  static DEVICE u32 fragment_of(u32 tile, u32 part, u32 n) { return tile; }
  DEVICE float factor(u32 choice, u64 chosen) const { return factor_of(chosen, weights[choice]); }
  template <class Value>
  DEVICE float operator()(Value value, const float* factors, u32 column) const {
    float sum = 0;
    UNROLLED (u32 part = 0; part < PARTS; ++part) sum += factors[part] * value(part, column);
    return sum;
  }
};
#endif

// A wave's share of the row. A stage's k-tiles go to LDS as if they were the rows of one, and all
// rows of the matrix instruction then read the same. Past `length`, both operands read as zero.
struct Row {
  const Buffer a;
  const u32 length, lane;
  SharedActivations& shared;
  HalfBlock values[1];

  DEVICE void load(u32 stage) {
    constexpr u32 BYTES = ROW_K_TILES * A_K_TILE_BYTES;
    const u32 byte = Prologue::source(lane) * sizeof(HalfBlock);
    const u32 at = byte < BYTES ? stage * BYTES + byte : OUT_OF_RANGE;
    UNROLLED (u32 i = 0; i < 2; ++i) a.read(values[0][i], at + i * sizeof(Words));
    keep_order();
  }

  // The first stage must have been loaded. `half` is the fragment's place in its pair.
  DEVICE Sums times(Buffer b, Buffer scale_tiles, u32 half, const Prologue& prologue) {
    Sums sums = {};
    _Pragma("unroll 1") for (u32 stage = 0; stage < ROW_STAGES; ++stage) {
      const u32 k_tile0 = stage * ROW_K_TILES;
      if (stage) load(stage);
      Array<Words, 1> codes[ROW_K_TILES];
      u32 words[ROW_K_TILES / 2];
      UNROLLED (u32 t = 0; t < ROW_K_TILES; ++t) {
        const u32 scales_at = (k_tile0 + t) / 2 * SCALE_TILE_BYTES + lane * SCALE_ROW_STRIDE;
        if (t % 2 == 0) scale_tiles.read(words[t / 2], scales_at);
        b.read<WEIGHTS_POLICY>(codes[t], (k_tile0 + t) * B_K_TILE_BYTES + weights_offset(lane));
        keep_order();
      }
      sync_wave();
      const u32 source = Prologue::source(lane);
      prologue.end(prologue.begin(values), shared, source / 8, source % 8);
      sync_wave();
      UNROLLED (u32 t = 0; t < ROW_K_TILES; ++t) {
        const bool padding = (k_tile0 + t) * K_TILE + lane_block(lane) * BLOCK >= length;
        const u32 scale = (padding ? 0 : words[t / 2]) >> 8 * (t % 2 * SCALE_K_STRIDE + half);
        multiply(sums, decode(codes[t], {scale}), shared.get(lane_block(lane) * FRAG_N + t));
      }
    }
    // Or LLVM 20 would move matrix instructions under a later branch, where lanes are missing.
    for (float& sum : sums.item) asm volatile("" : "+v"(sum));
    return sums;
  }
};

// The grid's axes are the dies, the rows and a die's tiles. So two tiles that share their scales,
// and rows that chose the same expert, read through one L2 at about the same time.
template <class... More>
__global__ __launch_bounds__(Output::PARTS * K_SPLITS * WAVE) void one_row(
    const Index* index, const char* a, const char* b, const char* scales, const char* matrix,
    u32 a_pitch, u32 n, u32 k, const __bf16* bias, __bf16* c, More... more) {
  constexpr u32 PARTS = Output::PARTS, SPLIT_K_TILES = ROW_STAGES * ROW_K_TILES;
  __shared__ SharedActivations shared[PARTS * K_SPLITS];
  __shared__ Sums partial[K_SPLITS][PARTS][FRAG_N / 4];
  __shared__ float biases[PARTS][FRAG_N], factors[PARTS];
  const u32 tile = (group_z() / 2 * DIES + group_x()) * 2 + group_z() % 2;
  const u32 columns = n / Output::INPUTS, lane = thread_index() % WAVE, wave = wave_index();
  if (tile * FRAG_N >= columns) return;
  const u32 part = wave % PARTS, split = wave / PARTS, choice = Output::choice_of(group_y(), part);
  const u32 fragment = Output::fragment_of(tile, part, n), k_tile0 = split * SPLIT_K_TILES;
  const u32 length = least(k - k_tile0 * K_TILE, SPLIT_K_TILES * K_TILE);

  const u64 chosen = index[choice];
  const char* start = a + Output::row_of_a(choice) * a_pitch + k_tile0 * A_K_TILE_BYTES;
  Row row{{start, length * BF16_BYTES}, length, lane, shared[wave]};
  const Prologue prologue{matrix, 0, lane, [&] { row.load(0); }};
  const Output output{more...};
  const float factor = output.factor(choice, chosen);
  fetch_now(c);
  Sums sums = {};
  __bf16 own_bias = 0;
  if (chosen < EXPERTS) {
    const u64 column0 = chosen * n + fragment * FRAG_N;
    const u64 pair = chosen * scale_pairs(n) + fragment / 2;
    const u64 scale_tile0 = pair * ceil_div(k, 2 * K_TILE) + k_tile0 / 2;
    if (BIAS) own_bias = bias[column0 + lane % FRAG_N];
    sums = row.times({b + column0 * (k / 2) + k_tile0 * B_K_TILE_BYTES, length * (FRAG_N / 2)},
                     {scales + scale_tile0 * SCALE_TILE_BYTES,
                      ceil_div(length, 2 * K_TILE) * SCALE_TILE_BYTES}, fragment % 2, prologue);
  }

  if (lane_row(lane) == 0) partial[split][part][lane_block(lane)] = sums;
  if (BIAS && split == 0 && lane < FRAG_N) biases[part][lane] = own_bias;
  if (split == 0 && lane == 0) factors[part] = factor;
  sync_group();
  if (thread_index() >= FRAG_N) return;
  auto value = [&](u32 of_part, u32 column) {
    float sum = 0;
    UNROLLED (u32 i = 0; i < K_SPLITS; ++i) sum += partial[i][of_part][column / 4].item[column % 4];
    const float product = __bf16(sum);
    return BIAS ? float(__bf16(product + biases[of_part][column])) : product;
  };
  c[group_y() * columns + tile * FRAG_N + lane] = output(value, factors, lane);
}
