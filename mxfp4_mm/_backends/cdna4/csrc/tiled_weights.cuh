// How a wave of the tiled kernel gets 32 columns by SLICE values of k as the bf16 unit's operands.
// The macro Layout names one of these. Past k and n they read zeros, as padding may be NaN.
#pragma once
#include "bf16_operands.cuh"

constexpr u32 SLICE = 64, SLICE_UNITS = SLICE * BF16_BYTES / sizeof(Words);

// For a product. A lane has half a block of both fragments, which goes straight to registers.
struct AlongK {
  struct Memory {};
  Vector<u32, 2> codes[2];
  u32 scales;

  static DEVICE u32 rows_of(u32 n, u32 k) { return n; }
  static DEVICE u32 columns_of(u32 n, u32 k) { return k; }
  // Where a unit of A's slice goes, so that it meets the same values of k.
  static DEVICE u32 place_of(u32 unit) { return unit % 2 * 4 + unit / 2; }

  DEVICE void load(const Problem& p, u32 pair, u32 k0, u32 lane) {
    const u32 frag_bytes = p.k * (FRAG_N / 2), pair_bytes = ceil_div(p.k, 256) * SCALE_TILE_BYTES;
    const u32 block = k0 / BLOCK + lane / 32, cell = block * FRAG_N + lane_row(lane);
    const u32 frags = k0 < p.k && pair * 2 * FRAG_N < p.n ? least(p.n / FRAG_N - 2 * pair, 2) : 0;
    const Buffer own{p.b + u64(pair) * 2 * frag_bytes, frags * frag_bytes};
    const u32 at = cell * sizeof(Words) + lane_block(lane) % 2 * sizeof(codes[0]);
    UNROLLED (u32 i = 0; i < 2; ++i)
      codes[i] = __builtin_amdgcn_raw_buffer_load_b64(own.range, at + i * frag_bytes, 0, CACHED);
    Buffer{p.scales + u64(pair) * pair_bytes, frags ? pair_bytes : 0}.read(
        scales, block / 8 * SCALE_TILE_BYTES + cell % WAVE * SCALE_ROW_STRIDE);
  }

  DEVICE auto decoded(Memory&, u32 pair, u32 k0, u32 lane) const {
    return [*this, k0](u32 fragment, u32 half) {
      const u32 byte = k0 / K_TILE % 2 * SCALE_K_STRIDE + fragment;
      return decode({{codes[fragment][half]}}, {scales >> 8 * byte})[0];
    };
  }
};

// For the input's gradient, whose weights have k rows. The sums run across their blocks, so a lane
// decodes a block to LDS, and a transposing read gives it back.
struct Transposed {
  struct Memory {
    Words units[SLICE][4];  // the xor keeps the lanes off each other's banks
    DEVICE Words& at(u32 row, u32 unit) { return units[row][unit ^ row / 2 % 4 ^ row / 8 % 2 * 2]; }
  };
  Words codes;
  u32 scales;

  static DEVICE u32 rows_of(u32 n, u32 k) { return k; }
  static DEVICE u32 columns_of(u32 n, u32 k) { return n; }
  static DEVICE u32 place_of(u32 unit) { return unit; }

  DEVICE void load(const Problem& p, u32 block, u32 k0, u32 lane) {
    const u32 frag_bytes = p.n * (FRAG_N / 2), pair_bytes = ceil_div(p.n, 256) * SCALE_TILE_BYTES;
    const u32 base = k0 + lane < p.k && block * BLOCK < p.n ? 0 : OUT_OF_RANGE;
    const u32 cell = block * FRAG_N + lane_row(lane);
    const u32 scale = block / 8 * SCALE_TILE_BYTES + cell % WAVE * SCALE_ROW_STRIDE;
    Buffer{p.b + u64(k0 / FRAG_N) * frag_bytes, SLICE / FRAG_N * frag_bytes}.read(
        codes, base + lane / FRAG_N * frag_bytes + cell * sizeof(Words));
    Buffer{p.scales + u64(k0 / (2 * FRAG_N)) * pair_bytes, 2 * pair_bytes}.read(
        scales, base + lane / (2 * FRAG_N) * pair_bytes + scale);
  }

  DEVICE auto decoded(Memory& memory, u32 block, u32 k0, u32 lane) const {
    const u32 byte = block / 4 % 2 * SCALE_K_STRIDE + lane / FRAG_N % 2;
    const Weights values = decode({codes}, {scales >> 8 * byte});
    UNROLLED (u32 unit = 0; unit < 4; ++unit) memory.at(lane, unit) = values[unit];
    // Sixteen lanes read four rows, and each receives a column.
    return [memory = &memory, lane](u32 fragment, u32 half) {
      typedef Vector<short, 4> Column;
      typedef __attribute__((address_space(3))) Column* InLds;
      Array<Column, 2> parts;
      UNROLLED (u32 i = 0; i < 2; ++i) {
        const u32 row = half * (SLICE / 2) + lane_block(lane) * 8 + i * 4 + lane_row(lane) / 4;
        Column* from = (Column*)&memory->at(row, fragment * 2 + lane % 4 / 2) + lane % 2;
        parts[i] = __builtin_amdgcn_ds_read_tr16_b64_v4i16((InLds)from);
      }
      return __builtin_bit_cast(Words, parts);
    };
  }
};
