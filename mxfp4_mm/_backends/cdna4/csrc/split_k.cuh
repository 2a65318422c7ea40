// The split-K kernel, on whichever chip and operands were included before it.
#pragma once
#include "loads.cuh"

constexpr u32 DIES = 8;    // workgroup i usually runs on die i % 8, and each die has its own L2
constexpr u32 PHASES = 4;  // the places in k at which workgroups start
constexpr u32 MOST_PAIRS = 4, MOST_SPLITS = 8;
constexpr u32 COUNTER_WORDS = 32;  // a cache line, as counters that share one slow each other down

// How the sums of workgroups that divide k reach the one that adds them.
enum : u32 { UNSPLIT, WRITE_THROUGH, FENCED };

// A workgroup computes a tile of ROWS rows by `pairs` pairs of fragments, over `split_k_tiles`.
struct Partition {
  u32 pairs, split_k_tiles, splits;
  char* partial;  // room for the sums of every split; nothing in it outlives the launch
  u32* counters;  // one for each pair of each tile; zero between launches
};

// An epilogue may change a pair's sums before they are stored. This one leaves them.
struct Unchanged {
  DEVICE void prefetch() const {}
  DEVICE void operator()(Sums (&pair)[2], u32 column, u32 n, u32 lane) const {}
};

// The workgroup goes through k in stages of K_TILES k-tiles. Its first K_TILES waves quantise one
// k-tile of A each, into LDS. Each further wave multiplies all of that by a pair of fragments of B,
// which share their scale words. The quantisers are a stage ahead, so one kind of wave has loads in
// flight while the other computes.
template <u32 ROWS, u32 K_TILES, u32 B_POLICY, u32 C_POLICY, u32 REDUCTION,
          class Epilogue = Unchanged>
struct SplitK {
  static constexpr u32 FRAGS_M = ROWS / FRAG_M, QUANTISERS = K_TILES;
  static constexpr u32 MOST_THREADS = (QUANTISERS + MOST_PAIRS) * WAVE;
  struct Memory {
    SharedActivations quantised[2][K_TILES][FRAGS_M];
    Words a_staging[QUANTISERS][FRAG_M][16];
    StagedRow c_staging[MOST_PAIRS][ROWS];
  };

  const Problem p;
  const Partition d;
  const Epilogue epilogue;
  Memory& memory;
  const u32 lane = thread_index() % WAVE, wave = wave_index();

  // The scheduler: the grid's axes are the tiles across C, the tiles down it, and the splits of k.
  const u32 row0 = group_y() * ROWS, rows = least(p.m - row0, ROWS);
  const u32 k_tile0 = REDUCTION == UNSPLIT ? 0 : group_z() * d.split_k_tiles;
  const u32 length =
      REDUCTION == UNSPLIT ? p.k : least(p.k - k_tile0 * K_TILE, d.split_k_tiles * K_TILE);
  // Workgroups that share A or B on a die start at different stages. So each fetches a part from
  // memory at once, and finds the rest in L2, where a load completes much sooner.
  const u32 stages = ceil_div(length, K_TILES * K_TILE);
  const u32 first_stage = (group_x() / DIES + group_y()) % PHASES * stages / PHASES;
  DEVICE u32 after(u32 stage) const { return stage + 1 < stages ? stage + 1 : 0; }

  DEVICE void run() const {
    if (wave < QUANTISERS) return prologue();
    const u32 pair = group_x() * d.pairs + wave - QUANTISERS, column = 2 * pair * FRAG_N;
    Sums sums[FRAGS_M][2] = {};
    main_loop(sums, pair);
    if (REDUCTION != UNSPLIT && !(column < p.n && add_splits(sums, pair))) return;
    const u32 pitch = p.n * BF16_BYTES;
    const Buffer c{p.c + u64(row0) * pitch, rows * pitch};
    for (auto& fragments : sums) epilogue(fragments, column, p.n, lane);
    UNROLLED (u32 i = 0; i < FRAGS_M; ++i)
      store<C_POLICY>(c, pitch, i * FRAG_M, column * BF16_BYTES, sums[i],
                      memory.c_staging[wave - QUANTISERS] + i * FRAG_M, lane);
  }

  DEVICE void prologue() const {
    const Buffer a{p.a + u64(row0) * p.a_pitch + k_tile0 * A_K_TILE_BYTES,
                   (rows - 1) * p.a_pitch + length * BF16_BYTES};
    Block values[FRAGS_M];
    auto load = [&](u32 stage) {  // past k, A reads as zero
      const u32 byte = (stage * K_TILES + wave) * A_K_TILE_BYTES + lane % 16 * 16;
      const u32 at = byte < length * BF16_BYTES ? lane / 16 * p.a_pitch + byte : OUT_OF_RANGE;
      UNROLLED (u32 i = 0; i < 4 * FRAGS_M; ++i)
        a.read(values[i / 4][i % 4], at + i * FRAG_M / 4 * p.a_pitch);
      keep_order();
    };
    load(first_stage);
    u32 stage = first_stage, left = stages;
    do {
      Block blocks[FRAGS_M];
      UNROLLED (u32 i = 0; i < FRAGS_M; ++i)
        blocks[i] = gather(values[i], memory.a_staging[wave], lane);
      if (--left) load(stage = after(stage));
      UNROLLED (u32 i = 0; i < FRAGS_M; ++i)
        memory.quantised[left % 2][wave][i].put(lane, quantise(blocks[i]));
      sync_group();
    } while (left);
  }

