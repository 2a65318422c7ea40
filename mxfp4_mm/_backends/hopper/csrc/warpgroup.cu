// Hopper has to decode B and round A in software, so from a few dozen rows up it needs a kernel
// that does each once for a large tile of C, and keeps wgmma busy meanwhile.
//
// A block has a tile of ROWS x COLUMNS. One warp for each fragment of B decodes and multiplies.
// ROUNDERS more round A for all of them, into a ring of STAGES k-tiles. The blocks of a cluster
// divide k between them.
#include "epilogues.cuh"
#include "operands.cuh"
#include "prologues.cuh"
#include "wgmma.cuh"

constexpr u32 FRAGS_M = ROWS / FRAG_M, HALF = FRAGS_M / 2, FRAGS_N = COLUMNS / FRAG_N;
constexpr u32 ROUNDERS = FRAGS_M > 4 ? FRAGS_M : 4, STAGES = 4;
typedef Sums Inbox[FRAGS_M][WARP];  // a warp's sums; the launch makes room for as many as are sent

struct Warpgroup {
  struct alignas(1024) Memory {
    Words operand[STAGES][2][ROWS][8];  // two halves of a k-tile, their units swizzled by row
    Barrier filled[STAGES], drained[STAGES], delivered[FRAGS_N];
  };

  const Problem p;
  const Prologue prologue;
  const Epilogue epilogue;
  const u32 split_k_tiles;
  Memory& memory;
  Inbox* const inboxes;
  const u32 lane = threadIdx.x % WARP, warp = warp_index();

  // The scheduler: the grid's axes are the tiles across C, the tiles down it, and the splits of k.
  const u32 row0 = blockIdx.y * ROWS, rows = least(p.m - row0, ROWS);
  const u32 split = blockIdx.z, splits = gridDim.z, k_tile0 = split * split_k_tiles;
  const u32 length = least(p.k - k_tile0 * K_TILE, split_k_tiles * K_TILE);
  const u32 k_tiles = ceil_div(length, K_TILE);
  const u32 own_frag = blockIdx.x * FRAGS_N + warp, frag = least(own_frag, p.n / FRAG_N - 1);

  DEVICE void run() {
    await_previous_kernel(), let_next_kernel_start();
    if (warp < FRAGS_N) multiply_fragment();
    else round_activations();
  }

  // Called once a warp's first loads are on their way.
  DEVICE void set_up_barriers() {
    if (lane == 0 && warp < FRAGS_N) {
      if (warp < STAGES) memory.filled[warp].expect(FRAGS_M), memory.drained[warp].expect(FRAGS_N);
      memory.delivered[warp].expect(1);
      publish_barriers();
    }
    asm volatile("barrier.sync 0;" ::: "memory");
    if (splits > 1) meet_cluster();
  }

  // A rounder keeps to one fragment, takes every STRIDE-th k-tile, and loads two of them ahead.
  DEVICE void round_activations() {
    constexpr u32 STRIDE = ROUNDERS / FRAGS_M;
    const u32 rounder = warp - FRAGS_N, first = rounder / FRAGS_M, quarter = lane_block(lane);
    const u32 row = rounder % FRAGS_M * FRAG_M + lane_row(lane);
    const char* own_row = p.a + u64(row0) * p.a_pitch + least(row, rows - 1) * p.a_pitch;
    const Words* next = (const Words*)own_row + ((k_tile0 + first) * 16 + quarter);
    Block values[2];
    auto load = [&](u32 slot, u32 k_tile) {
      // Past k the weights are zero, so any finite values will do; but an unrounded A may hold Inf.
      const bool whole = k_tile * K_TILE + K_TILE / 2 < length;
      const Words* second = whole ? next + 8 : next;
      if (!ROUNDS_A && !whole) {
        if (k_tile < k_tiles) values[slot] = {next[0], next[4]};
      } else if (k_tile < k_tiles) values[slot] = {next[0], next[4], second[0], second[4]};
      next += STRIDE * 16;
    };
    load(0, first), load(1, first + STRIDE);
    prologue.stage(rounder), set_up_barriers();
    auto round = [&](u32 slot, u32 k_tile) {
      const u32 stage = k_tile % STAGES;
      if (k_tile >= STAGES) memory.drained[stage].wait((k_tile / STAGES - 1) % 2);
      const Block items = operand_of(prologue.staged(values[slot]));
      UNROLLED (int i = 0; i < 4; ++i)
        memory.operand[stage][i / 2][row][(quarter * 2 + i % 2) ^ row % 8] = items[i];
      publish_shared(), __syncwarp();
      if (lane == 0) memory.filled[stage].arrive();
      load(slot, k_tile + 2 * STRIDE);
    };
    // Not a loop over the slots: with a rotation that stays rolled, and they go to local memory.
    for (u32 k_tile = first; k_tile < k_tiles; k_tile += 2 * STRIDE) {
      round(0, k_tile);
      if (k_tile + STRIDE >= k_tiles) return;
      round(1, k_tile + STRIDE);
    }
  }

