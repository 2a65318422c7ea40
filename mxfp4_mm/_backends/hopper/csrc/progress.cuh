// How all blocks of a launch prepare an operand together, into scratch.
//
// The work is in chunks, each of which belongs to a place, and places are needed in their order.
// The chunks are dealt into lists, which are taken by ticket. So whichever blocks are running can
// do all the work, and none waits for a block that has not started.
#pragma once
#include "prefetch.cuh"
#include "tma.cuh"

// In global memory. The first two wrap round to zero at the last count that a launch makes, and the
// last block to leave clears the rest. Those lie apart, or waiting for one would delay the tickets.
class Progress {
  u32 tickets, blocks_gone;
  alignas(LINE_BYTES) u32 done[1];  // chunks, at each place

  DEVICE static u32 blocks() { return gridDim.x * gridDim.z; }

 public:
  DEVICE void prefetch() const { prefetch_line(this), prefetch_line(done); }

  // Each block has so many takers, and each of those goes on until it gets a number past the lists.
  DEVICE u32 take_ticket(u32 lists, u32 takers = 1) {
    return atomicInc(&tickets, lists + takers * blocks() - 1);
  }

  // This waits for the chunk's writes to reach L2.
  DEVICE void report(u32 place) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(done + place) : "memory");
  }

  // The lanes name successive places, with their numbers of chunks. This waits until the first is
  // done, and returns how many from that one on are. TMA may then read them.
  DEVICE u32 await(u32 place, u32 chunks) const {
    u32 unready, count;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                   : "=r"(count) : "l"(done + place) : "memory");
      unready = __ballot_sync(~0u, count != chunks);
    } while (unready & 1);
    __syncwarp();
    asm volatile("fence.proxy.async.global;" ::: "memory");
    return __popc(~unready & (unready - 1));
  }

  // One warp of a block calls this, once it has seen every place done.
  DEVICE void leave(u32 places, u32 lane) {
    const u32 earlier = lane == 0 ? atomicInc(&blocks_gone, blocks() - 1) : 0;
    if (kept(earlier) == blocks() - 1)
      _Pragma("unroll 1") for (u32 i = lane; i < places; i += WARP) done[i] = 0;
  }
};
