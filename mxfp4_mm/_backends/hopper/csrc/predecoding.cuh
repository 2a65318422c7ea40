// How B becomes wgmma's operand in the predecoded kernel. A warp decodes a chunk at a time, which
// is one fragment of one k-tile.
//
// A lane of that kernel has one block of a k-tile of A, so here 16 bytes hold the same two values
// of each of the four blocks. Those are one byte of each block's codes.
#pragma once
#include "divisor.cuh"
#include "operands.cuh"
#include "progress.cuh"

// Half a k-tile of a fragment. A core is 16 bytes of each of 8 rows.
typedef Words Core[8];
struct DecodedHalf { Core cores[2][8]; };  // by rows, and along k

// A lane has half a k-tile of one row.
class Codes {
  uint2 words[4];  // of each block
  u32 scales[4];

  struct Source {
    const char *codes, *scales;
    DEVICE Source(const Problem& p, u32 frag, u32 k_tile) {
      const u64 scale_tile = u64(frag / 2) * ceil_div(p.k, 2 * K_TILE) + k_tile / 2;
      codes = p.b + u64(frag) * (p.k * (FRAG_N / 2)) + k_tile * B_K_TILE_BYTES;
      scales = p.scales + scale_tile * SCALE_TILE_BYTES + k_tile % 2 * SCALE_K_STRIDE + frag % 2;
    }
  };

 public:
  DEVICE static void prefetch(const Problem& p, u32 frag, u32 k_tile, u32 lane) {
    const Source from(p, frag, k_tile);
    const u32 lines = k_tile < p.k / K_TILE ? 8 : 4;  // of codes; the scales have two
    const char* first = lane < 2 ? from.scales : from.codes - 2 * LINE_BYTES;
    if (lane < 2 + lines) prefetch_line(first + lane * LINE_BYTES);
  }

  // Of a fragment's columns, wgmma gives a lane two adjacent ones, and those that are 8 further. So
  // the rows are taken in an order that makes those four adjacent. Past k the weights are zero.
  DEVICE static Codes read(const Problem& p, u32 frag, u32 k_tile, u32 lane) {
    const Source from(p, frag, k_tile);
    const u32 row = lane % 2 + lane / 8 % 2 * 2 + lane % 8 / 2 * 4;
    const uint2* codes = (const uint2*)from.codes + (2 * row + lane / FRAG_N);
    const auto* scales = (const unsigned char*)from.scales + row * SCALE_ROW_STRIDE;
    Codes own = {};
    UNROLLED (u32 block = 0; block < 4; ++block)
      if (block < 2 || k_tile < p.k / K_TILE) {
        own.words[block] = codes[2 * block * FRAG_N];
        own.scales[block] = scales[block * FRAG_N * SCALE_ROW_STRIDE];
      }
    return own;
  }

  // `to` is for the first half of the k-tile, and that for the second is `pitch` further.
  DEVICE void decode(DecodedHalf* to, u32 pitch, u32 lane) const {
    Core* const own = (Core*)(to[lane / FRAG_N * pitch].cores[lane / 8 % 2][0] + lane % 8);
    u32 factors[4], all_scales = 0;
    UNROLLED (u32 block = 0; block < 4; ++block)
      factors[block] = first_factor(scales[block]), all_scales |= scales[block] << 8 * block;
    UNROLLED (u32 i = 0; i < 4; ++i) {
      Words units[2];
      UNROLLED (u32 block = 0; block < 4; ++block) {
        // Odd codes trade places with even ones, so that those which decode together are adjacent.
        const u32 word = i / 2 ? words[block].y : words[block].x;
        const u32 traded = word ^ ((word >> 12 ^ word) & 0xF0F0) * 0x1001;
        const auto pairs = decode_pairs(traded, i % 2, factors[block]);
        UNROLLED (u32 j = 0; j < 2; ++j) units[j].word[block] = pairs[j];
      }
      UNROLLED (u32 j = 0; j < 2; ++j) *own[i / 2 * 4 + 2 * j + i % 2] = units[j];
    }
    // A scale above DIRECT_SCALE is rare, and so is dealt with in a way that takes few registers.
    const u32 carried = (all_scales & 0x7F7F7F7F) + (255 - DIRECT_SCALE) * 0x01010101;
    if (carried & all_scales & 0x80808080)
      _Pragma("unroll 1") for (u32 i = 0; i < 32; ++i) {
        u32& pair = own[i / 4]->word[i % 4];
        pair = times(pair, second_factor(all_scales >> i % 4 * 8 & 0xFF));
      }
  }
};

// Spare warps of all blocks decode B into scratch, as [half a k-tile][fragment]. A place is one
// k-tile of each split of k. The head comes last, as only later tiles read that from there.
struct Predecoding {
  static constexpr u32 WARPS = 2;  // of each block

  DecodedHalf* scratch;
  Progress* progress;
  u32 split_k_tiles, head;  // the second, those that a block decodes itself for its first tile
  u32 places, lists;
  Divisor frags, splits;

  DEVICE DecodedHalf* at(u32 half_k_tile, u32 frag) const {
    return scratch + (u64(half_k_tile) * frags + frag);
  }

  // Between them, the warps fetch the start of every list while they learn which is whose.
  DEVICE void prefetch(const Problem& p, u32 own_warp, u32 lane) const {
    const u32 list = (blockIdx.x * gridDim.z + blockIdx.z) * WARPS + own_warp;
    const Chunk first = chunk_at(p, list);
    if (list < lists) Codes::prefetch(p, first.frag, first.k_tile, lane);
    if (lane == 0) progress->prefetch();
  }

  // A chunk is reported while the next one's codes are on their way.
  DEVICE void run(const Problem& p) const {
    _Pragma("unroll 1") for (u32 index, last = places;; index += lists) {
      const u32 lane = own_lane();
      if (last == places) {  // between two lists
        index = kept(lane == 0 ? progress->take_ticket(lists, WARPS) : 0);
        if (index >= lists) return;
      }
      const Chunk chunk = chunk_at(p, index);
      const Codes codes = Codes::read(p, chunk.frag, chunk.k_tile, lane);
      __syncwarp();
      if (lane == 0 && last < places) progress->report(last);
      last = least(chunk.place, places);
      if (chunk.exists) codes.decode(at(2 * chunk.k_tile, chunk.frag), frags, lane);
    }
  }

  // Returns how many places are done, once that is as many as are needed.
  DEVICE u32 await(u32 ready, u32 needed, u32 lane) const {
    while (ready < needed)
      ready += progress->await(least(ready + lane, places - 1), frags * splits);
    return ready;
  }

 private:
  struct Chunk {
    u32 frag, k_tile, place;
    bool exists;  // if not it can be read, but `decode` must not meet another warp at those bytes
  };

  // The last split may be shorter than the others, but its chunks are all counted.
  DEVICE Chunk chunk_at(const Problem& p, u32 index) const {
    const u32 column = index / frags, place = column / splits, split = column - place * splits;
    const u32 k_tile = split * split_k_tiles + least(place + head, place + head - split_k_tiles);
    const u32 last = (p.k - 1) / K_TILE;
    return {index - column * frags, least(k_tile, last), place, place < places && k_tile <= last};
  }
};