  DEVICE void multiply_k_tile(Sums (&sums)[FRAGS_M], Weights& weights, u32 k_tile) {
    const u32 stage = k_tile % STAGES;
    const Descriptor a = describe(address_of(&memory), 0) + stage * ROWS * 16;
    pin(weights[0]), pin(weights[1]);
    memory.filled[stage].wait(k_tile / STAGES % 2);
    begin_products();
    UNROLLED (u32 i = 0; i < 8; ++i)
      wgmma(sums, weights[i / 4][i % 4], a + (i / 4 * ROWS * 8 + i % 4 * 2));
    commit_products(), await_products<0>(), pin(sums);
    if (lane == 0) memory.drained[stage].arrive();
  }

  DEVICE void store(u32 f, const Sums& sums) const {
    const u32 column = frag * FRAG_N + 2 * lane_row(lane), pitch = p.n * BF16_BYTES;
    store_fragment(p.c + u64(row0) * pitch + column * BF16_BYTES, pitch, f * FRAG_M,
                   frag == own_frag ? rows : 0, lane, sums, RESTORE, epilogue,
                   epilogue.fetch_adjacent(column));
  }

  // Each of two blocks finishes half the rows, from FIRST on, so that all their warps store.
  template <u32 FIRST> DEVICE void swap_halves(Sums (&sums)[FRAGS_M]) {
    auto* inbox = inboxes[0] + warp * HALF;
    Barrier& delivered = memory.delivered[warp];
    UNROLLED (u32 i = 0; i < HALF; ++i)
      delivered.send(1 - split, inbox[i][lane], sums[HALF - FIRST + i]);
    delivered.wait_for_cluster();
    UNROLLED (u32 i = 0; i < HALF; ++i)
      sums[FIRST + i] += inbox[i][lane], store(FIRST + i, sums[FIRST + i]);
  }

  DEVICE void multiply_fragment() {
    // 1. Keep two k-tiles of the fragment on their way to registers.
    const u32 own_k_tiles = (length / BLOCK + 3 - lane_block(lane)) / 4;  // with its block in k
    const u32 cell = lane_block(lane) * FRAG_N + lane_row(lane) * LANE_COLUMNS;
    const char* next = p.b + u64(frag) * (p.k * (FRAG_N / 2)) +
                       (k_tile0 * B_K_TILE_BYTES + cell * (BLOCK / 2));
    const char* next_scales =
        p.scales + u64(frag / 2) * (ceil_div(p.k, 2 * K_TILE) * SCALE_TILE_BYTES) +
        (k_tile0 / 2 * SCALE_TILE_BYTES + cell * SCALE_ROW_STRIDE);
    Array<Words, 2> codes[2] = {};
    uint2 words[2] = {};
    auto load = [&](u32 slot, u32 k_tile) {
      if (k_tile < own_k_tiles)
        words[slot] = *(const uint2*)next_scales, codes[slot] = *(const Array<Words, 2>*)next;
      next += B_K_TILE_BYTES, next_scales += (k_tile0 + k_tile) % 2 * SCALE_TILE_BYTES;
    };
    load(0, 0), load(1, 1), epilogue.prefetch(frag * FRAG_N), set_up_barriers();

    // 2. While they come, find the block of the cluster that will own the fragment's sums.
    const u32 owner = warp % splits;
    Inbox* inbox = inboxes + warp / splits * (splits - 1);
    Barrier& delivered = memory.delivered[warp];
    if (splits == 2 && lane == 0) delivered.arrive_expecting(sizeof(Inbox) / 2);
    if (splits > 2 && split == owner && lane == 0)
      delivered.arrive_expecting((splits - 1) * sizeof(Inbox));

    // 3. The main loop.
    Sums sums[FRAGS_M] = {};
    for (u32 first = 0; first < k_tiles; first += 2)
      UNROLLED (u32 slot = 0; slot < 2; ++slot) {
        const u32 k_tile = first + slot;
        if (slot > 0 && k_tile >= k_tiles) break;
        const bool live = k_tile < own_k_tiles;
        const u32 pick = 0x4440 + (live ? (k_tile0 + k_tile) % 2 * SCALE_K_STRIDE + warp % 2 : 4);
        const uint2 word = words[slot];
        Weights weights =
            decode(codes[slot], {__byte_perm(word.x, 0, pick), __byte_perm(word.y, 0, pick)}, live);
        load(slot, k_tile + 2);
        multiply_k_tile(sums, weights, k_tile);
      }

    // 4. Send the sums to their owner; or add the others' to them, in order, and store.
    if (splits == 2) return split ? swap_halves<HALF>(sums) : swap_halves<0>(sums);
    if (split != owner) {
      UNROLLED (u32 f = 0; f < FRAGS_M; ++f)
        delivered.send(owner, inbox[split - (split > owner)][f][lane], sums[f]);
      return;
    }
    if (splits > 1) delivered.wait_for_cluster();
    _Pragma("unroll 1") for (u32 other = 0; other < splits - 1; ++other)
      UNROLLED (u32 f = 0; f < FRAGS_M; ++f) sums[f] += inbox[other][f][lane];
    UNROLLED (u32 f = 0; f < FRAGS_M; ++f) store(f, sums[f]);
  }
};

__global__ __launch_bounds__((FRAGS_N + ROUNDERS) * WARP, 1) void warpgroup(
    Problem p, Prologue prologue, Epilogue epilogue, u32 split_k_tiles) {
  __shared__ Warpgroup::Memory memory;
  extern __shared__ Inbox inboxes[];
  Warpgroup{p, prologue, epilogue, split_k_tiles, memory, inboxes}.run();
}
