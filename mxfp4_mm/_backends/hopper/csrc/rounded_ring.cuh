// The warpgroup kernel's ring of rounded k-tiles of A, in shared memory.
//
// wgmma reads A from there transposed: 16 bytes hold one value of k for the eight rows of a
// fragment. So stmatrix puts the values in the order in which codes decode, at no cost.
#pragma once
#include "wgmma.cuh"

template <u32 FRAGS, u32 STAGES> class RoundedRing {
  // Eight values of k make a core, and two cores an operand. With the gap, a store's rows lie on
  // different banks.
  static constexpr u32 UNIT = sizeof(Words), CORE_BYTES = 9 * UNIT;
  typedef char Fragment[K_TILE / 8 * CORE_BYTES];

 public:
  static constexpr u32 FRAGMENT_BYTES = sizeof(Fragment), STAGE_BYTES = FRAGS * FRAGMENT_BYTES;
  alignas(128) Fragment stages[STAGES][FRAGS];
  struct Barriers { Barrier filled, drained; } barriers[STAGES];

  // In a fragment, of one of the eight values in one of a row's 16-byte units.
  DEVICE static constexpr u32 place_of(u32 unit, u32 value) {
    const u32 block = unit / 4, operand = value / 2 % 2 * 4 + unit % 4;
    return (2 * operand + value % 2) * CORE_BYTES + (2 * block + value / 4) * UNIT;
  }

  DEVICE u32 start() const { return kept(units_of(address_of(stages))); }

  // These are of k-tile `k_tile + ahead`, which the callers keep within the same lap of the ring.
  DEVICE static Descriptor operand(u32 start, u32 k_tile, u32 ahead, u32 index) {
    const u32 stage = start + k_tile % STAGES * (STAGE_BYTES / UNIT);
    return describe_cores(stage, CORE_BYTES, FRAGMENT_BYTES) +
           (ahead * STAGE_BYTES + 2 * index * CORE_BYTES) / UNIT;
  }
  DEVICE Barriers& barriers_of(u32 k_tile, u32 ahead) {
    return (barriers + k_tile % STAGES)[ahead];
  }
  DEVICE static u32 parity_of(u32 k_tile) { return k_tile / STAGES % 2; }
};
