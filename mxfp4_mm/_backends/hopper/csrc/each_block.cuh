// For few rows, each block of the pipelined kernel prepares A for itself. TMA brings A as it is,
// and spare warps take turns at its fragments, where they lie in the ring.
#pragma once
#include "operands.cuh"
#include "preparers.cuh"
#include "prologues.cuh"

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
    if (!Prologue::IS_IDENTITY) prologue.stage(own_warp), meet<SPARE_WARPS>();
    u32 f = own_warp;
    kernel.scheduler.for_each_tile(in.p, [&](const Tile& tile) {
      const u32 frags = ceil_div(tile.rows, FRAG_M);
      _Pragma("unroll 1") for (u32 k_tile = in.k_tile0; k_tile < in.end_k_tile; ++k_tile) {
        ring.barriers().landed.wait(ring.parity);
        _Pragma("unroll 1") for (; f < frags; f += SPARE_WARPS)
          prepare_fragment(ring.current().a, f, in.lane), publish_shared();
        __syncwarp();
        if (in.lane == 0) ring.barriers().filled.arrive();
        f -= frags, ring.advance();
      }
    });
    if (gridDim.z > 1) leave_ring();
  }

  // The stages' barriers say as much, but only for one lane of each warp.
  DEVICE void leave_ring() const { meet<FRAGS_N + SPARE_WARPS>(); }

 private:
  // A lane overwrites only what it has read. Adjacent lanes' rows are 4 apart, so that their units
  // are in different banks.
  DEVICE void prepare_fragment(Line (&a)[2][ROWS], u32 f, u32 lane) const {
    const u32 row = lane_row(lane) / 2 + lane_row(lane) % 2 * 4;
    auto unit = [&](u32 i) -> Words& {
      return a[i / 2][f * FRAG_M + row][swizzled(row, i % 2 * 4 + lane_block(lane))];
    };
    const Block items = operand_of(prologue.staged(Block{unit(0), unit(1), unit(2), unit(3)}));
    UNROLLED (u32 i = 0; i < 4; ++i) unit(i) = items[i];
  }
};
