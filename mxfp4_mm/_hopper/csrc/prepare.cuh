// The launch before the pipelined kernel: it writes A to scratch once, as wgmma's operand.
#pragma once
#include "rounding.cuh"

DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// This kernel is launched early too, which takes the host less time. It waits first, as the next
// kernel reads B at once.
DEVICE void let_next_kernel_start() {
  await_previous_kernel();
  asm volatile("griddepcontrol.launch_dependents;");
}

// A job is one lane's quarter of a step. Past k, A reads as zero.
constexpr u32 STEP_JOBS = 4;
DEVICE Block read_job(const Problem& p, size_t row, u32 job) {
  const u32 step = job / STEP_JOBS;
  const Words* first = (const Words*)(p.a + row * p.a_pitch) + (step * 16 + job % STEP_JOBS);
  Block values = {};
  UNROLLED (u32 block = 0; block < 4; ++block)
    if (row < p.m && step * STEP + block * BLOCK < p.k) values[block] = first[block * 4];
  return values;
}

// In scratch a step is [item of the operand][quarter], so that four lanes write adjacent bytes.
template <u32 ITEMS>
DEVICE void write_job(Words* row, u32 job, const Array<Words, ITEMS>& operand) {
  UNROLLED (u32 i = 0; i < ITEMS; ++i)
    row[(job / STEP_JOBS * ITEMS + i) * STEP_JOBS + job % STEP_JOBS] = operand[i];
}

constexpr u32 PREPARE_THREADS = 256;

__global__ __launch_bounds__(PREPARE_THREADS) void prepare_bf16(Problem p, Words* scratch) {
  let_next_kernel_start();
  const u32 jobs = ceil_div(p.k, STEP) * STEP_JOBS;
  const size_t index = size_t(blockIdx.x) * PREPARE_THREADS + threadIdx.x, row = index / jobs;
  const u32 job = index - row * jobs;
  const Block operand = operand_of(read_job(p, row, job));
  if (row < p.m) write_job(scratch + row * jobs * 4, job, operand);
}
