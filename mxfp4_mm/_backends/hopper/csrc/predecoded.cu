// For many rows on a narrow layer, where B is the cheaper operand to prepare. So the operands swap
// roles: wgmma takes decoded B from shared memory, and A from the registers of the warps that round
// it. Spare warps of all blocks decode B together, once. That takes a few microseconds to get
// going, so the warps that multiply decode the ring's first lap themselves: a block's head.
//
// A block takes tile after tile of ROWS x COLUMNS, unless k is split: then a cluster has one tile.
// Each warp that multiplies has WARP_ROWS of it. Two more warps bring A and B to a ring.
#include "predecoded_loop.cuh"
#include "row_store.cuh"
#include "splits.cuh"

constexpr u32 WARPS = MULTIPLIERS + GROUP_WARPS;
constexpr u32 FEEDERS_REGISTERS = ROWS > 128 ? 32 : 56;
constexpr u32 MULTIPLIERS_REGISTERS = ROWS > 128 ? 160 : 224;

// Each half of a warp's columns is added up by one block, so it must be whole fragments.
constexpr bool MAY_SPLIT = COLUMNS % (2 * FRAG_N) == 0;
typedef Splits<COLUMNS / 8> WarpSplits;

struct Predecoded {
  struct Memory {
    union { Stage stages[STAGES]; WarpSplits::Inbox inboxes[2 * MULTIPLIERS + MOST_SPLITS]; };
    WarpSplits splits[MULTIPLIERS];
    Ring::Barriers barriers[STAGES][PARTS];
  };

  const Map& a;
  const Predecoding& b;
  const Problem& p;
  const Dense& scheduler;
  const Epilogue& epilogue;
  Memory& memory;
  const u32 lane = threadIdx.x % WARP, warp = warp_index(), k_tile0 = blockIdx.z * b.split_k_tiles;
  Ring ring{memory.stages, memory.barriers,
            least(ceil_div(p.k, K_TILE) - k_tile0, b.split_k_tiles)};

  DEVICE void run() {
    await_previous_kernel(), let_next_kernel_start();
    if (warp < MULTIPLIERS) {
      decode_head(scheduler.foreseen(p)), take_registers<MULTIPLIERS_REGISTERS>();
      return scheduler.for_each_tile(p, [&](const Tile& tile) { compute(tile); });
    }
    set_up_feeders(), meet_all(), give_registers<FEEDERS_REGISTERS>();
    if (is_spare()) b.run(p);
    else if (warp > MULTIPLIERS) copy_weights();
    else if (is_elected())
      scheduler.for_each_tile(p, [&](const Tile& tile) { copy_activations(tile); });
  }

  DEVICE void set_up_feeders() const {
    if (is_spare()) return b.prefetch(p, WARPS - 1 - warp, lane);
    if (warp == MULTIPLIERS && lane == 0) a.prefetch();
    if (warp > MULTIPLIERS) ring.set_up(MULTIPLIERS, lane);
  }
  DEVICE bool is_spare() const { return warp >= WARPS - Predecoding::WARPS; }

  // The warp that copies B joins in. Or racecheck would not see that its copies come later.
  DEVICE static void meet_after_head() { meet_at<MULTIPLIERS + 1, 1>(); }

  // The last tiles across move back too, so that they end with B.
  DEVICE u32 column0_of(const Tile& tile) const {
    return least(tile.frag0 * FRAG_N, max(p.n, COLUMNS) - COLUMNS);
  }

