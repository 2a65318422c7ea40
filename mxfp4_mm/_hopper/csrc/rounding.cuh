// Turns a row's step of A into wgmma's operand. Four adjacent lanes share the step, and each holds
// the same quarter of all four blocks.
#pragma once
#include "launch.cuh"

// Each block's largest magnitude, of no particular sign: blocks 0 and 1, then 2 and 3.
DEVICE Array<u32, 2> largest_of_blocks(const Block& values) {
  Array<u32, 2> largest;
  UNROLLED (int i = 0; i < 2; ++i) {
    const u32 x = largest_of(values[2 * i]), y = largest_of(values[2 * i + 1]);
    largest[i] = larger(__byte_perm(x, y, 0x5410), __byte_perm(x, y, 0x7632));
    largest[i] = larger(largest[i], __shfl_xor_sync(~0u, largest[i], 1));
    largest[i] = larger(largest[i], __shfl_xor_sync(~0u, largest[i], 2));
  }
  return largest;
}

// Item i has, of each block, the quarter's values i and i + 4: the order in which codes decode.
DEVICE Block operand_of(const Block& values) {
  Block out;
  if constexpr (MODE == UNROUNDED) {
    UNROLLED (int i = 0; i < 16; ++i) out[i / 4].word[i % 4] = pair_of(values[i % 4], i / 4);
  } else {
    const Array<u32, 2> largest = largest_of_blocks(values);
    UNROLLED (int block = 0; block < 4; ++block) {
      const u32 scale = __byte_perm(scales_of(largest[block / 2]), 0, block % 2 ? 0x3232 : 0x1010);
      UNROLLED (int i = 0; i < 4; ++i) out[i].word[block] = rounded_pair(values[block], i, scale);
    }
  }
  return out;
}

// What the sums of such operands must be multiplied by.
constexpr float RESTORE_SUMS = MODE == UNROUNDED ? RESTORE_WEIGHTS : RESTORE;
