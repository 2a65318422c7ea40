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

// Stores a lane's share of fragments that lie below one another: two adjacent columns of two rows.
class FragmentStore {
  char* first;
  u32 pitch, fetched;
  int rows;  // from `first` on

 public:
  // The tile starts at `tile_row0` and has `tile_rows`. The first fragment is `row0` further down.
  DEVICE FragmentStore(const Problem& p, u32 tile_row0, u32 tile_rows, u32 row0, u32 column,
                       u32 lane, u32 fetched)
      : pitch(p.n * BF16_BYTES), fetched(fetched) {
    const u32 row = row0 + 2 * lane_block(lane);
    first = p.c + u64(tile_row0 + row) * pitch + column * BF16_BYTES, rows = tile_rows - row;
    asm volatile("" : "+l"(first), "+r"(rows));  // or they are worked out once the sums are there
  }

  DEVICE void operator()(u32 f, const Sums& sums, float factor, const Epilogue& epilogue) const {
    UNROLLED (u32 i = 0; i < 2; ++i) {
      const u32 row = f * FRAG_M + i;
      const u32 pair = epilogue(to_bf16(sums.item[i] * factor, sums.item[i + 2] * factor), fetched);
      asm volatile("{ .reg .pred inside; setp.gt.s32 inside, %2, %3;"
                   " @inside st.global.u32 [%0], %1; }"
                   ::"l"(first + u64(row) * pitch), "r"(pair), "r"(rows), "r"(row));
    }
  }
};
