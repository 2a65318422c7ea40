// Who prepares A for the pipelined kernel. The macro Preparers names one of these.
#pragma once
#include "prepare.cuh"
#include "ring.cuh"

struct EarlierLaunch {
  static constexpr u32 WARPS = 0, SHARED_BYTES = 0;
  static constexpr bool FILL_RING = false;  // or else they write to scratch, for TMA to copy
  DEVICE void await(const Inputs&, const Tile&, u32) const {}
  template <class Kernel> DEVICE void prepare(Kernel&, u32) const {}
};

template <u32 WARPS> DEVICE void stage_among(const Prologue& prologue, u32 own_warp) {
  if (own_warp == 0) prologue.stage();
  if (!Prologue::IS_IDENTITY)
    asm volatile("barrier.sync %0, %1;" ::"n"(1 + GROUPS), "n"(WARPS * WARP) : "memory");
}

// For few rows, where a launch would cost more than preparing A again for every tile. A warp keeps
// to one fragment, and loads two k-tiles ahead.
struct EveryBlock {
  static constexpr u32 WARPS = FRAGS_M, SHARED_BYTES = Prologue::SHARED_BYTES;
  static constexpr bool FILL_RING = true;
  Prologue prologue;

  DEVICE void await(const Inputs&, const Tile&, u32) const {}
  template <class Kernel> DEVICE void prepare(Kernel& kernel, u32 own_warp) const {
    const Inputs& in = kernel.in;
    auto& ring = kernel.ring;
    // Adjacent lanes' rows are 4 apart, and so their swizzled units are in different banks.
    const u32 quarter = lane_block(in.lane);
    const u32 row = own_warp * FRAG_M + lane_row(in.lane) / 2 + lane_row(in.lane) % 2 * 4;
    bool is_staged = false;
    kernel.scheduler.for_each_tile(in.p, [&](const Tile& tile) {
      const u64 own_row = tile.row0 + least(row, tile.rows - 1);
      const Words* next = (const Words*)(in.p.a + own_row * in.p.a_pitch) + (in.k_tile0 * 16 + quarter);
      Block values[2];
      auto load = [&](Block& to, u32 k_tile) {
        if (k_tile >= in.end_k_tile) return;
        to = {next[0], next[4]};
        if (k_tile * K_TILE + K_TILE / 2 < in.p.k) to[2] = next[8], to[3] = next[12];
        next += 16;
      };
      load(values[0], in.k_tile0), load(values[1], in.k_tile0 + 1);
      if (!is_staged) stage_among<WARPS>(prologue, own_warp), is_staged = true;
      for (u32 k_tile = in.k_tile0;;)
        UNROLLED (u32 slot = 0; slot < 2; ++slot, ++k_tile) {
          if (k_tile >= in.end_k_tile) return;
          ring.await_drained();
          const Block items = operand_of(prologue.staged(values[slot]));
          UNROLLED (u32 i = 0; i < 4; ++i)
            ring.current().a[i / 2][row][swizzled(row, i % 2 * 4 + quarter)] = items[i];
          publish_shared(), __syncwarp();
          if (in.lane == 0) ring.barriers(ring.stage).filled.arrive();
          ring.advance(), load(values[slot], k_tile + 2);
        }
    });
  }
};

// The launch before has prepared only the head of A: the first k-tiles of the rows that are
// needed first. Two warps of each block prepare the rest while the others multiply.
//
// They take chunks by ticket, in the order of need, and never wait. So whichever blocks are running
// can finish all of A, and no block waits for one that has not started.
struct SpareWarps {
  static constexpr u32 WARPS = 2, SHARED_BYTES = Prologue::SHARED_BYTES;
  static constexpr bool FILL_RING = false;
  static constexpr u32 CHUNK_ROWS = 16, CHUNK_K_TILES = 2, FIRST_COUNT = 32;
  static constexpr u32 ROW_JOBS = CHUNK_K_TILES * K_TILE_JOBS, PASS_ROWS = WARP / ROW_JOBS;

  Words* operand;
  // The next ticket, and from FIRST_COUNT on the chunks done: [tile down][split][place along k].
  u32* counts;
  u32 band_chunks;  // down the rows that are in work at once
  u32 places, head_places, tickets;
  Prologue prologue;

