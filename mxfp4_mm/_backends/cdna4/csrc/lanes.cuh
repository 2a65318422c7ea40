// What the lanes of a wave find out together.
#pragma once
#include "gfx950.cuh"

DEVICE u64 lanes_where(bool value) { return __builtin_amdgcn_ballot_w64(value); }
DEVICE u32 of_lane(u32 value, u32 lane) { return __builtin_amdgcn_readlane(value, lane); }
DEVICE u32 count_before(u64 lanes) {
  return __builtin_amdgcn_mbcnt_hi(lanes >> 32, __builtin_amdgcn_mbcnt_lo(lanes, 0));
}
DEVICE u32 of_previous_lane(u32 value, u32 for_first) {
  constexpr int WAVE_SHIFT = 0x138;
  return __builtin_amdgcn_update_dpp(for_first, value, WAVE_SHIFT, 15, 15, false);
}

// Each lane gets its own value, combined with those of all lanes before it. Zero must be neutral.
template <class Combine> DEVICE u32 scan(u32 value, Combine combine) {
  constexpr int ROW_SHIFT = 0x110, FROM_LANE_15 = 0x142, FROM_LANE_31 = 0x143;
#define STEP(control, rows) \
  value = combine(value, __builtin_amdgcn_update_dpp(0, value, control, rows, 15, false))
  STEP(ROW_SHIFT + 1, 15), STEP(ROW_SHIFT + 2, 15);
  STEP(ROW_SHIFT + 4, 15), STEP(ROW_SHIFT + 8, 15);
  STEP(FROM_LANE_15, 0b1010), STEP(FROM_LANE_31, 0b1100);
  return value;
}
DEVICE u32 running_sum(u32 value) { return scan(value, [](u32 x, u32 y) { return x + y; }); }
DEVICE u32 running_most(u32 value) {
  return scan(value, [](u32 x, u32 y) { return x > y ? x : y; });
}
