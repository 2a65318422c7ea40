// A prologue may change A before it is rounded. The macro Prologue names one of these.
// It is given the same quarter of each of some adjacent blocks, by all lanes of a warp at once.
//
// A block that calls it often has its warps `stage` it, passes a barrier, and then calls `staged`.
// Four warps are enough for that, unless it IS_WIDE.
#pragma once
#include "prefetch.cuh"

struct Unrotated {
  static constexpr bool IS_IDENTITY = true, IS_WIDE = false;
  static constexpr u32 SHARED_BYTES = 0;
  template <class Quarters> DEVICE Quarters operator()(const Quarters& values) const {
    return values;
  }
  DEVICE void stage(u32 warp, u32 warps) const {}
  template <class Quarters> DEVICE Quarters staged(const Quarters& values) const { return values; }
};

// Multiplies each run of WIDTH values by a matrix, on the matrix unit, and rounds the fp32 sums.
// A part of the matrix takes one block of a run to one block of the result. A float32 matrix is the
// sum of three bf16 ones, its terms.
template <u32 WIDTH, bool FLOAT32> struct Rotate {
  static constexpr u32 SPAN = WIDTH / BLOCK, PARTS = SPAN * SPAN, TERMS = FLOAT32 ? 3 : 1;
  static constexpr bool IS_IDENTITY = false, IS_WIDE = SPAN > 1;
  static constexpr u32 SHARED_BYTES = (TERMS + FLOAT32) * PARTS * WARP * sizeof(Block) + 1024;
  const char* matrix;

  template <class Quarters> DEVICE Quarters operator()(const Quarters& values) const {
    if (IS_WIDE) prefetch_to_l2(matrix, BYTES);  // or each part would wait for memory in its turn
    return rotated(values, 1, [&](u32 index, auto multiply) {
      Part part = read(index);
      Array<Block, TERMS> terms;
      UNROLLED (u32 i = 0; i < 4 * TERMS; ++i) terms[i / 4][i % 4] = take(part[i % 4]);
      UNROLLED (int term = TERMS - 1; term >= 0; --term) multiply(terms[term]);
    });
  }

  DEVICE void stage(u32 warp, u32 warps) const {
    if constexpr (IS_WIDE) {
      if (PARTS > warps && warp < 4) prefetch_to_l2(matrix + warp * (BYTES / 4), BYTES / 4);
      _Pragma("unroll 1") for (u32 index = warp; index < PARTS; index += warps) {
        const Part part = read(index);
        bool is_signs = true;
        UNROLLED (u32 i = 0; i < 4; ++i) is_signs &= stage_column(index, i, part[i]);
        report(index, is_signs);
      }
    } else if (warp < 4) {
      const u32 lane = threadIdx.x % WARP;
      Column column;
      UNROLLED (u32 row = 0; row < 8; ++row)
        column[row] = item((8 * lane_block(lane) + row) * WIDTH + 4 * lane_row(lane) + warp);
      report(warp, stage_column(0, warp, column));
    }
  }

  // Hadamard's matrix is signs times a factor, and so one term.
  template <class Quarters> DEVICE Quarters staged(const Quarters& values) const {
    bool is_signs = FLOAT32;
    UNROLLED (u32 i = 0; i < REPORTS / 4; ++i) is_signs &= ((const u32*)memory().is_other)[i] == 0;
    return rotated(values, is_signs ? memory().factor : 1, [&](u32 index, auto multiply) {
      auto by = [&](u32 term) {
        Block columns;
        UNROLLED (u32 i = 0; i < 4; ++i)
          columns[i] = memory().terms[term][index][i][threadIdx.x % WARP];
        multiply(columns);
      };
      if (__builtin_expect(FLOAT32 && !is_signs, false)) by(2), by(1);
      by(is_signs ? SIGNS : 0);
    });
  }

 private:
  // Of a part, a lane has the eight rows of its quarter, in four columns. So its sums are those of
  // its own quarter again.
  typedef Array<float, 8> Column;
  typedef Array<Column, 4> Part;

  static constexpr u32 BYTES = WIDTH * WIDTH * (FLOAT32 ? 4 : 2);  // of the matrix
  static constexpr u32 SIGNS = TERMS;  // they are staged after the terms
  static constexpr u32 REPORTS = IS_WIDE ? PARTS : 4;
  struct Staged {
    Words terms[TERMS + FLOAT32][PARTS][4][WARP];
    bool is_other[REPORTS];  // than signs
    float factor;
  };
  DEVICE static Staged& memory() {
    static_assert(sizeof(Staged) <= SHARED_BYTES);
    __shared__ Staged staged;
    return staged;
  }

  // Returns whether the column is signs times the matrix's first item.
  DEVICE bool stage_column(u32 index, u32 i, Column column) const {
    const u32 lane = threadIdx.x % WARP;
    Column signs;
    bool is_signs = true;
    UNROLLED (u32 row = 0; row < 8; ++row)
      signs[row] = copysignf(1, column[row]), is_signs &= fabsf(column[row]) == fabsf(item(0));
    UNROLLED (u32 term = 0; term < TERMS; ++term)
      memory().terms[term][index][i][lane] = take(column);
    if (FLOAT32) memory().terms[SIGNS][index][i][lane] = take(signs);
    return is_signs;
  }
  DEVICE void report(u32 index, bool is_signs) const {
    if (!FLOAT32) return;
    const bool is_other = !__all_sync(~0u, is_signs);
    if (threadIdx.x % WARP) return;
    memory().is_other[index] = is_other;
    if (index == 0) memory().factor = fabsf(item(0));
  }

  DEVICE float item(u32 at) const {
    return FLOAT32 ? ((const float*)matrix)[at] : half_of(((const unsigned short*)matrix)[at], 0);
  }

  DEVICE Part read(u32 index) const {
    const u32 from = index % SPAN, to = index / SPAN;
    const u32 lane = threadIdx.x % WARP, row0 = from * BLOCK + 8 * lane_block(lane);
    Part part;
    UNROLLED (u32 row = 0; row < 8; ++row) {
      const u32 at = ((row0 + row) * WIDTH + to * BLOCK) / 4 + lane_row(lane);
      if constexpr (FLOAT32) {
        const Sums four = ((const Sums*)matrix)[at];
        UNROLLED (u32 i = 0; i < 4; ++i) part[i][row] = four.item[i];
      } else {
        const uint2 four = ((const uint2*)matrix)[at];
        UNROLLED (u32 i = 0; i < 4; ++i) part[i][row] = half_of(i / 2 ? four.y : four.x, i % 2);
      }
    }
    return part;
  }

  // Takes the next term out of a column, as the matrix instruction's operand.
  DEVICE static Words take(Column& column) {
    Words term;
    UNROLLED (u32 pair = 0; pair < 4; ++pair) {
      float &x = column[2 * pair], &y = column[2 * pair + 1];
      const u32 two = term.word[pair] = to_bf16(x, y);
      x -= half_of(two, 0), y -= half_of(two, 1);
    }
    return term;
  }

  // Two runs make the 16 rows of one instruction.
  template <u32 BLOCKS, class ForEachTerm> DEVICE static Array<Words, BLOCKS> rotated(
      const Array<Words, BLOCKS>& values, float factor, ForEachTerm for_each_term) {
    constexpr u32 RUNS = BLOCKS / SPAN, OTHER = RUNS > 1 ? SPAN : 0;
    Array<Words, BLOCKS> out = values;
    // Unrolled, a wide one's code would take longer to fetch than to run, and would spill.
    _Pragma("unroll 1") for (u32 to = 0; to < SPAN; ++to) {
      Sums sums[ceil_div(RUNS, 2)][4] = {};
      UNROLLED (u32 from = 0; from < SPAN; ++from)
        for_each_term(to * SPAN + from, [&](const Block& columns) {
          UNROLLED (u32 run = 0; run < RUNS; run += 2) {
            const u32 *x = values[run * SPAN + from].word;
            const u32 *y = values[run * SPAN + from + OTHER].word;
            UNROLLED (u32 i = 0; i < 8; ++i) {
              const u32 w = i / 4 * 2, *column = columns[i % 4].word;
              mma(sums[run / 2][i % 4], {x[w], y[w], x[w + 1], y[w + 1]}, column[w], column[w + 1]);
            }
          }
        });
      UNROLLED (u32 i = 0; i + 1 < BLOCKS; ++i) out[i] = out[i + 1];
      UNROLLED (u32 i = 0; i < 4 * RUNS; ++i) {
        const u32 run = i / 4, w = i % 4, item = run % 2 * 2 + w / 2;
        const Sums* two = sums[run / 2] + w % 2 * 2;
        out[run * SPAN + SPAN - 1].word[w] =
            to_bf16(two[0].item[item] * factor, two[1].item[item] * factor);
      }
    }
    return out;
  }
};
