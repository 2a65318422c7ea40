// A prologue may change A on its way to LDS. The macro Prologue names one of these.
//
// In a pass, a wave hands `begin` 32 runs of SPAN blocks, and `end` puts one block of each run
// in LDS, half from a lane. A lane has the halves that would be the lane `source(lane)`'s in the
// order of memory. Making a prologue calls `meanwhile` as it waits for its matrix.
#pragma once
#include "split_k.cuh"

struct Unrotated {
  static constexpr u32 SPAN = 1;
  static DEVICE u32 source(u32 lane) { return lane; }
  template <class Work> DEVICE Unrotated(const char*, u32, u32, Work meanwhile) { meanwhile(); }
  DEVICE HalfBlock begin(const HalfBlock (&run)[1]) const { return run[0]; }
  DEVICE void end(const HalfBlock& values, SharedActivations& to, u32 row, u32 half_block) const {
    to.put(row, half_block, values);
  }
  static DEVICE void interleave() {}
};

// Multiplies each run of WIDTH values by a matrix, on the matrix unit, and rounds the fp32 sums.
// A wave keeps the columns for its own block in registers. A float32 matrix is the sum of three
// bf16 ones, which are multiplied one after another.
template <u32 WIDTH, class Item> struct Rotate {
  static constexpr u32 SPAN = WIDTH / BLOCK, TERMS = sizeof(Item) == BF16_BYTES ? 1 : 3;
  typedef Vector<__bf16, 8> Eight;
  Eight terms[TERMS][SPAN][2];

  // The instruction wants the two halves of a run 32 lanes apart.
  static DEVICE u32 source(u32 lane) { return lane % 32 * 2 + lane / 32; }

  // The columns go in the order that leaves each lane with 16 adjacent sums.
  template <class Work>
  DEVICE Rotate(const char* matrix, u32 block, u32 lane, Work meanwhile) {
    const u32 column = block * BLOCK + lane / 4 % 2 * 16 + lane % 32 / 8 * 4 + lane % 4;
    const Item* first = (const Item*)matrix + lane / 32 * 16 * WIDTH + column;
    Vector<float, 8> rest[SPAN][2];
    UNROLLED (u32 i = 0; i < SPAN * 16; ++i)
      rest[i / 16][i / 8 % 2][i % 8] = first[(i / 16 * BLOCK + i % 16) * WIDTH];
    keep_order(), meanwhile();
    UNROLLED (u32 i = 0; i < TERMS * SPAN * 2; ++i) {
      auto& own = rest[i / 2 % SPAN][i % 2];
      Eight term = __builtin_convertvector(own, Eight);
      asm("" : "+v"(term));  // or each value is rounded once more, alone, for the subtraction
      terms[i / 2 / SPAN][i / 2 % SPAN][i % 2] = term;
      own -= __builtin_convertvector(term, Vector<float, 8>);
    }
  }

  DEVICE Vector<float, 16> begin(const HalfBlock (&run)[SPAN]) const {
    Vector<float, 16> sums = 0;
    UNROLLED (int term = TERMS - 1; term >= 0; --term)
      UNROLLED (u32 i = 0; i < SPAN * 2; ++i)
        sums = __builtin_amdgcn_mfma_f32_32x32x16_bf16(
            terms[term][i / 2][i % 2], __builtin_bit_cast(Eight, run[i / 2][i % 2]), sums, 0, 0, 0);
    return sums;
  }

  DEVICE void end(Vector<float, 16> sums, SharedActivations& to, u32 row, u32 half_block) const {
    const auto values =
        __builtin_bit_cast(HalfBlock, __builtin_convertvector(sums, Vector<__bf16, 16>));
#if ROUNDS_A
    // Rounding keeps the order of magnitudes, and one instruction compares three in fp32.
    float own = __builtin_fabsf(sums[0]);
    UNROLLED (u32 i = 1; i < 16; ++i)
      own = __builtin_elementwise_maximum(own, __builtin_fabsf(sums[i]));
    const u32 bits = __builtin_bit_cast(unsigned short, __bf16(own)) & MAGNITUDE;
    const auto halves = __builtin_amdgcn_permlane32_swap(bits, bits, false, false);
    to.put(row, half_block, values, __builtin_elementwise_max(halves[0], halves[1]), halves);
#else
    to.put(row, half_block, values);
#endif
  }

  // Each matrix instruction waits for the one before, so the previous pass ends between them.
  static DEVICE void interleave() {
    constexpr int MATRIX = 0x8, VECTOR_OR_LDS = 0x82, BETWEEN = 8;
    UNROLLED (u32 i = 0; i < TERMS * SPAN * 2; ++i) {
      __builtin_amdgcn_sched_group_barrier(MATRIX, 1, 0);
      __builtin_amdgcn_sched_group_barrier(VECTOR_OR_LDS, BETWEEN, 0);
    }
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
  HalfBlock values[OWN * PASSES][SPAN];

  // `start_of` gives the byte at which a row starts, or OUT_OF_RANGE.
  template <class Start>
  DEVICE Quantiser(Buffer a, u32 length, u32 lane, u32 wave, Start start_of)
      : a(a), length(length), lane(lane), wave(wave) {
    UNROLLED (u32 i = 0; i < PASSES; ++i) starts[i] = start_of(i * PASS_ROWS + source / 8);
  }

  DEVICE u32 first_block(u32 of_lane) const { return (wave / SPAN * 4 + of_lane % 8 / 2) * SPAN; }

  DEVICE void load(u32 stage, u32 pass) {  // past k, A reads as zero
    const u32 byte = (stage * K_TILES + pass / PASSES * QUANTISERS) * A_K_TILE_BYTES +
                     first_block(source) * sizeof(Block) + source % 2 * sizeof(HalfBlock);
    const u32 at = byte < length * BF16_BYTES ? starts[pass % PASSES] + byte : OUT_OF_RANGE;
    UNROLLED (u32 j = 0; j < 2 * SPAN; ++j)
      a.read(values[pass][j / 2][j % 2], at + j / 2 * sizeof(Block) + j % 2 * sizeof(Words));
    keep_order();
  }
  DEVICE void load(u32 stage) {
    UNROLLED (u32 pass = 0; pass < OWN * PASSES; ++pass) load(stage, pass);
  }

  // `refill` may load a pass anew, as soon as the prologue has taken its values.
  template <class Refill> DEVICE void put(SharedActivations (&stage)[K_TILES][ROWS / FRAG_M],
                                          const Prologue& prologue, Refill refill) {
    const u32 block = first_block(source) + wave % SPAN;
    auto begun = prologue.begin(values[0]);
    keep_order(), refill(0);
    UNROLLED (u32 pass = 0; pass < OWN * PASSES; ++pass) {
      const auto ready = begun;
      const bool has_next = pass + 1 < OWN * PASSES;
      if (has_next) begun = prologue.begin(values[pass + 1]);
      prologue.end(ready, stage[pass / PASSES * QUANTISERS + block / 4][pass % PASSES / 2],
                   pass % 2 * PASS_ROWS + source / 8, block % 4 * 2 + source % 2);
      if (has_next) prologue.interleave(), keep_order(), refill(pass + 1);
    }
  }

  // Takes the place of a `SplitK`'s own prologue. The last stage stands apart, as a branch
  // around each refill would make the compiler wait for the loads that it has just issued.
  template <class Kernel> DEVICE void feed(const Kernel& kernel, const char* matrix) {
    u32 stage = kernel.first_stage;
    const Prologue prologue{matrix, wave % SPAN, lane, [&] { load(stage); }};
    for (u32 left = kernel.stages - 1; left; --left) {
      stage = kernel.after(stage);
      put(kernel.memory.quantised[left % 2], prologue, [&](u32 pass) { load(stage, pass); });
      sync_group();
    }
    put(kernel.memory.quantised[0], prologue, [](u32) {});
    sync_group();
  }
};
