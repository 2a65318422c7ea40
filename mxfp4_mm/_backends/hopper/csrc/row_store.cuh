// Stores a warp's sums in the predecoded kernel, where a lane has four adjacent columns of each
// fragment of B, in two rows. It is given them in order, eight columns of wgmma's at a time.
//
// Adjacent lanes trade, so that one has eight columns of a fragment and the other eight of the
// next. That halves the requests to L2, and took 3% off a product with a short k.
#pragma once
#include "epilogues.cuh"
#include "operands.cuh"

// The part of C that a warp may write. Where tiles overlap only one stores, as two would add the
// splits of k in different orders.
struct Region { u32 row0, end_row, column0; };

class RowStore {
  const Problem& p;
  const Epilogue& epilogue;
  const Region region;
  const u32 column0, count, lane;  // the first two, of the sums that it is given
  mutable Words pairs[2] = {};  // of two fragments, in each row

 public:
  DEVICE RowStore(const Problem& p, const Epilogue& epilogue, Region region, u32 column0, u32 count,
                  u32 lane)
      : p(p), epilogue(epilogue), region(region), column0(column0), count(count), lane(lane) {}

  DEVICE void operator()(u32 f, const Sums& sums) const {
    const u32 own = column0 + f / 2 * FRAG_N + 4 * lane_block(lane) + f % 2 * 2;
    const u32 fetched = epilogue.fetch_adjacent(least(own, p.n - 2));
    UNROLLED (u32 i = 0; i < 2; ++i) {
      const float* two = sums.item + 2 * i;
      pairs[i].word[f % 4] = epilogue(to_bf16(two[0] * RESTORE, two[1] * RESTORE), fetched);
    }
    if (f % 4 < 3 && f + 1 < count) return;

    const bool is_odd = lane % 2;
    const u32 column = column0 + (f / 4 * 2 + is_odd) * FRAG_N + lane_block(lane) / 2 * 8;
    const bool is_wanted = column >= region.column0 && column < p.n && (f % 4 == 3 || !is_odd);
    UNROLLED (u32 i = 0; i < 2; ++i) {
      Words eight = pairs[i];
      UNROLLED (u32 w = 0; w < 2; ++w) {
        u32 &low = eight.word[w], &high = eight.word[w + 2];
        const u32 traded = __shfl_xor_sync(~0u, is_odd ? low : high, 1);
        low = is_odd ? traded : low, high = is_odd ? high : traded;
      }
      const u32 row = region.row0 + lane_row(lane) + 8 * i;
      Words* const to = (Words*)(p.c + (u64(row) * p.n + column) * BF16_BYTES);
      if (is_wanted && row < region.end_row) *to = eight;
    }
  }
};
