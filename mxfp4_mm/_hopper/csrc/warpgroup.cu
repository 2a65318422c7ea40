// Hopper has to decode B and round A in software, so from a few dozen rows up it needs a kernel
// that does each once for a large piece of C, and keeps wgmma busy meanwhile.
#include "barrier.cuh"
#include "share.cuh"
#include "wgmma.cuh"

// Puts a band's step where wgmma reads it: two halves of [row][8 units], swizzled by row.
template <u32 ROWS>
DEVICE void share_rounded(const Block& values, Words (&operand)[2][ROWS][8], u32 row,
                          u32 quarter) {
  const Block items = operand_of(values);
  UNROLLED (int i = 0; i < 4; ++i) operand[i / 2][row][(quarter * 2 + i % 2) ^ row % 8] = items[i];
  publish_shared();
}

// One warp a tile decodes B and multiplies. ROUNDERS more round A for all of them, into a ring of
// STAGES steps. The blocks of a cluster divide k between them.
template <u32 ROWS, u32 COLUMNS>
struct Warpgroup {
  static constexpr u32 BANDS = ROWS / BAND, HALF = BANDS / 2, TILES = COLUMNS / TILE;
  static constexpr u32 ROUNDERS = BANDS > 4 ? BANDS : 4, WARPS = TILES + ROUNDERS, STAGES = 4;
  struct Memory {
    Words operand[STAGES][2][ROWS][8];
    Barrier filled[STAGES], drained[STAGES], delivered[TILES];
    Sums inbox[1][BANDS][WAVE];  // as many as the launch makes room for
  };

  const Problem p;
  const char* const bias;
  const u32 split_steps;
  Memory& memory;
  const Share<ROWS, TILES> share{p, bias};
  const u32 lane = threadIdx.x % WAVE, warp = wave_index(), split = blockIdx.z, splits = gridDim.z;
  const u32 step0 = split * split_steps, length = least(p.k - step0 * STEP, split_steps * STEP);
  const u32 steps = ceil_div(length, STEP);

  // Called once a warp's first loads are on their way.
  DEVICE void set_up_barriers() {
    if (lane == 0 && warp < TILES) {
      if (warp < STAGES) memory.filled[warp].expect(BANDS), memory.drained[warp].expect(TILES);
      memory.delivered[warp].expect(1);
      publish_barriers();
    }
    asm volatile("barrier.sync 0;" ::: "memory");
    if (splits > 1) meet_cluster();
  }

  // A rounder keeps to one band, takes every STRIDE-th step, and loads two of them ahead.
  DEVICE void round_activations() {
    constexpr u32 STRIDE = ROUNDERS / BANDS;
    const u32 row = (warp - TILES) % BANDS * BAND + lane_row(lane), first = (warp - TILES) / BANDS;
    const Words* next = (const Words*)(share.a + least(row, share.rows - 1) * p.a_pitch) +
                        ((step0 + first) * 16 + lane_block(lane));
    Block values[2];
    auto load = [&](u32 slot, u32 step) {
      // Past k the weights are zero, so any finite values will do; but an unrounded A may hold Inf.
      const bool whole = step * STEP + STEP / 2 < length;
      const Words* second = whole ? next + 8 : next;
      if (MODE == UNROUNDED && !whole) {
        if (step < steps) values[slot] = {next[0], next[4]};
      } else if (step < steps) values[slot] = {next[0], next[4], second[0], second[4]};
      next += STRIDE * 16;
    };
    load(0, first), load(1, first + STRIDE), set_up_barriers();
    for (u32 step = first;;)
      UNROLLED (u32 slot = 0; slot < 2; ++slot, step += STRIDE) {
        if (step >= steps) return;
        if (step >= STAGES) memory.drained[step % STAGES].wait(step / STAGES - 1);
        share_rounded(values[slot], memory.operand[step % STAGES], row, lane_block(lane));
        __syncwarp();
        if (lane == 0) memory.filled[step % STAGES].arrive();
        load(slot, step + 2 * STRIDE);
      }
  }

  DEVICE void multiply_step(Sums (&sums)[BANDS], Weights& weights, u32 step) {
    const u32 stage = step % STAGES;
    const Descriptor a = describe(&memory) + stage * ROWS * 16;
    pin(weights[0]), pin(weights[1]);
    memory.filled[stage].wait(step / STAGES);
    begin_products();
    UNROLLED (u32 i = 0; i < 8; ++i)
      wgmma(sums, weights[i / 4][i % 4], a + (i / 4 * ROWS * 8 + i % 4 * 2));
    commit_products(), await_products<0>(), pin(sums);
    if (lane == 0) memory.drained[stage].arrive();
  }

  // Each of two blocks finishes half the bands, from FIRST on, so that all their warps store.
  template <u32 FIRST> DEVICE void swap_halves(Sums (&sums)[BANDS]) {
    auto* inbox = memory.inbox[0] + warp * HALF;
    Barrier& delivered = memory.delivered[warp];
    UNROLLED (u32 i = 0; i < HALF; ++i)
      delivered.send(1 - split, inbox[i][lane], sums[HALF - FIRST + i]);
    delivered.wait_for_cluster();
    UNROLLED (u32 i = 0; i < HALF; ++i)
      sums[FIRST + i] += inbox[i][lane], share.write(FIRST + i, warp, lane, sums[FIRST + i]);
  }

