// The launch between a layer's two products. It applies the activation on the way to the second
// one's operand. Rounding needs whole blocks of a row, which the first one's tiles do not hold.
#include "gates.cuh"
#include "prepare.cuh"

constexpr u32 THREADS = 128;

// A is the first product's result, of 2 k columns. INTERLEAVED is as in `Gate`.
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

  Array<Words, 2> inputs[4] = {};
  const Words* from = (const Words*)(p.a + row * p.a_pitch);
  auto unit_of = [&](u32 block) { return job / K_TILE_JOBS * 16 + block * 4 + job % K_TILE_JOBS; };
  UNROLLED (u32 block = 0; block < 4; ++block)
    if (const u32 unit = unit_of(block); is_used && unit * 8 < p.k)
      inputs[block] = {from[INTERLEAVED ? 2 * unit : unit],
                       from[INTERLEAVED ? 2 * unit + 1 : p.k / 8 + unit]};
  Block values;
  UNROLLED (u32 i = 0; i < 16; ++i) {
    const u32 block = i / 4, w = i % 4;
    auto value = [&](u32 half) {
      const u32 adjacent = inputs[block][w / 2].word[w % 2 * 2 + half];
      return INTERLEAVED ? activate(half_of(adjacent, 0), half_of(adjacent, 1))
                         : activate(half_of(inputs[block][0].word[w], half),
                                    half_of(inputs[block][1].word[w], half));
    };
    values[block].word[w] = to_bf16(value(0), value(1));  // past k, every function gives 0
  }
  const Block items = operand_of(prologue(values));
  if (is_used) write_job(operand + row * jobs * 4, job, items);
}
