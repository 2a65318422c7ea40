// Who prepares A for the pipelined kernel. The macro Preparers names EarlierLaunch, or one of the
// structs that derive from it, in each_block.cuh and all_blocks.cuh.
#pragma once
#include "ring.cuh"

struct EarlierLaunch {
  static constexpr u32 SPARE_WARPS = 0;
  static constexpr u32 ARRIVALS = 1;  // at a stage's barrier, for its A
  static constexpr u32 SHARED_BYTES = 0;
  // Of a warp that feeds the ring, and of a spare one, if they give the rest away.
  static constexpr u32 REGISTERS = GROUPS == 2 ? 24 : 56, SPARE_REGISTERS = 0;
  struct Source {};  // the caller's A, if the ring is filled from scratch as well
  struct Memory {};

  // Before the wait for the previous kernel, one thread calls the first of these, and the warps
  // that multiply call the second.
  DEVICE void prefetch(const Source&) const {}
  template <class Kernel> DEVICE void foresee(Kernel&) const {}

  // The warps that multiply call these: before their first tile, and before the ring's memory is
  // used for something else.
  template <class Kernel> DEVICE void start(Kernel&) const {}
  DEVICE void leave_ring() const {}

  // The spare warps call this, which must wait for the previous kernel.
  template <class Kernel> DEVICE void prepare(Kernel&, u32 own_warp) const {}

  // If those give registers away, one more warp is free to call this.
  DEVICE void count(Memory&, u32 lane) const {}

  // One warp calls this, to bring A to the ring.
  template <class Kernel> DEVICE void copy(Kernel& kernel) const {
    if (is_elected())
      kernel.fill_ring([&](auto& to, auto& barriers, const Tile& tile, u32 k_tile) {
        kernel.loop.copy_activations(to, barriers.filled, tile, k_tile);
      });
  }
};

// Barriers for the warps that prepare.
template <u32 WARPS, u32 NUMBER = 0> DEVICE void meet() { meet_at<WARPS, 1 + GROUPS + NUMBER>(); }
