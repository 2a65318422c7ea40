// The chip's instructions, as the kernels use them.
#pragma once
#include "mxfp4.cuh"

// The weights are the matrix instructions' first operand, so a fragment of A has only FRAG_M rows.
// A lane holds one block of one of them, and the same block of LANE_COLUMNS rows of B.
constexpr u32 WARP = 32, FRAG_M = 8, LANE_COLUMNS = 2;
constexpr u32 GROUP_WARPS = 4, GROUP_THREADS = GROUP_WARPS * WARP;  // which run a wgmma together
DEVICE u32 lane_row(u32 lane) { return lane / 4; }
DEVICE u32 lane_block(u32 lane) { return lane % 4; }
// Read anew, or ptxas spills what all kinds of warp share, or what it has taken out of a loop.
DEVICE u32 own_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}
DEVICE u32 warp_index() { return __shfl_sync(~0u, threadIdx.x / WARP, 0); }
// Through a shuffle, or ptxas would work the value out again wherever it is used.
DEVICE u32 kept(u32 value, u32 lane = 0) { return __shfl_sync(~0u, value, lane); }
// True in one lane. Unlike a test of the lane's number, this lets ptxas keep to uniform registers.
DEVICE bool is_elected() {
  u32 is_elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, -1; selp.u32 %0, 1, 0, one; }"
               : "=r"(is_elected));
  return is_elected;
}
DEVICE void keep_order() { asm volatile("" ::: "memory"); }

// Barriers for warps that may be at different places in the code. Number 0 is the whole block's.
DEVICE void meet_all() { asm volatile("barrier.sync 0;" ::: "memory"); }
template <u32 WARP_COUNT, u32 NUMBER> DEVICE void meet_at() {
  asm volatile("barrier.sync %0, %1;" ::"n"(NUMBER), "n"(WARP_COUNT * WARP) : "memory");
}
// For so many whole groups, of which some wait and the others only arrive.
template <u32 GROUPS> DEVICE void wait_at(u32 number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(GROUPS * GROUP_THREADS) : "memory");
}
template <u32 GROUPS> DEVICE void arrive_at(u32 number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(GROUPS * GROUP_THREADS) : "memory");
}

// What a block that has a multiprocessor to itself can share out, over one thread of each group.
DEVICE constexpr u32 all_registers(u32 warps) { return 512 - 512 % (8 * (warps / GROUP_WARPS)); }

// Whole groups of warps call these, with the registers that each thread is to have.
template <u32 REGISTERS> DEVICE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <u32 REGISTERS> DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Every kernel may start while the one before it is still running. Until it has waited for that
// one, it must write nothing, and read nothing that that one may write, weights included.
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// The hardware's codes for how soon L2 may drop what a copy reads.
enum Keep : u64 { AS_USUAL = 0x1000000000000000, BRIEFLY = 0x12F0000000000000 };

// Predicated by hand, or the compiler works each address out again under its condition.
#define IF_BELOW(x, y, instruction) \
  "{ .reg .pred below; setp.lt.u32 below, %" #x ", %" #y "; @below " instruction "; }"

// Arithmetic on two bf16 values at once. The sign of a larger or smaller is the xor of both signs.
#define PAIRWISE(name, instruction)                                 \
  DEVICE u32 name(u32 x, u32 y) {                                   \
    asm(instruction ".bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));      \
    return x;                                                       \
  }
PAIRWISE(times, "mul.rn")
PAIRWISE(plus, "add.rn")
PAIRWISE(minus, "sub.rn")
PAIRWISE(larger, "max.NaN.xorsign.abs")
PAIRWISE(smaller, "min.xorsign.abs")
DEVICE constexpr u32 power_of_two(int exponent) { return both((127 + exponent) << FRACTION_BITS); }

// One half in both. Those instructions select it for nothing, if it is written this way.
DEVICE u32 both_of(u32 pair, u32 half) {
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

DEVICE u32 to_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE float half_of(u32 pair, u32 half) {
  return __uint_as_float(half ? pair & 0xFFFF0000 : pair << 16);
}

// Writes four matrices of 8 x 8 values to shared memory, transposed. A lane has two adjacent values
// of each, and names the place of one of their columns.
DEVICE void store_transposed(u32 to, const Words& pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(to), "r"(pairs.word[0]), "r"(pairs.word[1]), "r"(pairs.word[2]),
                 "r"(pairs.word[3]) : "memory");
}

// And reads them.
DEVICE Words load_transposed(u32 from) {
  Words pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs.word[0]), "=r"(pairs.word[1]), "=r"(pairs.word[2]), "=r"(pairs.word[3])
               : "r"(from) : "memory");
  return pairs;
}

DEVICE void mma(Sums& sums, const Words& first, u32 second_low, u32 second_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.item[0]), "+f"(sums.item[1]), "+f"(sums.item[2]), "+f"(sums.item[3])
      : "r"(first.word[0]), "r"(first.word[1]), "r"(first.word[2]), "r"(first.word[3]),
        "r"(second_low), "r"(second_high));
}
