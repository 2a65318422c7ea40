// For many rows, all blocks of the pipelined kernel prepare A together, once, into scratch. The
// spare warps of each do so while the others multiply. That takes a few microseconds to get going,
// so a block's first stages, its head, come from A itself. The warps that multiply prepare those.
#pragma once
#include "chunks.cuh"
#include "preparers.cuh"
#include "progress.cuh"

// Starts a tile's first k-tiles of A on their way to L2, a line for each thread. The blocks along a
// row of tiles share that work.
template <u32 MOST> DEVICE void prefetch_head(const Problem& p, const Tile& tile, u32 k_tile0,
                                              u32 k_tiles) {
  const u32 line = tile.frag0 / FRAGS_N + threadIdx.x * ceil_div(p.n, COLUMNS);
  const u32 row = line / (2 * MOST), half = line % (2 * MOST);
  const u32 k = k_tile0 * K_TILE + half * (K_TILE / 2);
  if (row < tile.rows && half < 2 * k_tiles && k < p.k)
    prefetch_line(p.a + u64(tile.row0 + row) * p.a_pitch + k * BF16_BYTES);
}

// A chunk has up to MOST_BATCHES, and a head up to LONGEST_HEAD k-tiles.
template <u32 MOST_BATCHES, u32 LONGEST_HEAD> struct AllBlocks : EarlierLaunch {
  static constexpr u32 SPARE_WARPS = BATCH_ROWS / FRAG_M, SHARED_BYTES = Prologue::SHARED_BYTES;
  static constexpr u32 REGISTERS = GROUPS == 2 && !LENDS_STAGE ? 40 : 32;
  static constexpr u32 SPARE_REGISTERS = GROUPS > 2 ? 64 : LENDS_STAGE ? 96 : 104;
  typedef Map Source;
  struct Memory { u32 list, places[2]; };

  Words* operand;
  Progress* progress;
  Chunks chunks;
  u32 lists;
  Prologue prologue;

  DEVICE void prefetch(const Source& source) const { source.prefetch(), progress->prefetch(); }

  // TMA can start only once its map has come from memory, so a long head is fetched meanwhile.
  template <class Kernel> DEVICE void foresee(Kernel& kernel) const {
    const Inputs& in = kernel.in;
    if (LONGEST_HEAD > 1)
      prefetch_head<LONGEST_HEAD>(in.p, kernel.scheduler.foreseen(in.p), in.k_tile0, chunks.head);
  }

  template <class Kernel> DEVICE void start(Kernel& kernel) const {
    if (!Prologue::IS_IDENTITY) meet_at_prologue();
    static_assert(LONGEST_HEAD * sizeof(kernel.memory.ring[0]) <= sizeof(kernel.memory.ring));
    u32 f = kernel.warp;
    _Pragma("unroll 1") for (u32 stage = 0; stage < head_of(kernel.in); ++stage, f -= FRAGS_M) {
      kernel.memory.barriers[stage].landed.wait(0);
      _Pragma("unroll 1") for (; f < FRAGS_M; f += FRAGS_N)
        prepare_in_place(prologue, kernel.memory.ring[stage].a, f, kernel.lane);
    }
    publish_shared(), meet<FRAGS_N>();
  }

  template <class Kernel> DEVICE void prepare(Kernel& kernel, u32 own_warp) const {
    const Inputs& in = kernel.in;
    const Problem& p = in.p;
    Memory& memory = kernel.memory.of_preparers;
    const u32 lane = own_lane();
    const u32 row = own_warp * FRAG_M + lane_row(lane), quarter = lane_block(lane);
    const bool has_two = MOST_BATCHES > 1 && chunks.rows > BATCH_ROWS;
    auto at = [&](u32 index) { return chunks.at(in, least(index, chunks.count - 1)); };
    auto prefetch = [&](const Chunk& chunk) {
      chunk.row_at(p, row + (has_two && quarter > 1) * BATCH_ROWS).prefetch(p, quarter);
    };
    auto prepare_chunk = [&](const Chunk& chunk, const Chunk& next) {
      const Chunk first = chunk.row_at(p, row), second = chunk.row_at(p, row + BATCH_ROWS);
      Block values[2] = {first.read(p, quarter)};
      if (has_two) values[1] = second.read(p, quarter);
      prefetch(next), first.write(p, quarter, operand_of(prologue.staged(values[0])), operand);
      if (has_two) second.write(p, quarter, operand_of(prologue.staged(values[1])), operand);
    };
    // Between them, the blocks fetch the start of every list while they learn which is whose.
    if (const u32 list = blockIdx.x * gridDim.z + blockIdx.z; list < lists) prefetch(at(list));
    await_previous_kernel(), let_next_kernel_start();
    if (!Prologue::IS_IDENTITY) prologue.stage(own_warp, SPARE_WARPS), meet_at_prologue();
    _Pragma("unroll 1") for (u32 index; meet_counter(), (index = memory.list) < lists;)
      _Pragma("unroll 1") do {
        // To find a chunk takes as long as to round it, so each lane finds that of one step.
        const Chunk found = at(index + lane * lists);
        Chunk chunk = found.of_lane(0);
        u32 step = 0;
        _Pragma("unroll 1") do {
          const Chunk next = found.of_lane(step + 1);
          prepare_chunk(chunk, next), chunk = next;
          if (own_warp * WARP + lane == step) memory.places[step % 2] = found.place;
          meet_counter();
        } while ((index += lists) < chunks.count && ++step < FOUND_STEPS);
      } while (index < chunks.count);
  }

  // The spare warps have no time to wait for a report.
  DEVICE void count(Memory& memory, u32 lane) const {
    _Pragma("unroll 1") for (;;) {
      u32 index = 0;
      if (lane == 0) index = memory.list = progress->take_ticket(lists);
      meet_counter();
      if ((index = kept(index)) >= lists) return;
      _Pragma("unroll 1") for (u32 step = 0; index < chunks.count; ++step, index += lists) {
        meet_counter();
        if (lane == 0) progress->report(memory.places[step % 2]);
      }
    }
  }

  template <class Kernel> DEVICE void copy(Kernel& kernel) const {
    const Inputs& in = kernel.in;
    auto& ring = kernel.ring;
    const Tile first = kernel.scheduler.foreseen(in.p);
    const u32 head = head_of(in);
    _Pragma("unroll 1") for (u32 i = 0; i < head; ++i) {
      if (auto& own = ring.barriers(); is_elected()) {
        in.copy_rows(kernel.source, ring.current().a, own.landed, first, in.k_tile0 + i);
        own.filled.arrive();
      }
      __syncwarp(), ring.advance();
    }
    u32 ready = 0;  // places
    bool is_first = true;
    kernel.scheduler.for_each_tile(in.p, [&](const Tile& tile) {
      const u32 before = chunks.places_before(in, tile);
      _Pragma("unroll 1") for (u32 i = is_first * head; i < in.end_k_tile - in.k_tile0; ++i) {
        const u32 needed = is_first ? i + 1 - head : max(before + i + 1, in.split_k_tiles);
        while (ready < needed) ready += await_places(ready, in.lane);
        ring.await_drained();
        Barrier& filled = ring.barriers().filled;
        if (is_elected()) in.copy_rows(in.a, ring.current().a, filled, tile, in.k_tile0 + i);
        __syncwarp(), ring.advance();
      }
      is_first = false;
    });
    while (ready < chunks.places) ready += await_places(ready, in.lane);
    progress->leave(chunks.places, in.lane);
  }

 private:
  static constexpr u32 FOUND_STEPS = WARP - 2;  // even, and each needs the next one's chunk

  DEVICE u32 head_of(const Inputs& in) const {  // the last split may be shorter
    return LONGEST_HEAD == 1 ? 1 : least(chunks.head, in.end_k_tile - in.k_tile0);
  }
  DEVICE static void meet_counter() { meet<SPARE_WARPS + 1, 1>(); }
  DEVICE static void meet_at_prologue() { meet<FRAGS_N + SPARE_WARPS, 2>(); }

  DEVICE u32 await_places(u32 first, u32 lane) const {
    const u32 place = least(first + lane, chunks.places - 1);
    return progress->await(place, chunks.splits * chunks.down_at(place));
  }
};
