// The k-tiles of A that one warp of the skinny kernel needs, in a ring of slots in shared memory.
// A slot holds ROWS items, each one k-tile of one row. So with fewer than FRAG_M rows, one pass of
// rounding serves several steps. If the ring has a slot for every pass, later tiles round nothing.
#pragma once
#include "barrier.cuh"
#include "operands.cuh"
#include "prologues.cuh"

constexpr u32 FRAGS_M = ROWS / FRAG_M;
constexpr u32 QUARTER_UNITS = 33;  // of 16 bytes: a unit for each lane, and one to change banks

struct OwnActivations {
  typedef Words Slot[FRAGS_M][4][QUARTER_UNITS];  // [fragment][quarter][item, block]

  const Problem& p;
  const Scheduler& scheduler;
  const Prologue& prologue;
  Slot* const ring;
  const u32 slots, steps, tiles;  // the steps are those of one tile
  const u32 lane = threadIdx.x % WARP;
  const u32 row_bits = FRAGS_M > 1 ? 3 : 32 - __clz(scheduler.rows - 1);  // of an item's number
  const u32 row = lane_row(lane) & ((1 << row_bits) - 1);
  const u32 passes = ceil_div(steps << row_bits, FRAG_M), used = passes <= slots ? passes : 2;
  const u32 first_unit = kept(address_of(&ring[0][0][0][row * 4 + lane_block(lane)]), lane);
  u32 unrounded = passes <= slots ? passes : passes * tiles;
  u32 slot = used - 1;

  DEVICE Words& own_quarter(u32 in_slot, u32 f, u32 block) const {
    return ring[in_slot][f][lane % 4][lane_row(lane) * 4 + block];
  }

  // Starts the copy of a pass's items. What lies past the rows or past k reads as zero.
  DEVICE void fetch(u32 pass, u32 into) const {
    const u32 step = (pass * FRAG_M + lane_row(lane)) >> row_bits;
    const u32 k0 = (step * WARPS + threadIdx.x / WARP) * K_TILE;
    UNROLLED (u32 f = 0; f < FRAGS_M; ++f) {
      const u32 own = f * FRAG_M + row, left = own < scheduler.rows && k0 < p.k ? p.k - k0 : 0;
      const Words* from = (const Words*)scheduler.row_of_a(p, left ? own : 0) + lane % 4;
      UNROLLED (u32 block = 0; block < 4; ++block) {
        const u32 half = block / 2 * 2;
        const bool inside = half * BLOCK < left;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     ::"r"(address_of(&own_quarter(into, f, block))),
                       "l"(from + (inside ? k0 / 8 + half * 4 : 0) + block % 2 * 4),
                       "r"(inside ? 16 : 0) : "memory");
      }
    }
  }

  DEVICE u32 after(u32 which) const { return which + 1 == used ? 0 : which + 1; }

  DEVICE void round(u32 pass) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    if (--unrounded) fetch(pass + 1 == passes ? 0 : pass + 1, after(slot));
    _Pragma("unroll 1") for (u32 f = 0; f < FRAGS_M; ++f) {
      Block values;
      UNROLLED (u32 block = 0; block < 4; ++block) values[block] = own_quarter(slot, f, block);
      const Block items = operand_of(prologue.staged(values));
      UNROLLED (u32 block = 0; block < 4; ++block)
        own_quarter(slot, f, block) = {items[0].word[block], items[1].word[block],
                                       items[2].word[block], items[3].word[block]};
    }
    __syncwarp();
  }

  // For each step in turn: the four quarters of this lane's block, in each fragment of A.
  DEVICE Array<Block, FRAGS_M> operands(u32 step) {
    const u32 item = step << row_bits;
    if (item % FRAG_M == 0) {
      slot = after(slot);
      if (unrounded) round(item / FRAG_M);
    }
    const u32 at = first_unit + slot * u32(sizeof(Slot)) + item % FRAG_M * u32(sizeof(Block));
    const Slot& from = *(const Slot*)__cvta_shared_to_generic(at);
    Array<Block, FRAGS_M> out;
    UNROLLED (u32 i = 0; i < FRAGS_M * 4; ++i) out[i / 4][i % 4] = from[i / 4][i % 4][0];
    return out;
  }
};