  struct Chunk { u32 row0, job0, end_job, count_at; };

  DEVICE u32 count_at(u32 row0, u32 split, u32 place) const {
    return FIRST_COUNT + (row0 / ROWS * gridDim.z + split) * places + place;
  }

  DEVICE void await(const Inputs& in, const Tile& tile, u32 k_tile) const {
    const u32 own = k_tile - in.k_tile0, place = own / CHUNK_K_TILES;
    if (own % CHUNK_K_TILES || (place < head_places && tile.row0 < band_chunks * CHUNK_ROWS)) return;
    const u32* count = counts + count_at(tile.row0, blockIdx.z, place);
    for (u32 done = 0; done < ceil_div(tile.rows, CHUNK_ROWS);)
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(done) : "l"(count) : "memory");
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  // The order is by band, by place, by split and by row. Past the last ticket a chunk has no rows.
  DEVICE Chunk chunk_of(const Inputs& in, u32 ticket) const {
    if (ticket >= tickets) return {in.p.m};
    const u32 splits = gridDim.z, per_place = band_chunks * splits;
    const u32 index = ticket + head_places * per_place, band = index / (places * per_place);
    const u32 top = band * band_chunks, within = index - band * places * per_place;
    const u32 height = least(ceil_div(in.p.m, CHUNK_ROWS) - top, band_chunks);
    const u32 column = within / height, place = column / splits, split = column - place * splits;
    const u32 row0 = (top + within - column * height) * CHUNK_ROWS;
    const u32 k_tile0 = split * in.split_k_tiles;
    const u32 end_k_tile = least(k_tile0 + in.split_k_tiles, ceil_div(in.p.k, K_TILE));
    return {row0, (k_tile0 + place * CHUNK_K_TILES) * K_TILE_JOBS, end_k_tile * K_TILE_JOBS,
            count_at(row0, split, place)};
  }

  template <class Kernel> DEVICE void prepare(Kernel& kernel, u32 own_warp) const {
    if (!tickets) return;
    const Inputs& in = kernel.in;
    const Problem& p = in.p;
    const u32 lane = in.lane, jobs = ceil_div(p.k, K_TILE) * K_TILE_JOBS;
    auto take = [&] { return lane == 0 ? atomicAdd(counts, 1) : 0; };
    auto row_of = [&](const Chunk& of, u32 pass) { return of.row0 + pass * PASS_ROWS + lane / ROW_JOBS; };
    auto read = [&](const Chunk& of, u32 pass) {
      return read_job(p, row_of(of, pass), of.job0 + lane % ROW_JOBS);
    };
    auto prefetch = [&](const Chunk& of) {
      const u32 row = of.row0 + lane / 2, at = (of.job0 / K_TILE_JOBS + lane % 2) * K_TILE;
      UNROLLED (u32 half = 0; half < K_TILE; half += K_TILE / 2)
        if (row < p.m && at + half < p.k)
          asm volatile("prefetch.global.L2 [%0];"
                       ::"l"(p.a + u64(row) * p.a_pitch + (at + half) * BF16_BYTES));
    };

    const u32 first = take();
    stage_among<WARPS>(prologue, own_warp);
    Chunk chunk = chunk_of(in, kept(first));
    prefetch(chunk);
    Block values = read(chunk, 0);
    while (chunk.row0 < p.m) {
      const u32 ticket = take();
      Chunk coming;
      _Pragma("unroll 1") for (u32 pass = 0; pass < CHUNK_ROWS / PASS_ROWS; ++pass) {
        const Block now = prologue.staged(values);
        if (pass == 1) coming = chunk_of(in, kept(ticket)), prefetch(coming);
        const bool is_last = pass + 1 == CHUNK_ROWS / PASS_ROWS;
        values = read(is_last ? coming : chunk, is_last ? 0 : pass + 1);
        const Block items = operand_of(now);
        const u32 row = row_of(chunk, pass), job = chunk.job0 + lane % ROW_JOBS;
        if (row < p.m && job < chunk.end_job) write_job(operand + u64(row) * jobs * 4, job, items);
      }
      __syncwarp();
      if (lane == 0)
        asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(counts + chunk.count_at) : "memory");
      chunk = coming;
    }
  }
};
