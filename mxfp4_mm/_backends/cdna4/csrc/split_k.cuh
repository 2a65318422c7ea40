// The split-K kernel, on whichever chip and operands were included before it.
#pragma once

constexpr u32 DIES = 8;    // workgroup i usually runs on die i % 8, and each die has its own L2
constexpr u32 PHASES = 4;  // the places in k at which workgroups start
constexpr u32 QUANTISERS = 4, MOST_PAIRS = 4, MOST_SPLITS = 8;
constexpr u32 COUNTER_WORDS = 32;  // a cache line, as counters that share one slow each other down
constexpr u32 SLOT_WORDS = 4128;   // a counter, and a pair's sums from every split
constexpr u32 PASS_ROWS = WAVE / 8;  // a wave quantises a k-tile of so many rows at a time

// Which of a k-tile's blocks and a fragment's rows is a lane's first, in the order of both layouts.
DEVICE u32 cell_of(u32 lane) { return lane_block(lane) * FRAG_N + lane_row(lane) * LANE_COLUMNS; }
DEVICE u32 weights_offset(u32 lane) { return cell_of(lane) * (BLOCK / 2); }

// A workgroup computes a tile of ROWS rows by `pairs` pairs of fragments, over `split_k_tiles`.
struct Partition {
  u32 pairs, split_k_tiles, splits;
  u32* slots;     // one for each pair of each tile; all zeros between launches
  char* scratch;  // for a reduction that wants more; nothing in it outlives the launch
};

// A reduction brings the splits' sums together, and says whether this wave now has their total.
struct Unsplit {
  static constexpr bool SPLITS = false;
  DEVICE Unsplit(const Partition& d, u64 slot, u32 lane) {}
  template <class T> DEVICE bool total(T& sums) const { return true; }
};

// Each split takes a ticket as it starts, and leaves its sums in the slot as it ends. The last
// ticket polls until it has all, which is safe as every other split has started, and then clears
// the slot. A word of zero has not been written yet, so no store has to be ordered after another.
struct Polled {
  static constexpr bool SPLITS = true;
  const Partition& d;
  const u64 slot;
  const u32 lane;
  u32* const counter = d.slots + slot * SLOT_WORDS;
  const u32 ticket = count_in(counter, lane);

  DEVICE bool total(Sums (&sums)[1][2]) const {
    constexpr u32 FRAG_BYTES = WAVE * sizeof(Sums), MINUS_ZERO = 0x80000000;
    static_assert(COUNTER_WORDS + MOST_SPLITS * 2 * FRAG_BYTES / 4 <= SLOT_WORDS);
    const Buffer partial{(char*)(counter + COUNTER_WORDS), d.splits * 2 * FRAG_BYTES};
    auto at = [&](u32 fragment) { return fragment * FRAG_BYTES + lane * 16; };
    UNROLLED (u32 half = 0; half < 2; ++half) {
      Words words = __builtin_bit_cast(Words, sums[0][half]);
      for (u32& word : words.word) word = word ? word : MINUS_ZERO;
      partial.write<COHERENT>(at(2 * group_z() + half), words);
      sums[0][half] = {};
    }
    if (of_first_lane(ticket) != d.splits - 1) return false;
    if (lane == 0) *counter = 0;
    Words parts[2 * MOST_SPLITS];  // those past the last read as zero
    for (bool missing = true; missing; missing = in_any_lane(missing)) {
      asm volatile("" ::: "memory");
      UNROLLED (u32 i = 0; i < 2 * MOST_SPLITS; ++i) partial.read<COHERENT>(parts[i], at(i));
      keep_order();
      missing = false;
      UNROLLED (u32 split = 0; split < MOST_SPLITS; ++split) {
        u32 lowest = ~0u;
        UNROLLED (u32 i = 8 * split; i < 8 * split + 8; ++i)
          lowest = least(lowest, parts[i / 4].word[i % 4]);
        missing |= (split < d.splits) & (lowest == 0);
      }
    }
    UNROLLED (u32 i = 0; i < 2 * MOST_SPLITS; ++i) {
      partial.write<ONCE>(at(i), Words{});
      sums[0][i % 2] += __builtin_bit_cast(Sums, parts[i]);
      keep_order();
    }
    return true;
  }
};

// The workgroup goes through k in stages of K_TILES k-tiles. Its first waves quantise A, into LDS.
// Each further wave multiplies all of that by a pair of fragments of B, which share their scale
// words. The quantisers are a stage ahead, so one kind has loads in flight as the other computes.
template <u32 ROWS, u32 K_TILES, u32 B_POLICY, u32 C_POLICY, class Reduction,
          u32 PAIRS = MOST_PAIRS>
struct SplitK {
  static constexpr u32 FRAGS_M = ROWS / FRAG_M, MOST_THREADS = (QUANTISERS + PAIRS) * WAVE;
  struct Memory {
    SharedActivations quantised[2][K_TILES][FRAGS_M];
    StagedRow c_staging[PAIRS][ROWS];
  };

  const Problem p;
  const Partition d;
  Memory& memory;
  const u32 lane = thread_index() % WAVE, wave = wave_index();

  // The scheduler: the grid's axes are the tiles across C, the tiles down it, and the splits of k.
  const u32 row0 = group_y() * ROWS, rows = least(p.m - row0, ROWS);
  const u32 k_tile0 = Reduction::SPLITS ? group_z() * d.split_k_tiles : 0;
  const u32 length =
      Reduction::SPLITS ? least(p.k - k_tile0 * K_TILE, d.split_k_tiles * K_TILE) : p.k;
  // Workgroups that share A or B on a die start at different stages. So each fetches a part from
  // memory at once, and finds the rest in L2, where a load completes much sooner.
  const u32 stages = ceil_div(length, K_TILES * K_TILE);
  const u32 first_stage = (group_x() / DIES + group_y()) % PHASES * stages / PHASES;
  DEVICE u32 after(u32 stage) const { return stage + 1 < stages ? stage + 1 : 0; }