  // B goes straight to registers: it is stored in the operand's order. Past n it reads as zero.
  DEVICE void main_loop(Sums (&sums)[FRAGS_M][2], u32 pair) const {
    const bool inside[2] = {2 * pair * FRAG_N < p.n, (2 * pair + 1) * FRAG_N < p.n};
    auto fragment = [&](u32 half) {
      const char* start = p.b + u64(2 * pair + half) * (p.k * (FRAG_N / 2));
      return Buffer{start + k_tile0 * B_K_TILE_BYTES, inside[half] ? length * (FRAG_N / 2) : 0};
    };
    const Buffer b[2] = {fragment(0), fragment(1)};
    const u64 scale_tile0 = u64(pair) * ceil_div(p.k, 2 * K_TILE) + k_tile0 / 2;
    const Buffer scale_tiles{p.scales + scale_tile0 * SCALE_TILE_BYTES,
                             inside[0] ? ceil_div(length, 2 * K_TILE) * SCALE_TILE_BYTES : 0};
    u32 stage = first_stage, left = stages;
    do {
      Array<Words, LANE_COLUMNS> codes[K_TILES][2];
      Array<u32, LANE_COLUMNS> words[K_TILES / 2];
      UNROLLED (u32 i = 0; i < K_TILES / 2; ++i) {
        const u32 at = (stage * (K_TILES / 2) + i) * SCALE_TILE_BYTES;
        scale_tiles.read(words[i], at + cell_of(lane) * SCALE_ROW_STRIDE);
      }
      UNROLLED (u32 i = 0; i < K_TILES * 2; ++i) {
        const u32 at = (stage * K_TILES + i / 2) * B_K_TILE_BYTES + weights_offset(lane);
        b[i % 2].read<B_POLICY>(codes[i / 2][i % 2], at);
        keep_order();
      }
      epilogue.prefetch();
      if (REDUCTION != UNSPLIT) fetch_now(d.partial), fetch_now(d.counters), fetch_now(d.splits);
      sync_group();
      --left;
      Activations a[K_TILES][FRAGS_M];
      UNROLLED (u32 t = 0; t < K_TILES; ++t)
        UNROLLED (u32 i = 0; i < FRAGS_M; ++i) a[t][i] = memory.quantised[left % 2][t][i].get(lane);
      UNROLLED (u32 t = 0; t < K_TILES; ++t) {
        const bool padding = (stage * K_TILES + t) * K_TILE + lane_block(lane) * BLOCK >= length;
        UNROLLED (u32 half = 0; half < 2; ++half) {
          auto scales = words[t / 2];
          for (u32& scale : scales.item)
            scale = (padding ? 0 : scale) >> 8 * (t % 2 * SCALE_K_STRIDE + half);
          const Weights weights = decode(codes[t][half], scales);
          UNROLLED (u32 i = 0; i < FRAGS_M; ++i) multiply(sums[i][half], weights, a[t][i]);
        }
      }
      stage = after(stage);
    } while (left);
  }

  // Leaves this wave's sums in memory. The last to arrive adds all in order, and none waits.
  DEVICE bool add_splits(Sums (&sums)[FRAGS_M][2], u32 pair) const {
    constexpr u32 POLICY = REDUCTION == WRITE_THROUGH ? COHERENT : CACHED;
    constexpr u32 FRAGMENTS = 2 * FRAGS_M, SPLIT_BYTES = FRAGMENTS * WAVE * sizeof(Sums);
    const u64 slot = u64(group_y()) * ceil_div(p.n, 2 * FRAG_N) + pair;
    const Buffer partial{d.partial + slot * d.splits * SPLIT_BYTES, d.splits * SPLIT_BYTES};
    auto at = [&](u32 split, u32 f) { return split * SPLIT_BYTES + (f * WAVE + lane) * 16; };
    UNROLLED (u32 f = 0; f < FRAGMENTS; ++f)
      partial.write<POLICY>(at(group_z(), f), sums[f / 2][f % 2]);
    if (!arrives_last<REDUCTION == FENCED>(d.counters + slot * COUNTER_WORDS, d.splits, lane))
      return false;
    Sums parts[MOST_SPLITS][FRAGMENTS];
    UNROLLED (u32 split = 0; split < MOST_SPLITS; ++split)  // those past the last read as zero
      UNROLLED (u32 f = 0; f < FRAGMENTS; ++f) partial.read<POLICY>(parts[split][f], at(split, f));
    keep_order();
    UNROLLED (u32 f = 0; f < FRAGMENTS; ++f) {
      Sums& total = sums[f / 2][f % 2] = parts[0][f];
      UNROLLED (u32 split = 1; split < MOST_SPLITS; ++split) total += parts[split][f];
    }
    return true;
  }
};

// The arguments are scalars, and not structs, so that the first 14 words can be preloaded.
// Any further ones are the epilogue's.
template <class Kernel, class... More>
__global__ __launch_bounds__(Kernel::MOST_THREADS) void split_k(
    const char* a, const char* b, const char* scales, char* c, u32 a_pitch, u32 m, u32 n, u32 k,
    u32 pairs, u32 split_k_tiles, u32 splits, char* partial, u32* counters, More... more) {
  __shared__ typename Kernel::Memory memory;
  if (group_x() * pairs * 2 * FRAG_N >= n) return;
  Kernel{{a, b, scales, c, a_pitch, m, n, k}, {pairs, split_k_tiles, splits, partial, counters},
         {more...}, memory}.run();
}
