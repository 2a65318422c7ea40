// How A is prepared for the pipelined kernel: written to scratch once, as wgmma's operand.
#pragma once
#include "operands.cuh"
#include "prologues.cuh"

// A job is one lane's quarter of a k-tile. Past k, A reads as zero.
constexpr u32 K_TILE_JOBS = 4;
DEVICE Block read_job(const Problem& p, u64 row, u32 job) {
  const u32 k_tile = job / K_TILE_JOBS;
  const Words* first = (const Words*)(p.a + row * p.a_pitch) + (k_tile * 16 + job % K_TILE_JOBS);
  Block values = {};
  UNROLLED (u32 block = 0; block < 4; ++block)
    if (row < p.m && k_tile * K_TILE + block * BLOCK < p.k) values[block] = first[block * 4];
  return values;
}

// In scratch a k-tile is [item of the operand][quarter], so that four lanes write adjacent bytes.
template <u32 ITEMS>
DEVICE void write_job(Words* row, u32 job, const Array<Words, ITEMS>& operand) {
  UNROLLED (u32 i = 0; i < ITEMS; ++i)
    row[(job / K_TILE_JOBS * ITEMS + i) * K_TILE_JOBS + job % K_TILE_JOBS] = operand[i];
}