  template <class... Epilogues> DEVICE void run(Epilogues... epilogues) const {
    // As the likely way, their code comes first, so A is asked for before B fills the queue.
    if (__builtin_expect(wave < QUANTISERS, true)) return prologue();
    const u32 pair = group_x() * d.pairs + wave - QUANTISERS, column = 2 * pair * FRAG_N;
    if (column >= p.n) return;  // a barrier does not wait for a wave that has ended
    const Reduction reduction{d, u64(group_y()) * ceil_div(p.n, 2 * FRAG_N) + pair, lane};
    Sums sums[FRAGS_M][2] = {};
    main_loop(sums, pair, epilogues...);
    if (!reduction.total(sums)) return;
    const u32 pitch = p.n * BF16_BYTES;
    const Buffer c{p.c + u64(row0) * pitch, rows * pitch};
    for (auto& fragments : sums) (epilogues(fragments, column, p.n, lane), ...);
    UNROLLED (u32 i = 0; i < FRAGS_M; ++i)
      store<C_POLICY>(c, pitch, i * FRAG_M, column * BF16_BYTES, sums[i],
                      memory.c_staging[wave - QUANTISERS] + i * FRAG_M, lane);
  }

  // A lane takes half a block, so four lanes share a cache line. Past k, A reads as zero.
  DEVICE void prologue() const {
    const Buffer a{p.a + u64(row0) * p.a_pitch + k_tile0 * A_K_TILE_BYTES,
                   (rows - 1) * p.a_pitch + length * BF16_BYTES};
    constexpr u32 OWN = K_TILES / QUANTISERS, PASSES = ROWS / PASS_ROWS;
    u32 stage = first_stage, left = stages;
    HalfBlock values[OWN][PASSES];
    auto load = [&] {
      UNROLLED (u32 t = 0; t < OWN; ++t) {
        const u32 byte = (stage * K_TILES + wave * OWN + t) * A_K_TILE_BYTES + lane % 8 * 32;
        const u32 at = byte < length * BF16_BYTES ? lane / 8 * p.a_pitch + byte : OUT_OF_RANGE;
        UNROLLED (u32 i = 0; i < 2 * PASSES; ++i)
          a.read(values[t][i / 2][i % 2], at + i / 2 * PASS_ROWS * p.a_pitch + i % 2 * 16);
      }
      keep_order();
    };
    load();
    do {
      auto* own = memory.quantised[--left % 2] + wave * OWN;
      UNROLLED (u32 t = 0; t < OWN; ++t)
        UNROLLED (u32 i = 0; i < PASSES; ++i)
          own[t][i / 2].put(i % 2 * PASS_ROWS + lane / 8, lane % 8, values[t][i]);
      if (left) stage = after(stage), load();
      sync_group();
    } while (left);
  }

  // B goes straight to registers: it is stored in the operand's order. Past n it reads as zero.
  template <class... More>
  DEVICE void main_loop(Sums (&sums)[FRAGS_M][2], u32 pair, More... epilogues) const {
    const char* first = p.b + u64(pair) * (p.k * FRAG_N) + k_tile0 * B_K_TILE_BYTES;
    const u32 bytes = length * (FRAG_N / 2), both_inside = (2 * pair + 1) * FRAG_N < p.n;
    const Buffer b[2] = {{first, bytes}, {first + p.k * (FRAG_N / 2), both_inside ? bytes : 0}};
    const u64 scale_tile0 = u64(pair) * ceil_div(p.k, 2 * K_TILE) + k_tile0 / 2;
    const Buffer scale_tiles{p.scales + scale_tile0 * SCALE_TILE_BYTES,
                             ceil_div(length, 2 * K_TILE) * SCALE_TILE_BYTES};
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
      fetch_now(p.c), (epilogues.prefetch(), ...);
      if (Reduction::SPLITS) fetch_now(d.scratch), fetch_now(d.splits);
      sync_group();
      --left;
      Activations a[K_TILES][FRAGS_M];
      UNROLLED (u32 t = 0; t < K_TILES; ++t)
        UNROLLED (u32 i = 0; i < FRAGS_M; ++i) a[t][i] = memory.quantised[left % 2][t][i].get(lane);
      keep_order();  // one wait for LDS, and not one for each k-tile
      UNROLLED (u32 t = 0; t < K_TILES; ++t) {
        const int rest = length - (stage * K_TILES + t) * K_TILE;
        const bool padding = int(lane_block(lane) * BLOCK) >= rest;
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
};

// The arguments are scalars, and not structs, so that the first 14 words can be preloaded: they
// are all that the first loads need. Any past `c` are epilogues, which may change the sums.
template <class Kernel, class... More>
__global__ __launch_bounds__(Kernel::MOST_THREADS) void split_k(
    const char* a, const char* b, const char* scales, u32* slots, u32 a_pitch, u32 m, u32 n,
    u32 k, u32 pairs, u32 split_k_tiles, u32 splits, char* scratch, char* c, More... more) {
  __shared__ typename Kernel::Memory memory;
  if (group_x() * pairs * 2 * FRAG_N >= n) return;
  const Partition partition{pairs, split_k_tiles, splits, slots, scratch};
  Kernel{{a, b, scales, c, a_pitch, m, n, k}, partition, memory}.run(more...);
}
