// For many rows on a narrow layer, where B is the cheaper operand to prepare. So the operands swap
// roles: wgmma takes decoded B from shared memory, and A from the registers of the warps that round
// it. Spare warps of all blocks decode B together, once. That takes a few microseconds to get
// going, so the warps that multiply decode a block's first stages themselves.
//
// A block takes tile after tile of ROWS x COLUMNS, unless k is split: then a cluster has one tile.
// Each warp that multiplies has WARP_ROWS of it. Two more warps bring A and B to a ring.
#include "predecoding.cuh"
#include "row_store.cuh"
#include "schedulers.cuh"
#include "splits.cuh"
#include "wgmma.cuh"

constexpr u32 WARP_ROWS = 16, MULTIPLIERS = ROWS / WARP_ROWS, WARPS = MULTIPLIERS + GROUP_WARPS;
constexpr u32 FEEDERS_REGISTERS = ROWS > 128 ? 32 : 56;
constexpr u32 MULTIPLIERS_REGISTERS = ROWS > 128 ? 160 : 224;
// Two groups read the next k-tile while they multiply. Three have no registers for it, and no need.
// Unrounded values must not: ptxas would load them into the registers that wgmma is still reading.
constexpr bool READS_AHEAD = ROUNDS_A && MULTIPLIERS == 2 * GROUP_WARPS;

// A k-tile. Its parts are filled and drained one by one: A, and each half of B.
struct alignas(1024) Stage {
  Line a[ROWS][2];
  DecodedHalf b[2][FRAGS_N];
};
enum Part { OF_A, OF_B, PARTS = OF_B + 2 };
constexpr u32 STAGES = (226 << 10) / sizeof(Stage);
constexpr u32 HEAD = 2;  // the k-tiles of B that a block decodes for itself
static_assert(STAGES >= HEAD && MULTIPLIERS % HEAD == 0);

// Each half of a warp's columns is added up by one block, so it must be whole fragments.
constexpr bool MAY_SPLIT = COLUMNS % (2 * FRAG_N) == 0;
typedef Splits<COLUMNS / 8> WarpSplits;

struct Predecoded {
  struct Memory {
    union { Stage ring[STAGES]; WarpSplits::Inbox inboxes[2 * MULTIPLIERS + MOST_SPLITS]; };
    WarpSplits splits[MULTIPLIERS];
    struct { Barrier filled, drained; } barriers[STAGES][PARTS];
  };
  typedef Array<Block, 2> Values;  // a lane has the same block of two rows, which are 8 apart
  typedef Sums TileSums[COLUMNS / 8];

