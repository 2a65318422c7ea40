// A prologue may change A before it is rounded. The macro Prologue names one of these.
// It is given the same quarter of each of some adjacent blocks, by all lanes of a warp at once.
#pragma once
#include "sm90.cuh"

struct Unrotated {
  static constexpr bool MIXES_LANES = false;
  DEVICE Unrotated for_reuse() const { return {}; }
  template <class Quarters> DEVICE Quarters operator()(const Quarters& values) const {
    return values;
  }
};

// Multiplies each run of WIDTH values by a matrix, on the matrix unit, and rounds the fp32 sums.
// A float32 matrix is the sum of three bf16 ones, which are multiplied one after another.
template <u32 WIDTH, bool FLOAT32> struct Rotate {
  static constexpr bool MIXES_LANES = true;
  static constexpr u32 SPAN = WIDTH / BLOCK, TERMS = FLOAT32 ? 3 : 1;
  const char* matrix;

  // Of the part of the matrix that takes block `from` to block `to`: the eight rows of this lane's
  // quarter, in four columns. So a lane's sums are those of its own quarter again.
  DEVICE Array<Block, TERMS> read(u32 from, u32 to) const {
    const u32 lane = threadIdx.x % WARP;
    const u32 first = (from * BLOCK + 8 * lane_block(lane)) * WIDTH + to * BLOCK + 4 * lane_row(lane);
    Array<Block, TERMS> columns;
    UNROLLED (u32 pair = 0; pair < 4; ++pair) {
      const u32 at = first + 2 * pair * WIDTH;
      if constexpr (FLOAT32) {
        Sums upper = ((const Sums*)matrix)[at / 4], lower = ((const Sums*)matrix)[(at + WIDTH) / 4];
        UNROLLED (u32 i = 0; i < 4 * TERMS; ++i) {
          float &x = upper.item[i % 4], &y = lower.item[i % 4];
          const u32 term = columns[i / 4][i % 4].word[pair] = to_bf16(x, y);
          x -= half_of(term, 0), y -= half_of(term, 1);
        }
      } else {
        const uint2* fours = (const uint2*)matrix;
        const uint2 upper = fours[at / 4], lower = fours[(at + WIDTH) / 4];
        UNROLLED (u32 i = 0; i < 4; ++i)
          columns[0][i].word[pair] = __byte_perm(i / 2 ? upper.y : upper.x,
                                                 i / 2 ? lower.y : lower.x, i % 2 ? 0x7632 : 0x5410);
      }
    }
    return columns;
  }

  template <class Quarters> DEVICE Quarters operator()(const Quarters& values) const {
    return rotated(values, [&](u32 from, u32 to) { return read(from, to); });
  }

  // The same function, for a warp that calls it often. The narrowest matrix stays in registers.
  DEVICE auto for_reuse() const {
    if constexpr (SPAN > 1) return *this;
    else return [columns = read(0, 0)](const auto& values) {
      return rotated(values, [&](u32, u32) { return columns; });
    };
  }

  // Two runs make the 16 rows of one instruction.
  template <u32 BLOCKS, class Read>
  DEVICE static Array<Words, BLOCKS> rotated(const Array<Words, BLOCKS>& values, Read read) {
    constexpr u32 RUNS = BLOCKS / SPAN, OTHER = RUNS > 1 ? SPAN : 0;
    Array<Words, BLOCKS> out;
    UNROLLED (u32 to = 0; to < SPAN; ++to) {
      Sums sums[ceil_div(RUNS, 2)][4] = {};
      UNROLLED (u32 from = 0; from < SPAN; ++from) {
        const auto columns = read(from, to);
        UNROLLED (u32 run = 0; run < RUNS; run += 2) {
          const u32 *x = values[run * SPAN + from].word, *y = values[run * SPAN + from + OTHER].word;
          UNROLLED (int term = TERMS - 1; term >= 0; --term)
            UNROLLED (u32 i = 0; i < 8; ++i) {
              const u32 w = i / 4 * 2, *column = columns[term][i % 4].word;
              mma(sums[run / 2][i % 4], {x[w], y[w], x[w + 1], y[w + 1]}, column[w], column[w + 1]);
            }
        }
      }
      UNROLLED (u32 i = 0; i < 4 * RUNS; ++i) {
        const u32 run = i / 4, w = i % 4, item = run % 2 * 2 + w / 2;
        const Sums* two = sums[run / 2] + w % 2 * 2;
        out[run * SPAN + to].word[w] = to_bf16(two[0].item[item], two[1].item[item]);
      }
    }
    return out;
  }
};
