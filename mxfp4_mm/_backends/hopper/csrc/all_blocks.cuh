// For many rows, all blocks of the pipelined kernel prepare A together, once, into scratch. The
// warps that multiply begin with its head, and SPARE warps do the rest while those multiply.
//
// Both take their work by ticket, and finish it without waiting for another block's. So whichever
// blocks are running can prepare all of A, and none waits for a block that has not started.
#pragma once
#include "chunks.cuh"
#include "preparers.cuh"

DEVICE u32 load_acquiring(const u32* word) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}
// Lets TMA see what this thread has acquired.
DEVICE void publish_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

template <u32 SPARE> struct AllBlocks : EarlierLaunch {
  static constexpr u32 SPARE_WARPS = SPARE;
  static constexpr u32 REGISTERS = !SPARE ? EarlierLaunch::REGISTERS : GROUPS == 2 ? 152 : 104;
  static constexpr u32 PASSES_AT_ONCE = GROUPS == 2 ? PASSES : PASSES / 2;
  static constexpr u32 EARLY_K_TILES = 2;

  // Each wraps round to zero at the last count that a launch makes. They lie in lines of their own,
  // or the blocks that wait for one would hold the others up.
  struct Counters {
    u32 share[LINE_WORDS], chunk[LINE_WORDS];  // the next tickets
    u32 head[LINE_WORDS];  // the shares that are done, and then the blocks that have seen all done
  };

  Words* operand;
  Counters* counters;
  u32* undone;  // chunks, at each place
  Chunks chunks;
  u32 head_places, head_chunks, shares, share_chunks;  // a block takes the head in shares
  Prologue prologue;

  // Between them, the blocks fetch the start of every share while they learn which is whose.
  DEVICE void prefetch(const Inputs& in) const {
    if (threadIdx.x < 3) prefetch_line((const Line*)counters + threadIdx.x);
    const u32 share = blockIdx.x * gridDim.z + blockIdx.z, own = share * share_chunks + in.warp;
    if (own < end_of(share)) chunks.at(in, own).prefetch(in.p);
  }

  DEVICE void start(const Inputs& in, u32& ticket) const {
    _Pragma("unroll 1") for (;;) {
      if (threadIdx.x == WARP) ticket = atomicInc(counters->share, shares + blocks() - 1);
      meet<FRAGS_N>();
      const u32 share = kept(ticket);
      if (share >= shares) return;
      prepare_share(in, share);
      if (SPARE && share == 0)
        _Pragma("unroll 1") for (u32 i = threadIdx.x; i < chunks.places; i += FRAGS_N * WARP)
          undone[i] = i < head_places ? 0 : chunks.at_place(in.p, i);
      meet<FRAGS_N>();
      if (threadIdx.x == 0)
        asm volatile("red.release.gpu.global.inc.u32 [%0], %1;"
                     ::"l"(counters->head), "r"(top_of_head()) : "memory");
    }
  }

  template <class Kernel> DEVICE void prepare(Kernel& kernel, u32) const {
    const Inputs& in = kernel.in;
    const u32 top = chunks.count - head_chunks + blocks() * SPARE - 1;
    auto take = [&] { return in.lane == 0 ? atomicInc(counters->chunk, top) : 0; };
    u32 index = head_chunks + kept(take());
    for (Chunk chunk = chunks.at(in, index); index < chunks.count;) {
      const u32 ticket = take(), place = chunk.place;
      _Pragma("unroll 1") for (u32 first = 0; first < PASSES; first += PASSES_AT_ONCE) {
        Block values[PASSES_AT_ONCE];
        UNROLLED (u32 i = 0; i < PASSES_AT_ONCE; ++i) values[i] = chunk.read(in.p, first + i);
        UNROLLED (u32 i = 0; i < PASSES_AT_ONCE; ++i)
          chunk.write(in.p, first + i, operand_of(values[i]), operand);
      }
      chunk = chunks.at(in, index = head_chunks + kept(ticket));
      chunk.prefetch(in.p);
      head_done(kernel).wait(0), __syncwarp();  // `undone` is set up with the head
      if (in.lane == 0)
        asm volatile("red.release.gpu.global.add.u32 [%0], -1;" ::"l"(undone + place) : "memory");
    }
  }

  template <class Kernel> DEVICE void copy(Kernel& kernel) const {
    const Inputs& in = kernel.in;
    auto& ring = kernel.ring;
    u32 ready = 0;  // places
    kernel.scheduler.for_each_tile(in.p, [&](const Tile& tile) {
      const u32 first = SPARE ? chunks.first_place(tile) : 0;
      if (!ready) await_head(kernel), publish_global(), ready = head_places;
      _Pragma("unroll 1") for (u32 k_tile = in.k_tile0; k_tile < in.end_k_tile; ++k_tile) {
        while (SPARE && first + (k_tile - in.k_tile0) / CHUNK_K_TILES >= ready)
          ready += await_places(ready, in.lane);
        ring.await_drained();
        if (is_elected())
          kernel.loop.copy_activations(ring.current(), ring.barriers().filled, tile, k_tile);
        __syncwarp(), ring.advance();
      }
    });
  }

  // A low tile's weights would fill the memory's queues, and double the time that the head takes.
  template <class Kernel> DEVICE void pace_weights(Kernel& kernel, u32 k_tile) const {
    if (ROWS <= 64 && k_tile == kernel.in.k_tile0 + EARLY_K_TILES) head_done(kernel).wait(0);
  }

 private:
  DEVICE u32 blocks() const { return gridDim.x * gridDim.z; }
  DEVICE u32 top_of_head() const { return shares + blocks() - 1; }
  DEVICE u32 end_of(u32 share) const { return least((share + 1) * share_chunks, head_chunks); }

  // A warp keeps to one pass of every STRIDE-th chunk, and reads a chunk ahead.
  DEVICE void prepare_share(const Inputs& in, u32 share) const {
    constexpr u32 STRIDE = FRAGS_N / PASSES;
    const u32 pass = in.warp % PASSES, end = end_of(share);
    Chunk chunk;
    Block values;
    u32 next = share * share_chunks + in.warp / PASSES;
    _Pragma("unroll 1") for (bool has_values = false; has_values || next < end; next += STRIDE) {
      Chunk coming;
      Block coming_values;
      if (next < end) coming = chunks.at(in, next), coming_values = coming.read(in.p, pass);
      if (pass == 0 && next + FRAGS_N < end) chunks.at(in, next + FRAGS_N).prefetch(in.p);
      if (has_values) chunk.write(in.p, pass, operand_of(prologue(values)), operand);
      chunk = coming, values = coming_values, has_values = next < end;
    }
  }

  // One thread of each block watches the counter, and passes the news on through this barrier.
  template <class Kernel> DEVICE static Barrier& head_done(Kernel& kernel) {
    return kernel.memory.barriers[0].landed;
  }
  template <class Kernel> DEVICE void await_head(Kernel& kernel) const {
    if (kernel.lane == 0) {
      while (load_acquiring(counters->head) < shares) {}
      atomicInc(counters->head, top_of_head()), head_done(kernel).arrive();
    }
    __syncwarp();
  }

  // Waits until a place is done, and returns how many from that one on are.
  DEVICE u32 await_places(u32 first, u32 lane) const {
    const u32* own = undone + least(first + lane, chunks.places - 1);
    u32 unready;
    do unready = __ballot_sync(~0u, load_acquiring(own));
    while (unready & 1);
    __syncwarp(), publish_global();
    return __popc(~unready & (unready - 1));
  }
};
