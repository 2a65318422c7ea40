// A reduction whose slot is only a counter. It takes longer than
// `Polled`, but a graph, whose launches each own their memory for good, can afford it.
#pragma once
#include "split_k.cuh"

// Each wave leaves its sums in memory, waits for them to land, and counts itself in. The last to
// arrive adds all in order, and none waits for another. AMD's documents promise this with fences.
// Without, sc1 stores and loads carry the sums past the L2s, as in AMD-AGI/AKLR's kernels.
template <bool FENCES> struct Counted {
  static constexpr bool SPLITS = true;
  static constexpr u32 POLICY = FENCES ? CACHED : COHERENT;
  const Partition& d;
  const u64 slot;
  const u32 lane;

  template <u32 FRAGS_M> DEVICE bool total(Sums (&sums)[FRAGS_M][2]) const {
    constexpr u32 FRAGMENTS = 2 * FRAGS_M, SPLIT_BYTES = FRAGMENTS * WAVE * sizeof(Sums);
    const Buffer partial{d.scratch + slot * d.splits * SPLIT_BYTES, d.splits * SPLIT_BYTES};
    auto at = [&](u32 split, u32 f) { return split * SPLIT_BYTES + (f * WAVE + lane) * 16; };
    UNROLLED (u32 f = 0; f < FRAGMENTS; ++f)
      partial.write<POLICY>(at(group_z(), f), sums[f / 2][f % 2]);
    if (!arrives_last()) return false;
    Sums parts[MOST_SPLITS][FRAGMENTS];
    UNROLLED (u32 split = 0; split < MOST_SPLITS; ++split)  // those past the last read as zero
      UNROLLED (u32 f = 0; f < FRAGMENTS; ++f) partial.read<POLICY>(parts[split][f], at(split, f));
    keep_order();
    UNROLLED (u32 f = 0; f < FRAGMENTS; ++f) {
      Sums& total = sums[f / 2][f % 2] = parts[0][f];
      UNROLLED (u32 split = 1; split < MOST_SPLITS; ++split) total += parts[split][f];
    }
    return true;
  }

  // The counter wraps to zero then, so no launch has to clear it.
  DEVICE bool arrives_last() const {
    if (FENCES) __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
    asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
    u32 *counter = d.slots + slot * COUNTER_WORDS, before = 0;
    if (lane == 0)
      before = __builtin_amdgcn_atomic_inc32(counter, d.splits - 1, __ATOMIC_RELAXED, "agent");
    if (of_first_lane(before) != d.splits - 1) return false;
    if (FENCES) __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
    asm volatile("" ::: "memory");
    return true;
  }
};

typedef Counted<false> WriteThrough;
typedef Counted<true> Fenced;
