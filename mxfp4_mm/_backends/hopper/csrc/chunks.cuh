// A in chunks, which are numbered in the order in which the pipelined kernel needs them.
//
// A band is the rows that are in work at once, and a place is CHUNK_K_TILES along each split of k.
// The order is by band, by place, by split and by row. A warp takes a chunk in PASSES.
#pragma once
#include "prefetch.cuh"
#include "prepare.cuh"
#include "ring.cuh"

constexpr u32 CHUNK_ROWS = 16, CHUNK_K_TILES = 2;
constexpr u32 ROW_JOBS = CHUNK_K_TILES * K_TILE_JOBS;
constexpr u32 PASS_ROWS = WARP / ROW_JOBS, PASSES = CHUNK_ROWS / PASS_ROWS;
static_assert(PASSES == K_TILE_JOBS);

// A lane's part of a chunk. Rows past A repeat its last, and k-tiles past a split repeat that one's
// last: to write the same bytes twice is quicker than to mask them.
struct Chunk {
  u32 row0, k_tile, quarter;
  u32 place;  // counted through all bands

  DEVICE u64 row(const Problem& p, u32 pass) const {
    return least(row0 + pass * PASS_ROWS, p.m - 1);
  }
  DEVICE const Words* values(const Problem& p, u32 pass) const {
    return (const Words*)(p.a + k_tile * A_K_TILE_BYTES + row(p, pass) * p.a_pitch);
  }
  DEVICE bool is_whole(const Problem& p) const { return k_tile < p.k / K_TILE; }

  DEVICE Block read(const Problem& p, u32 pass) const {
    const Words* first = values(p, pass) + quarter;
    Block own = {first[0], first[4]};
    if (is_whole(p)) own[2] = first[8], own[3] = first[12];
    return own;
  }
  DEVICE void write(const Problem& p, u32 pass, const Block& items, Words* operand) const {
    const u32 pitch = ceil_div(p.k, K_TILE) * K_TILE_JOBS * 4;
    write_job(operand + row(p, pass) * pitch, k_tile * K_TILE_JOBS + quarter, items);
  }
  // Each quarter of the lanes takes one of the passes.
  DEVICE void prefetch(const Problem& p) const {
    prefetch_line(values(p, quarter));
    if (is_whole(p)) prefetch_line(values(p, quarter) + 8);
  }
};

struct Chunks {
  u32 band_rows, band_places, places, count;

  // Of one place and one split.
  DEVICE u32 down(const Problem& p, u32 band) const {
    return ceil_div(least(p.m - band * band_rows, band_rows), CHUNK_ROWS);
  }
  DEVICE u32 at_place(const Problem& p, u32 place) const {
    return gridDim.z * down(p, place / band_places);
  }
  DEVICE u32 first_place(const Tile& tile) const {
    return (tile.row0 + tile.rows - 1) / band_rows * band_places;
  }

  DEVICE Chunk at(const Inputs& in, u32 index) const {
    index = least(index, count - 1);
    const u32 splits = gridDim.z, per_band = band_places * splits * (band_rows / CHUNK_ROWS);
    const u32 band = index < per_band ? 0 : index / per_band, within = index - band * per_band;
    const u32 height = down(in.p, band), column = within / height;
    const u32 place = splits == 1 ? column : column / splits;
    const u32 k_tile0 = (column - place * splits) * in.split_k_tiles;
    const u32 last = least(k_tile0 + in.split_k_tiles, ceil_div(in.p.k, K_TILE)) - 1;
    const u32 k_tile = k_tile0 + place * CHUNK_K_TILES + in.lane % ROW_JOBS / K_TILE_JOBS;
    const u32 row = band * band_rows + (within - column * height) * CHUNK_ROWS + in.lane / ROW_JOBS;
    return {row, least(k_tile, last), in.lane % K_TILE_JOBS, band * band_places + place};
  }
};
