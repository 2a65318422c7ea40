// The launch between a layer's two products. It applies the activation on the way to the second
// one's operand. Rounding needs whole blocks of a row, which the first one's tiles do not hold.
#include "prepare.cuh"
#include "ungated.cuh"

constexpr u32 THREADS = 128;

// A is the first product's result, of 2 k columns.
__global__ __launch_bounds__(THREADS) void gate(Problem p, Gate activate, Prologue prologue,
                                                const u32* used_rows, Words* operand) {
  let_next_kernel_start();
  const u32 jobs = ceil_div(p.k, K_TILE) * K_TILE_JOBS;
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x, row = index / jobs;
  const u32 job = index - row * jobs;
  // The product before this launch let it start only once the routing had ended.
  const bool is_used = row < __ldcg(used_rows);
  await_previous_kernel();
  if (!__any_sync(~0u, is_used)) return;

  Ungated inputs[4] = {};
  const Words* from = (const Words*)(p.a + row * p.a_pitch);
  auto unit_of = [&](u32 block) { return job / K_TILE_JOBS * 16 + block * 4 + job % K_TILE_JOBS; };
  UNROLLED (u32 block = 0; block < 4; ++block)
    if (const u32 unit = unit_of(block); is_used && unit * 8 < p.k)
      inputs[block] = Ungated::read(from, unit, p.k);
  Block values;
  UNROLLED (u32 block = 0; block < 4; ++block) values[block] = inputs[block].activated(activate);
  const Block items = operand_of(prologue(values));
  if (is_used) write_job(operand + row * jobs * 4, job, items);
}
