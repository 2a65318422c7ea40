// GROUPS groups of warps take turns at the matrix unit. Left alone, they fall into step: all decode
// at once while the unit idles, and then all wait for it. With no groups, nobody takes turns.
#pragma once
#include "sm90.cuh"

template <u32 GROUPS> class Turns {
  const u32 group = threadIdx.x / GROUP_THREADS;
  // The numbers of their barriers.
  const u32 own = kept(1 + group), next = kept(group + 1 < GROUPS ? own + 1 : 1);

 public:
  DEVICE void take() const { if (GROUPS) wait_at<2>(own); }
  DEVICE void pass_on() const { if (GROUPS) arrive_at<2>(next); }

  // The last group hands the first its first turn, and that takes the one that is left at the end.
  DEVICE void begin() const { if (next == 1) pass_on(); }
  DEVICE void end() const { if (own == 1) take(); }
};
