// GROUPS groups of warps take turns at the matrix unit. Left alone, they fall into step: all decode
// at once while the unit idles, and then all wait for it. With no groups, nobody takes turns.
#pragma once
#include "sm90.cuh"

template <u32 GROUPS> class Turns {
  static constexpr u32 TWO_GROUPS = 2 * GROUP_THREADS;
  const u32 group = threadIdx.x / GROUP_THREADS;
  // Named barriers. Number 0 is the whole block's.
  const u32 own = kept(1 + group), next = kept(group + 1 < GROUPS ? own + 1 : 1);

 public:
  DEVICE void take() const {
    if (GROUPS) asm volatile("bar.sync %0, %1;" ::"r"(own), "n"(TWO_GROUPS) : "memory");
  }
  DEVICE void pass_on() const {
    if (GROUPS) asm volatile("bar.arrive %0, %1;" ::"r"(next), "n"(TWO_GROUPS) : "memory");
  }

  // The last group hands the first its first turn, and that takes the one that is left at the end.
  DEVICE void begin() const { if (next == 1) pass_on(); }
  DEVICE void end() const { if (own == 1) take(); }
};
