// A in chunks, which are numbered in the order in which the pipelined kernel needs them.
//
// A chunk is one or two batches of rows, in one k-tile. A band is the rows that are in work at
// once, and a place is one k-tile of each split of k, in one band. The order is by band, by place,
// by split and by row.
//
// The first band has its head last, as only a block's later tiles read that from scratch.
#pragma once
#include "prefetch.cuh"
#include "prepare.cuh"
#include "ring.cuh"

constexpr u32 BATCH_ROWS = 32;

// A is read once, so L2 had better keep what is made of it.
DEVICE Words read_once(const Words* from) {
  Words own;
  asm volatile("ld.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(own.word[0]), "=r"(own.word[1]), "=r"(own.word[2]), "=r"(own.word[3])
               : "l"(from), "l"((u64)BRIEFLY));
  return own;
}

// A chunk, or one row of it.
struct Chunk {
  u32 row, k_tile;
  u32 place;  // counted through all bands

  // The row and the k-tile of the chunk that another lane has.
  DEVICE Chunk of_lane(u32 lane) const { return {kept(row, lane), kept(k_tile, lane), place}; }

  // Rows past A repeat its last: to write the same bytes twice is quicker than to mask them.
  DEVICE Chunk row_at(const Problem& p, u32 own) const {
    return {least(row + own, p.m - 1), k_tile, place};
  }

  DEVICE const Words* values(const Problem& p) const {
    return (const Words*)(p.a + u64(row) * p.a_pitch + k_tile * A_K_TILE_BYTES);
  }
  DEVICE bool is_whole(const Problem& p) const { return k_tile < p.k / K_TILE; }

  DEVICE void prefetch(const Problem& p, u32 quarter) const {
    prefetch_line(values(p) + (is_whole(p) ? quarter % 2 * 8 : 0));
  }
  DEVICE Block read(const Problem& p, u32 quarter) const {
    const Words* first = values(p) + quarter;
    Block own = {read_once(first), read_once(first + 4)};
    if (is_whole(p)) own[2] = read_once(first + 8), own[3] = read_once(first + 12);
    return own;
  }
  DEVICE void write(const Problem& p, u32 quarter, const Block& items, Words* operand) const {
    const u32 pitch = ceil_div(p.k, K_TILE) * K_TILE_JOBS * 4;
    write_job(operand + u64(row) * pitch + k_tile * K_TILE_JOBS * 4, quarter, items);
  }
};

struct Chunks {
  u32 rows, count, places;  // the first, of one chunk
  u32 head;  // the first k-tiles of a split, which a block prepares itself for its first tile
  u32 whole_places;  // those of the bands that have all their rows
  Divisor band_rows, band_chunks, splits;
  Divisor down, last_down;  // chunks, at one place in one split: of such a band, and of a lower one

  DEVICE Divisor down_at(u32 place) const {
    const Divisor whole = down, last = last_down;  // copies, or the choice would be of an address
    return place < whole_places ? whole : last;
  }
  DEVICE u32 places_before(const Inputs& in, const Tile& tile) const {
    return (tile.row0 + tile.rows - 1) / band_rows * in.split_k_tiles;
  }

  // k-tiles past A repeat its last too.
  DEVICE Chunk at(const Inputs& in, u32 index) const {
    const u32 k_tiles = in.split_k_tiles;
    const u32 band = index / band_chunks, within = index - band * band_chunks;
    const Divisor height = down_at(band * k_tiles);
    const u32 column = within / height, place = column / splits;
    const u32 row = band * band_rows + (within - column * height) * rows;
    const u32 shifted = place + (band == 0) * head, split = column - place * splits;
    const u32 k_tile = split * k_tiles + least(shifted, shifted - k_tiles);
    return {row, least(k_tile, (in.p.k - 1) / K_TILE), band * k_tiles + place};
  }
};
