// The epilogue that adds a bias to the rounded sums.
#pragma once
#include "gfx950.cuh"

struct AddBias {
  const Four* bias;

  DEVICE void prefetch() const { fetch_now(bias); }

  DEVICE void operator()(Sums (&pair)[2], u32 column, u32 n, u32 lane) const {
    UNROLLED (u32 half = 0; half < 2; ++half) {
      if (column + half * FRAG_N >= n) break;
      const Four own = bias[(column + half * FRAG_N) / 4 + lane_block(lane)];
      const Four product = rounded(pair[half]);
      UNROLLED (u32 i = 0; i < 4; ++i) pair[half].item[i] = float(product[i]) + float(own[i]);
    }
  }
};
