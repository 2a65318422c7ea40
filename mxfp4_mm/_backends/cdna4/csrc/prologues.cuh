// A prologue may change A on its way to LDS. The macro Prologue names one of these.
//
// A wave hands it 32 runs of SPAN blocks at a time, and gets back one block of each run, half to
// a lane. Each lane loads the halves that belong to the lane `source(lane)`. Making a prologue
// calls `meanwhile` as it waits for its matrix.
#pragma once
#include "split_k.cuh"

struct Unrotated {
  static constexpr u32 SPAN = 1;
  static DEVICE u32 source(u32 lane) { return lane; }
  template <class Work> DEVICE Unrotated(const char*, u32, u32, Work meanwhile) { meanwhile(); }
  DEVICE HalfBlock operator()(const HalfBlock (&run)[1]) const { return run[0]; }
};

// Multiplies each run of WIDTH values by a matrix, on the matrix unit, and rounds the fp32 sums.
// A wave keeps the columns for its own block in registers. A float32 matrix is the sum of three
// bf16 ones, which are multiplied one after another.
template <u32 WIDTH, class Item> struct Rotate {
  static constexpr u32 SPAN = WIDTH / BLOCK, TERMS = sizeof(Item) == BF16_BYTES ? 1 : 3;
  typedef Vector<__bf16, 8> Eight;
  const u32 lane;
  Eight terms[TERMS][SPAN][2];

  // The instruction wants the two halves of a run 32 lanes apart.
  static DEVICE u32 source(u32 lane) { return lane % 32 * 2 + lane / 32; }

  // The columns go in the order that leaves each lane with 16 adjacent sums.
  template <class Work>
  DEVICE Rotate(const char* matrix, u32 block, u32 lane, Work meanwhile) : lane(lane) {
    const u32 column = block * BLOCK + lane / 4 % 2 * 16 + lane % 32 / 8 * 4 + lane % 4;
    const Item* first = (const Item*)matrix + lane / 32 * 16 * WIDTH + column;
    Vector<float, 8> rest[SPAN][2];
    UNROLLED (u32 i = 0; i < SPAN * 16; ++i)
      rest[i / 16][i / 8 % 2][i % 8] = first[(i / 16 * BLOCK + i % 16) * WIDTH];
    keep_order(), meanwhile();
    UNROLLED (u32 i = 0; i < TERMS * SPAN * 2; ++i) {
      auto& own = rest[i / 2 % SPAN][i % 2];
      const Eight term = __builtin_convertvector(own, Eight);
      terms[i / 2 / SPAN][i / 2 % SPAN][i % 2] = term;
      own -= __builtin_convertvector(term, Vector<float, 8>);
    }
  }

  DEVICE HalfBlock operator()(const HalfBlock (&run)[SPAN]) const {
    Vector<float, 16> sums = 0;
    UNROLLED (int term = TERMS - 1; term >= 0; --term)
      UNROLLED (u32 i = 0; i < SPAN * 2; ++i)
        sums = __builtin_amdgcn_mfma_f32_32x32x16_bf16(
            terms[term][i / 2][i % 2], __builtin_bit_cast(Eight, run[i / 2][i % 2]), sums, 0, 0, 0);
    auto out = __builtin_bit_cast(HalfBlock, __builtin_convertvector(sums, Vector<__bf16, 16>));
    UNROLLED (u32 i = 0; i < 8; ++i) {
      u32& word = out[i / 4].word[i % 4];
      word = __builtin_amdgcn_ds_bpermute((lane % 2 * 32 + lane / 2) * sizeof(u32), word);
    }
    return out;
  }
};

// One of the QUANTISERS waves that bring a stage of A to LDS, from rows that may lie anywhere.
// Of every QUANTISERS k-tiles, it takes one block of each of four runs.
template <u32 ROWS, u32 K_TILES> struct Quantiser {
  static constexpr u32 SPAN = Prologue::SPAN, PASSES = ROWS / PASS_ROWS;
  static constexpr u32 OWN = K_TILES / QUANTISERS;
  const Buffer a;
  const u32 length, lane, wave, source = Prologue::source(lane);
  u32 starts[PASSES];
  HalfBlock values[OWN][PASSES][SPAN];

  // `start_of` gives the byte at which a row starts, or OUT_OF_RANGE.
  template <class Start>
  DEVICE Quantiser(Buffer a, u32 length, u32 lane, u32 wave, Start start_of)
      : a(a), length(length), lane(lane), wave(wave) {
    UNROLLED (u32 i = 0; i < PASSES; ++i) starts[i] = start_of(i * PASS_ROWS + source / 8);
  }

  DEVICE u32 first_block(u32 of_lane) const { return (wave / SPAN * 4 + of_lane % 8 / 2) * SPAN; }

  DEVICE void load(u32 stage) {  // past k, A reads as zero
    UNROLLED (u32 t = 0; t < OWN; ++t) {
      const u32 byte = (stage * K_TILES + t * QUANTISERS) * A_K_TILE_BYTES +
                       first_block(source) * sizeof(Block) + source % 2 * sizeof(HalfBlock);
      UNROLLED (u32 i = 0; i < PASSES; ++i) {
        const u32 at = byte < length * BF16_BYTES ? starts[i] + byte : OUT_OF_RANGE;
        UNROLLED (u32 j = 0; j < 2 * SPAN; ++j)
          a.read(values[t][i][j / 2][j % 2], at + j / 2 * sizeof(Block) + j % 2 * sizeof(Words));
      }
    }
    keep_order();
  }

  typedef Array<HalfBlock, OWN * PASSES> Ready;
  DEVICE Ready through(const Prologue& prologue) const {
    Ready ready;
    UNROLLED (u32 i = 0; i < OWN * PASSES; ++i) ready[i] = prologue(values[i / PASSES][i % PASSES]);
    return ready;
  }

  DEVICE void put(SharedActivations (&stage)[K_TILES][ROWS / FRAG_M], const Ready& ready) const {
    const u32 block = first_block(lane) + wave % SPAN;
    UNROLLED (u32 i = 0; i < OWN * PASSES; ++i)
      stage[i / PASSES * QUANTISERS + block / 4][i % PASSES / 2].put(
          i % 2 * PASS_ROWS + lane / 8, block % 4 * 2 + lane % 2, ready[i]);
  }

  // Takes the place of a `SplitK`'s own prologue.
  template <class Kernel> DEVICE void feed(const Kernel& kernel, const char* matrix) {
    u32 stage = kernel.first_stage, left = kernel.stages;
    const Prologue prologue{matrix, wave % SPAN, lane, [&] { load(stage); }};
    do {
      const Ready ready = through(prologue);
      if (--left) load(stage = kernel.after(stage));
      put(kernel.memory.quantised[left % 2], ready);
      sync_group();
    } while (left);
  }
};
