// Who prepares A for the pipelined kernel. The macro Preparers names EarlierLaunch, or one of the
// structs that derive from it, in each_block.cuh and all_blocks.cuh.
#pragma once
#include "ring.cuh"

struct EarlierLaunch {
  static constexpr u32 SPARE_WARPS = 0;
  static constexpr u32 ARRIVALS = 1;  // at a stage's barrier, for its A
  static constexpr u32 SHARED_BYTES = 0;
  static constexpr u32 REGISTERS = GROUPS == 2 ? 24 : 56;  // of a warp that does not multiply

  // The warps that multiply call these, before the wait for the previous kernel and after it.
  DEVICE void prefetch(const Inputs&) const {}
  DEVICE void start(const Inputs&, u32& shared) const {}

  // They call this before the ring's memory is used for something else.
  DEVICE void leave_ring() const {}

  // The spare warps call this.
  template <class Kernel> DEVICE void prepare(Kernel&, u32 own_warp) const {}

  // One warp calls this, to bring A to the ring.
  template <class Kernel> DEVICE void copy(Kernel& kernel) const {
    if (is_elected())
      kernel.fill_ring([&](auto& to, auto& barriers, const Tile& tile, u32 k_tile) {
        kernel.loop.copy_activations(to, barriers.filled, tile, k_tile);
      });
  }

  // The thread that copies the weights calls this, before each k-tile.
  template <class Kernel> DEVICE void pace_weights(Kernel&, u32 k_tile) const {}
};

// A barrier for the warps that prepare.
template <u32 WARPS> DEVICE void meet() {
  asm volatile("barrier.sync %0, %1;" ::"n"(1 + GROUPS), "n"(WARPS * WARP) : "memory");
}