  const Map& a;
  const Predecoding& b;
  const Problem& p;
  const Dense& scheduler;
  const Epilogue& epilogue;
  Memory& memory;
  const u32 lane = threadIdx.x % WARP, warp = warp_index(), k_tile0 = blockIdx.z * b.split_k_tiles;
  const u32 k_tiles = least(ceil_div(p.k, K_TILE) - k_tile0, b.split_k_tiles);  // this block's
  u32 parities = 0;  // a bit for each stage, as every tile starts in the first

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
    if (warp > MULTIPLIERS && lane < STAGES * PARTS) {
      auto& own = memory.barriers[lane / PARTS][lane % PARTS];
      own.filled.expect(1), own.drained.expect(MULTIPLIERS), publish_barriers();
    }
  }
  DEVICE bool is_spare() const { return warp >= WARPS - Predecoding::WARPS; }

  // After this the barriers are set up. The head's loads come first, or they would queue behind A.
  DEVICE static void meet_all() { asm volatile("barrier.sync 0;" ::: "memory"); }
  // The warp that copies B joins in. Or racecheck would not see that its copies come later.
  DEVICE static void meet_after_head() {
    asm volatile("barrier.sync 1, %0;" ::"n"((MULTIPLIERS + 1) * WARP) : "memory");
  }

  // The last tiles across move back too, so that they end with B.
  DEVICE u32 column0_of(const Tile& tile) const {
    return least(tile.frag0 * FRAG_N, max(p.n, COLUMNS) - COLUMNS);
  }
  DEVICE u32 parity_of(u32 stage) const { return parities >> stage & 1; }

  // `visit` gets a k-tile and its stage. A lap is unrolled so that every address is a constant,
  // which saves a fifth of the instructions.
  template <class Visit> DEVICE void for_each_k_tile(Visit visit) {
    _Pragma("unroll 1") for (u32 first = 0;; first += STAGES)
      UNROLLED (u32 stage = 0; stage < STAGES; ++stage) {
        visit(first + stage, stage), parities ^= 1 << stage;
        if (first + stage + 1 == k_tiles) return;
      }
  }

  DEVICE Barrier& await_room(u32 stage, u32 part, u32 bytes) const {
    auto& own = memory.barriers[stage][part];
    own.drained.wait(parity_of(stage) ^ 1), own.filled.arrive_expecting(bytes);
    return own.filled;
  }
  DEVICE void copy_activations(const Tile& tile) {
    for_each_k_tile([&](u32 k_tile, u32 stage) {
      auto& to = memory.ring[stage].a;
      Barrier& filled = await_room(stage, OF_A, sizeof(to));
      a.load(to, filled, BRIEFLY, {0, 2 * (k_tile0 + k_tile), tile.row0});
    });
  }
  DEVICE void copy_weights() {
    u32 ready = 0, head = b.head;  // the places that are done, and what this tile has already
    meet_after_head();
    scheduler.for_each_tile(p, [&](const Tile& tile) {
      const u32 frag = column0_of(tile) / FRAG_N;
      const u32 bytes = least(FRAGS_N, b.frags) * sizeof(DecodedHalf);
      for_each_k_tile([&](u32 k_tile, u32 stage) {
        const bool is_there = k_tile < head;
        ready = b.await(ready, is_there ? 0 : head ? k_tile + 1 - head : b.places, lane);
        if (is_elected())
          UNROLLED (u32 half = 0; half < 2; ++half) {
            Barrier& filled = await_room(stage, OF_B + half, is_there ? 0 : bytes);
            const DecodedHalf* from = b.at(2 * (k_tile0 + k_tile) + half, frag);
            if (!is_there) load_bytes(memory.ring[stage].b[half], filled, from, bytes);
          }
        __syncwarp();
      });
      head = 0;
    });
    b.await(ready, b.places, lane), b.progress->leave(b.places, lane);
  }

  // A warp has one k-tile of some fragments, and starts all its loads at once.
  DEVICE void decode_head(const Tile& tile) const {
    constexpr u32 STRIDE = MULTIPLIERS / HEAD, STEPS = ceil_div(FRAGS_N, STRIDE);
    const u32 stage = warp % HEAD, k_tile = k_tile0 + least(stage, k_tiles - 1);
    Array<Codes, STEPS> codes;
    UNROLLED (u32 step = 0; step < STEPS; ++step) {
      const u32 frag = column0_of(tile) / FRAG_N + warp / HEAD + step * STRIDE;
      codes[step] = Codes::read(p, least(frag, b.frags - 1), k_tile, lane);
    }
    if (lane == 0) memory.splits[warp].set_up_barrier(), publish_barriers();
    meet_all();
    _Pragma("unroll 1") for (u32 frag = warp / HEAD; frag < FRAGS_N; frag += STRIDE) {
      if (stage < b.head) codes[0].decode(memory.ring[stage].b[0] + frag, FRAGS_N, lane);
      UNROLLED (u32 step = 1; step < STEPS; ++step) codes[step - 1] = codes[step];
    }
    epilogue.prefetch(least(column0_of(tile) + lane * FRAG_N, p.n - 2));
    publish_shared(), meet_after_head();
  }

  DEVICE void release(u32 stage, u32 part, bool is_held = true) const {
    __syncwarp();
    if (lane == 0 && is_held) memory.barriers[stage][part].drained.arrive();
  }

  DEVICE Values read(const Array<u32, 4>& places, u32 stage) const {
    Values own;
    memory.barriers[stage][OF_A].filled.wait(parity_of(stage));
    UNROLLED (u32 i = 0; i < 8; ++i)
      own[i / 4][i % 4] =
          shared_at<Words>(places[i % 4] + stage * sizeof(Stage) + i / 4 * 8 * A_K_TILE_BYTES);
    return own;
  }

  DEVICE static Block operands_of(const Values& own, u32 scales, u32 half) {
    Block out;
    UNROLLED (u32 i = 0; i < 16; ++i) {
      const u32 row = i % 2, w = 8 * half + i / 2, pair = own[row][w / 4].word[w % 4];
      out[i / 4].word[i % 4] = ROUNDS_A ? rounded(pair, both_of(scales, row)) : pair;
    }
    return out;
  }

  DEVICE void compute(const Tile& tile) {
    Array<u32, 4> places;  // of this lane's block, in the first stage
    const Line& line = memory.ring[0].a[warp * WARP_ROWS + lane_row(lane)][lane_block(lane) / 2];
    UNROLLED (u32 i = 0; i < 4; ++i)
      places[i] = kept(address_of(line + swizzled(lane / 2, lane % 2 * 4 + i)), lane);
    const u32 first_units = kept(units_of(address_of(memory.ring[0].b)));
    const Descriptor first = describe_cores(first_units, sizeof(Core), sizeof(Core[8]));

    TileSums sums = {};
    Values own;
    if (READS_AHEAD) own = read(places, 0);
    for_each_k_tile([&](u32 k_tile, u32 stage) {
      if (!READS_AHEAD) own = read(places, stage);
      const u32 scales = scales_of(largest_of_each(largest_of(own[0]), largest_of(own[1])));
      auto start = [&](u32 half) {
        Block operands = operands_of(own, scales, half);
        const u32 units = (stage * sizeof(Stage) + half * COLUMNS * LINE_BYTES) / sizeof(Words);
        pin(operands), memory.barriers[stage][OF_B + half].filled.wait(parity_of(stage));
        begin_products();
        UNROLLED (u32 i = 0; i < 4; ++i) wgmma(sums, operands[i], first + units + 16 * i);
        commit_products();
        // An arrival does not wait for loads, so TMA may have A only once wgmma has needed it all.
        if (half == (ROUNDS_A ? 0 : 1)) release(stage, OF_A);
      };
      const u32 last = (stage + STAGES - 1) % STAGES, next = (stage + 1) % STAGES;
      start(0);
      if (READS_AHEAD) await_products<1>(), release(last, OF_B + 1, stage || k_tile);
      start(1);
      if (READS_AHEAD && k_tile + 1 < k_tiles) own = read(places, next);
      await_products<1>(), release(stage, OF_B);
      if (!READS_AHEAD) await_products<0>(), pin(sums), release(stage, OF_B + 1);
    });
    await_products<0>(), pin(sums);
    if (READS_AHEAD) release((k_tiles - 1) % STAGES, OF_B + 1);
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