  DEVICE void copy_activations(const Tile& tile) {
    ring.for_each_k_tile([&](u32 k_tile, u32 stage) {
      auto& to = memory.stages[stage].a;
      // Memory is slow to start, and a third stage would hold up the first.
      if (stage == 2 && k_tile == stage) ring.await_last_copy(0, OF_A);
      Barrier& filled = ring.await_room(stage, OF_A, sizeof(to));
      a.load(to, filled, BRIEFLY, {0, 2 * (k_tile0 + k_tile), tile.row0});
    });
  }
  DEVICE void copy_weights() {
    u32 ready = 0, head = b.head;  // the places that are done, and what this tile has already
    meet_after_head();
    scheduler.for_each_tile(p, [&](const Tile& tile) {
      const u32 frag = column0_of(tile) / FRAG_N;
      const u32 bytes = least(FRAGS_N, b.frags) * sizeof(DecodedHalf);
      ring.for_each_k_tile([&](u32 k_tile, u32 stage) {
        const bool is_there = k_tile < head;
        ready = b.await(ready, is_there ? 0 : head ? k_tile + 1 - head : b.places, lane);
        if (is_elected())
          UNROLLED (u32 half = 0; half < 2; ++half) {
            Barrier& filled = ring.await_room(stage, OF_B + half, is_there ? 0 : bytes);
            const DecodedHalf* from = b.at(2 * (k_tile0 + k_tile) + half, frag);
            if (!is_there) load_bytes(memory.stages[stage].b[half], filled, from, bytes);
          }
        __syncwarp();
      });
      head = 0;
    });
    b.await(ready, b.places, lane), b.progress->leave(b.places, lane);
  }

  // The warps take turns along the chunks, and each starts all its loads at once.
  DEVICE void decode_head(const Tile& tile) const {
    constexpr u32 STEPS = ceil_div(STAGES * FRAGS_N, MULTIPLIERS);
    Array<Codes, STEPS> codes;
    UNROLLED (u32 step = 0; step < STEPS; ++step) {
      const u32 chunk = warp + step * MULTIPLIERS;
      const u32 frag = least(column0_of(tile) / FRAG_N + chunk % FRAGS_N, b.frags - 1);
      codes[step] = Codes::read(p, frag, k_tile0 + least(chunk / FRAGS_N, ring.k_tiles - 1), lane);
    }
    if (lane == 0) memory.splits[warp].set_up_barrier(), publish_barriers();
    meet_all();  // for the barriers; any earlier, and those loads would queue behind A
    _Pragma("unroll 1") for (u32 chunk = warp; chunk < b.head * FRAGS_N; chunk += MULTIPLIERS) {
      codes[0].decode(memory.stages[chunk / FRAGS_N].b[0] + chunk % FRAGS_N, FRAGS_N, lane);
      UNROLLED (u32 step = 1; step < STEPS; ++step) codes[step - 1] = codes[step];
    }
    epilogue.prefetch(least(column0_of(tile) + lane * FRAG_N, p.n - 2));
    publish_shared(), meet_after_head();
  }

  DEVICE void compute(const Tile& tile) {
    TileSums sums = {};
    MainLoop(ring, warp, lane).multiply(sums);
    if constexpr (MAY_SPLIT)
      if (gridDim.z > 1) return add_splits(sums, tile);
    const RowStore store = store_of(tile, 0, COLUMNS);
    UNROLLED (u32 f = 0; f < COLUMNS / 8; ++f) store(f, sums[f]);
  }

  // The sums are sent into the memory that was the ring.
  DEVICE void add_splits(TileSums& sums, const Tile& tile) const {
    reach_cluster();
    if (lane < 2) memory.splits[warp].find_route(warp, lane, memory.inboxes);
    await_cluster();
    auto store_from = [&](u32 first) { return store_of(tile, first, COLUMNS / 2); };
    memory.splits[warp].add(sums, lane, store_from);
  }

  DEVICE RowStore store_of(const Tile& tile, u32 first, u32 columns) const {
    const u32 end_row = tile.row0 + Dense::own_rows(p, tile);
    const Region region{tile.row0 + warp * WARP_ROWS, end_row, tile.frag0 * FRAG_N};
    return {p, epilogue, region, column0_of(tile) + first, columns / 8, lane};
  }
};

__global__ __launch_bounds__(WARPS * WARP, 1) void predecoded(
    CONSTANT Map a, CONSTANT Predecoding b, CONSTANT Problem p, CONSTANT Dense scheduler,
    CONSTANT Epilogue epilogue) {
  __shared__ Predecoded::Memory memory;
  Predecoded{a, b, p, scheduler, epilogue, memory}.run();
}