  DEVICE void multiply_tile() {
    // 1. Keep two steps of the tile on their way to registers.
    const u32 tile = least(warp, share.tiles - 1);
    const u32 own_steps = (length / BLOCK + 3 - lane_block(lane)) / 4;  // with its block in k
    const u32 start = tile * share.tile_pitch + step0 * B_STEP_BYTES + weights_offset(lane);
    const char* next = share.b + start;
    const char* next_scales = share.scales + share.scale_offset(tile, step0, lane);
    Array<Words, 2> codes[2] = {};
    uint2 words[2] = {};
    auto load = [&](u32 slot, u32 step) {
      if (step < own_steps)
        words[slot] = *(const uint2*)next_scales, codes[slot] = *(const Array<Words, 2>*)next;
      next += B_STEP_BYTES, next_scales += (step0 + step) % 2 * PATCH_BYTES;
    };
    load(0, 0), load(1, 1), share.prefetch_bias(warp), set_up_barriers();

    // 2. While they come, find the block of the cluster that will own the tile's sums.
    const u32 owner = warp % splits;
    auto* inbox = memory.inbox + warp / splits * (splits - 1);
    Barrier& delivered = memory.delivered[warp];
    if (splits == 2 && lane == 0) delivered.arrive_expecting(sizeof(*inbox) / 2);
    if (splits > 2 && split == owner && lane == 0)
      delivered.arrive_expecting((splits - 1) * sizeof(*inbox));

    // 3. Decode and multiply.
    Sums sums[BANDS] = {};
    for (u32 first = 0; first < steps; first += 2)
      UNROLLED (u32 slot = 0; slot < 2; ++slot) {
        const u32 step = first + slot;
        if (slot > 0 && step >= steps) break;
        const bool live = step < own_steps;
        const u32 pick = 0x4440 + (live ? share.scale_shift(warp, step0 + step) / 8 : 4);
        const uint2 word = words[slot];
        Weights weights =
            decode(codes[slot], {__byte_perm(word.x, 0, pick), __byte_perm(word.y, 0, pick)}, live);
        load(slot, step + 2);
        multiply_step(sums, weights, step);
      }

    // 4. Send the sums to their owner; or add the others' to them, in order, and store.
    if (splits == 2) return split ? swap_halves<HALF>(sums) : swap_halves<0>(sums);
    if (split != owner) {
      UNROLLED (u32 band = 0; band < BANDS; ++band)
        delivered.send(owner, inbox[split - (split > owner)][band][lane], sums[band]);
      return;
    }
    if (splits > 1) delivered.wait_for_cluster();
    _Pragma("unroll 1") for (u32 other = 0; other < splits - 1; ++other)
      UNROLLED (u32 band = 0; band < BANDS; ++band) sums[band] += inbox[other][band][lane];
    UNROLLED (u32 band = 0; band < BANDS; ++band) share.write(band, warp, lane, sums[band]);
  }
};

template <class Kernel, bool BIASED>
__global__ __launch_bounds__(Kernel::WARPS * WAVE, 1) void warpgroup(
    Problem p, const char* bias, u32 split_steps) {
  extern __shared__ __align__(1024) char memory[];
  Kernel kernel{p, BIASED ? bias : nullptr, split_steps, *(typename Kernel::Memory*)memory};
  if (kernel.warp < Kernel::TILES) kernel.multiply_tile();
  else kernel.round_activations();
}

template <u32 ROWS, u32 COLUMNS>
const char* load() {
  constexpr u32 MOST_SHARED = 160 << 10;
  const char* error = load_kernel(warpgroup<Warpgroup<ROWS, COLUMNS>, false>, MOST_SHARED);
  return error ? error : load_kernel(warpgroup<Warpgroup<ROWS, COLUMNS>, true>, MOST_SHARED);
}

template <u32 ROWS, u32 COLUMNS>
const char* launch(const Call& call) {
  typedef Warpgroup<ROWS, COLUMNS> Kernel;
  const u32 split_steps = ceil_div(call.k, STEP * call.splits);
  const u32 splits = ceil_div(call.k, STEP * split_steps);  // none may be empty
  const u32 inboxes = ceil_div(Kernel::TILES, splits) * (splits - 1);
  const u32 shared = sizeof(typename Kernel::Memory) + inboxes * ROWS * TILE * sizeof(float);
  return in_slabs(problem_of(call), [&](Problem p) {
    const dim3 grid(ceil_div(p.n, COLUMNS), ceil_div(p.m, ROWS), splits);
    const Launch start{grid, Kernel::WARPS * WAVE, shared, call.stream};
    const auto kernel = call.bias ? warpgroup<Kernel, true> : warpgroup<Kernel, false>;
    return start(kernel, p, call.bias, split_steps);
  });
}
