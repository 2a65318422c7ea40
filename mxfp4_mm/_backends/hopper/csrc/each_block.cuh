// For few rows, each block of the pipelined kernel prepares A for itself. TMA brings A as it is,
// and spare warps take turns at its fragments, where they lie in the ring.
#pragma once
#include "prepare.cuh"
#include "preparers.cuh"

struct EachBlock : EarlierLaunch {
  static constexpr u32 SPARE_WARPS = 4, ARRIVALS = SPARE_WARPS;
  static constexpr u32 SHARED_BYTES = Prologue::SHARED_BYTES;
  Prologue prologue;

  template <class Kernel> DEVICE void copy(Kernel& kernel) const {
    if (is_elected())
      kernel.fill_ring([&](auto& to, auto& barriers, const Tile& tile, u32 k_tile) {
        kernel.loop.copy_activations(to, barriers.landed, tile, k_tile);
      });
  }

  template <class Kernel> DEVICE void prepare(Kernel& kernel, u32 own_warp) const {
    const Inputs& in = kernel.in;
    auto& ring = kernel.ring;
    await_previous_kernel(), let_next_kernel_start();
    if (!Prologue::IS_IDENTITY) prologue.stage(own_warp, SPARE_WARPS), meet<SPARE_WARPS>();
    u32 f = own_warp;
    kernel.scheduler.for_each_tile(in.p, [&](const Tile& tile) {
      const u32 frags = ceil_div(tile.rows, FRAG_M);
      _Pragma("unroll 1") for (u32 k_tile = in.k_tile0; k_tile < in.end_k_tile; ++k_tile) {
        ring.barriers().landed.wait(ring.parity);
        _Pragma("unroll 1") for (; f < frags; f += SPARE_WARPS)
          prepare_in_place(prologue, ring.current().a, f, in.lane), publish_shared();
        __syncwarp();
        if (in.lane == 0) ring.barriers().filled.arrive();
        // The turns begin anew with each lap, so that no two warps ever touch the same bytes.
        ring.advance(), f = ring.stage_at == ring.first_stage_at ? own_warp : f - frags;
      }
    });
    if (gridDim.z > 1) leave_ring();
  }

  // The stages' barriers say as much, but only for one lane of each warp.
  DEVICE void leave_ring() const { meet<FRAGS_N + SPARE_WARPS>(); }
};
