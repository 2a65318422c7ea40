// Where k is split, sums leave a multiprocessor more slowly than three groups finish them. So in
// the last k-tile two groups wait until the third has begun all its products, and it sends while
// they multiply. This uses a named barrier that groups which take turns would need.
#pragma once
#include "sm90.cuh"

template <bool IS_GIVEN> class HeadStart {
  static constexpr u32 NEVER = ~0u;
  u32 waits_at = NEVER, leaves_at = NEVER;  // k-tiles

 public:
  DEVICE HeadStart(u32 k_tiles) {
    if (!IS_GIVEN) return;
    const u32 last = gridDim.z > 1 ? k_tiles - 1 : NEVER;
    const bool is_ahead = threadIdx.x / GROUP_THREADS == 2;  // which ends first in any case
    waits_at = kept(is_ahead ? NEVER : last), leaves_at = kept(is_ahead ? last : NEVER);
  }
  DEVICE void await(u32 k_tile) const { if (IS_GIVEN && k_tile == waits_at) wait_at<3>(1); }
  DEVICE void leave(u32 k_tile) const { if (IS_GIVEN && k_tile == leaves_at) arrive_at<3>(1); }
};
