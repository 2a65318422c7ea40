// For few rows: the entry's kernel, as it is or with a prologue.
#include "operands.cuh"

#include "bias.cuh"
#include "counted.cuh"
#include "prologues.cuh"

// The matrix takes the place of the slots among the arguments that are preloaded.
template <class Kernel, u32 ROWS, u32 K_TILES, class... More>
__global__ __launch_bounds__(Kernel::MOST_THREADS) void rotated_split_k(
    const char* a, const char* b, const char* scales, const char* matrix, u32 a_pitch, u32 m, u32 n,
    u32 k, u32 pairs, u32 split_k_tiles, u32 splits, char* scratch, char* c, u32* slots,
    More... more) {
  __shared__ typename Kernel::Memory memory;
  if (group_x() * pairs * 2 * FRAG_N >= n) return;
  const Kernel own{{a, b, scales, c, a_pitch, m, n, k},
                   {pairs, split_k_tiles, splits, slots, scratch}, memory};
  if (own.wave >= QUANTISERS) return own.run(more...);
  const Buffer rows{a + u64(own.row0) * a_pitch + own.k_tile0 * A_K_TILE_BYTES,
                    (own.rows - 1) * a_pitch + own.length * BF16_BYTES};
  auto start_of = [&](u32 row) { return row * a_pitch; };
  Quantiser<ROWS, K_TILES>{rows, own.length, own.lane, own.wave, start_of}.feed(own, matrix);
}
