// The launch before the predecoded kernel. It writes B in bf16, as [half a k-tile][row][128 bytes].
//
// A lane of that kernel has one block of a k-tile of A, so here 16 bytes hold the same two values
// of each of the four blocks. Those are one byte of each block's codes.
#include "operands.cuh"

constexpr u32 THREADS = 256, FRAG_THREADS = 64;  // the second, for one k-tile: four in each row

__global__ __launch_bounds__(THREADS) void predecode(Problem p, Words* scratch) {
  let_next_kernel_start();
  const u32 index = blockIdx.x * (THREADS / FRAG_THREADS) + threadIdx.x / FRAG_THREADS;
  const u32 frags = p.n / FRAG_N, k_tile = index / frags, frag = index - k_tile * frags;
  const u32 row = threadIdx.x / 4 % FRAG_N, byte = threadIdx.x % 4;
  const u64 scale_tile = u64(frag / 2) * ceil_div(p.k, 2 * K_TILE) + k_tile / 2;
  const char* codes = p.b + u64(frag) * p.k * (FRAG_N / 2) + k_tile * B_K_TILE_BYTES;
  const char* scales =
      p.scales + scale_tile * SCALE_TILE_BYTES + k_tile % 2 * SCALE_K_STRIDE + frag % 2;
  await_previous_kernel();
  if (k_tile * K_TILE >= p.k) return;

  Block own = {}, out;
  u32 scale[4] = {};  // past k the weights are zero
  UNROLLED (u32 block = 0; block < 4; ++block)
    if (const u32 cell = block * FRAG_N + row; k_tile * K_TILE + block * BLOCK < p.k) {
      own[block] = ((const Words*)codes)[cell];
      scale[block] = scales[cell * SCALE_ROW_STRIDE] & 0xFF;
    }
  UNROLLED (u32 i = 0; i < 16; ++i) {
    const u32 block = i / 4, w = i % 4, adjacent = own[block].word[w] >> 8 * byte;
    const u32 two = (adjacent & 0xF) | (adjacent & 0xF0) << 12;
    const u32 pair = times((two << 6 | two << 12) & both(SPREAD_CODE), first_factor(scale[block]));
    out[w].word[block] = times(pair, second_factor(scale[block]));
  }
  // Of a fragment's columns, wgmma gives a lane two adjacent ones, and those that are 8 further.
  const u32 place = frag * FRAG_N + row / 4 * 2 + row % 2 + row / 2 % 2 * 8;
  UNROLLED (u32 w = 0; w < 4; ++w)
    scratch[(u64(2 * k_tile + w / 2) * p.n + place) * 8 + w % 2 * 4 + byte] = out[w];
}
