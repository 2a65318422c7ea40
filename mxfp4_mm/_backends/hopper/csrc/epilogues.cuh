// An epilogue may change C's rounded values, two at a time, as they are stored. The macro Epilogue
// names one of these. Kernels call `fetch` early, so that what it reads has arrived by then.
#pragma once
#include "sm90.cuh"

struct Unchanged {
  DEVICE void prefetch(u64 column) const {}
  DEVICE u32 fetch_adjacent(u64 column) const { return 0; }  // for values of two columns
  DEVICE u32 fetch(u64 column) const { return 0; }           // for two values of one column
  DEVICE u32 operator()(u32 pair, u32 fetched) const { return pair; }
};

struct AddBias {
  const unsigned short* bias;
  DEVICE void prefetch(u64 column) const {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(bias + column));
  }
  DEVICE u32 fetch_adjacent(u64 column) const { return *(const u32*)(bias + column); }
  DEVICE u32 fetch(u64 column) const { return both(bias[column]); }
  DEVICE u32 operator()(u32 pair, u32 fetched) const { return plus(pair, fetched); }
};

// Stores a lane's share of a fragment: two adjacent columns, from `corner` on, of two rows.
DEVICE void store_fragment(char* corner, u32 pitch, u32 row0, u32 rows, u32 lane, const Sums& sums,
                           float factor, const Epilogue& epilogue, u32 fetched) {
  UNROLLED (int i = 0; i < 2; ++i) {
    const u32 row = row0 + 2 * lane_block(lane) + i;
    const u32 pair = epilogue(to_bf16(sums.item[i] * factor, sums.item[i + 2] * factor), fetched);
    asm volatile(IF_BELOW(2, 3, "st.global.u32 [%0], %1")
                 ::"l"(corner + u64(row) * pitch), "r"(pair), "r"(row), "r"(rows));
  }
}
