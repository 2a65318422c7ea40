// A warp's fragments of B, k-tile by k-tile. Two k-tiles at a time are on their way to shared
// memory. Loads to registers would not do, as ptxas makes a loop wait for all of those at once.
#pragma once
#include "barrier.cuh"
#include "operands.cuh"

// Fills the target with zeros, and reads nothing, unless operand 2 is below operand 3.
#define COPY_OR_CLEAR(kind, rest) \
  "{ .reg .pred past; setp.ge.u32 past, %2, %3; cp.async." kind " [%0], [%1], " rest "; }"

template <u32 RUNNING> DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(RUNNING) : "memory");
}

// FRAGS is one, or two that share their scale tiles, in either order.
template <u32 FRAGS> class FragmentStream {
  static constexpr u32 UNIT = sizeof(Words), BLOCK_BYTES = FRAG_N * UNIT;
  static constexpr u32 SCALES = FRAGS * B_K_TILE_BYTES, SLOT_BYTES = SCALES + SCALE_TILE_BYTES;

  // The codes are swizzled by block. Gaps between the blocks would make the copies slower.
  DEVICE static u32 place_of(u32 block, u32 row) {
    return block * BLOCK_BYTES + (row ^ (block % 2 + block / 2 * 4)) * UNIT;
  }

  // Each half of the warp copies a half of the k-tile: its two blocks, and their scales.
  const char *codes[FRAGS], *scales;
  u32 scale_step, own_k_tiles, codes_to, scales_to;
  u32 codes_at, scales_at;  // what this lane decodes
  const u64 codes_keep = gridDim.y > 1 ? AS_USUAL : BRIEFLY;  // any tiles below need them too

  DEVICE void copy(u32 k_tile, u32 slot) {
    UNROLLED (u32 i = 0; i < 2 * FRAGS; ++i) {
      const u32 frag = i / 2, block = i % 2, to = (codes_to ^ block * UNIT) + block * BLOCK_BYTES;
      asm volatile(COPY_OR_CLEAR("cg.shared.global.L2::cache_hint", "16, past, %4")
                   ::"r"(to + slot * SLOT_BYTES + frag * B_K_TILE_BYTES),
                     "l"(codes[frag] + (slot * B_K_TILE_BYTES + block * BLOCK_BYTES)),
                     "r"(k_tile), "r"(own_k_tiles), "l"(codes_keep) : "memory");
    }
    // By way of L1, as a scale tile serves two fragments and two k-tiles.
    asm volatile(COPY_OR_CLEAR("ca.shared.global", "8, past")
                 ::"r"(scales_to + slot * SLOT_BYTES), "l"(scales + slot * scale_step), "r"(k_tile),
                   "r"(own_k_tiles) : "memory");
    asm volatile("cp.async.commit_group;" ::: "memory");
    for (const char*& own : codes) own += slot * 2 * B_K_TILE_BYTES;
    scales += slot * SCALE_TILE_BYTES;
  }

 public:
  struct alignas(128) Memory { char slots[2][SLOT_BYTES]; };

  // Of `length` values of k, from `k_tile0` on. Fragments past the end of B repeat its last. This
  // starts only the first k-tile, so that it comes sooner.
  DEVICE FragmentStream(const Problem& p, u32 frag0, u32 k_tile0, u32 length, Memory& memory,
                        u32 lane) {
    const u32 half = lane / FRAG_N, slots = address_of(&memory), last = p.n / FRAG_N - 1;
    const u32 first = k_tile0 * B_K_TILE_BYTES + 2 * half * BLOCK_BYTES + lane % FRAG_N * UNIT;
    const u32 scale_pitch = ceil_div(p.k, 2 * K_TILE) * SCALE_TILE_BYTES;
    UNROLLED (u32 i = 0; i < FRAGS; ++i)
      codes[i] = p.b + u64(least(frag0 ^ i, last)) * (p.k * (FRAG_N / 2)) + first;
    scales = p.scales + u64(least(frag0, last) / 2) * scale_pitch +
             (k_tile0 / 2 * SCALE_TILE_BYTES + lane * 8);
    scale_step = k_tile0 % 2 * SCALE_TILE_BYTES;
    own_k_tiles = ceil_div(length - half * (K_TILE / 2), K_TILE);
    // If it can see a uniform part of its target, ptxas makes a hinted copy an illegal instruction.
    codes_to = kept(slots + place_of(2 * half, lane % FRAG_N), lane);
    scales_to = slots + SCALES + lane * 8;
    copy(0, 0);
    const u32 block = lane_block(lane), row = lane_row(lane) * LANE_COLUMNS;
    codes_at = slots + place_of(block, row);
    scales_at = slots + SCALES + (block * FRAG_N + row) * SCALE_ROW_STRIDE +
                k_tile0 % 2 * SCALE_K_STRIDE + frag0 % 2;
  }

  DEVICE void fill(u32 lane) {
    copy(1, 1);
    auto keep = [&](auto&... own) { ((own = kept(own, lane)), ...); };
    keep(own_k_tiles, scales_to, codes_at, scales_at);
  }

  // Until all but so many k-tiles have come.
  template <u32 RUNNING> DEVICE void await() const { await_copies<RUNNING>(), __syncwarp(); }

  // Fragment by fragment. `slot` is k_tile % 2. Past k the weights are zero.
  struct Fragment { Array<Words, LANE_COLUMNS> codes; ScalePair scales; };
  DEVICE Fragment take(u32 slot, u32 frag) const {
    const auto* bytes =
        &shared_at<unsigned char>((scales_at ^ slot * SCALE_K_STRIDE ^ frag) + slot * SLOT_BYTES);
    const ScalePair pair(bytes[0], bytes[SCALE_ROW_STRIDE]);
    Array<Words, LANE_COLUMNS> own;
    UNROLLED (u32 i = 0; i < LANE_COLUMNS; ++i)
      own[i] = shared_at<Words>((codes_at ^ i * UNIT) + slot * SLOT_BYTES + frag * B_K_TILE_BYTES);
    return {own, pair};
  }

  // Once the last fragment of a k-tile has been read.
  DEVICE void refill(u32 k_tile, u32 slot) { __syncwarp(), copy(k_tile + 2, slot); }

  DEVICE void finish() const { await_copies<0>(); }
};
