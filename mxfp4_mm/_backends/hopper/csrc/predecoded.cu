// For many rows on a narrow layer, where B is the cheaper operand to prepare. An earlier launch has
// decoded it, so the operands swap roles: wgmma takes B from shared memory, and A from the
// registers of the warps that round it.
//
// A block takes tile after tile of ROWS x COLUMNS, unless k is split: then a cluster has one tile.
// Each warp that multiplies has WARP_ROWS of it. Two more warps bring A and B to a ring.
#include "epilogues.cuh"
#include "operands.cuh"
#include "schedulers.cuh"
#include "splits.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

constexpr u32 WARP_ROWS = 16, MULTIPLIERS = ROWS / WARP_ROWS, WARPS = MULTIPLIERS + GROUP_WARPS;
constexpr u32 FEEDERS_REGISTERS = 32, MULTIPLIERS_REGISTERS = ROWS > 128 ? 160 : 232;
// Two groups read the next k-tile while they multiply. Three have no registers for it, and no need.
// Unrounded values must not: ptxas would load them into the registers that wgmma is still reading.
constexpr bool READS_AHEAD = ROUNDS_A && MULTIPLIERS == 2 * GROUP_WARPS;

// A k-tile. Its parts are filled and drained one by one: A, and each half of B.
struct alignas(1024) Stage { Line a[ROWS][2], b[2][COLUMNS]; };
enum Part { OF_A, OF_B, PARTS = OF_B + 2 };
constexpr u32 STAGES = (226 << 10) / sizeof(Stage);
constexpr u32 HEAD = 2;  // the k-tiles of A that are fetched while B is being decoded
static_assert(STAGES > 1 && STAGES * PARTS < WARPS);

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

  const Map &a, &b;
  const Problem& p;
  const Dense& scheduler;
  const Epilogue& epilogue;
  const u32 split_k_tiles;
  Memory& memory;
  const u32 lane = threadIdx.x % WARP, warp = warp_index(), k_tile0 = blockIdx.z * split_k_tiles;
  const u32 k_tiles = least(ceil_div(p.k, K_TILE) - k_tile0, split_k_tiles);  // this block's
  u32 parities = 0;  // a bit for each stage, as every tile starts in the first

  DEVICE void run() {
    if (warp < MULTIPLIERS) prefetch_head<HEAD>(p, scheduler.foreseen(p), k_tile0, HEAD);
    if (lane == 0) set_up();
    __syncthreads();
    await_previous_kernel(), let_next_kernel_start();
    if (warp < MULTIPLIERS) {
      take_registers<MULTIPLIERS_REGISTERS>();
      return scheduler.for_each_tile(p, [&](const Tile& tile) { compute(tile); });
    }
    give_registers<FEEDERS_REGISTERS>();
    if (warp == MULTIPLIERS && is_elected())
      scheduler.for_each_tile(p, [&](const Tile& tile) { copy_activations(tile); });
    else if (warp == MULTIPLIERS + 1 && is_elected())
      scheduler.for_each_tile(p, [&](const Tile& tile) { copy_weights(tile); });
  }

  DEVICE void set_up() const {
    if (warp == WARPS - 1) a.prefetch(), b.prefetch();
    if (warp < MULTIPLIERS) memory.splits[warp].set_up_barrier();
    if (warp < STAGES * PARTS) {
      auto& own = memory.barriers[warp / PARTS][warp % PARTS];
      own.filled.expect(1), own.drained.expect(MULTIPLIERS);
    }
    publish_barriers();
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
  DEVICE void copy_weights(const Tile& tile) {
    for_each_k_tile([&](u32 k_tile, u32 stage) {
      UNROLLED (u32 half = 0; half < 2; ++half) {
        auto& to = memory.ring[stage].b[half];
        Barrier& filled = await_room(stage, OF_B + half, sizeof(to));
        b.load(to, filled, AS_USUAL, {0, column0_of(tile), 2 * (k_tile0 + k_tile) + half});
      }
    });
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
    const Descriptor first = describe_rows(kept(units_of(address_of(memory.ring[0].b))));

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
        UNROLLED (u32 i = 0; i < 4; ++i) wgmma(sums, operands[i], first + units + 2 * i);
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
    UNROLLED (u32 f = 0; f < COLUMNS / 8; f += 2) store(tile, 8 * f, sums[f], sums[f + 1]);
  }

  // The sums are sent into the memory that was the ring.
  DEVICE void add_splits(TileSums& sums, const Tile& tile) const {
    reach_cluster();
    if (lane < 2) memory.splits[warp].find_route(warp, lane, memory.inboxes);
    await_cluster();
    Sums left;
    memory.splits[warp].add(sums, lane, [&](u32 first) {
      return [&, first](u32 f, const Sums& total) {
        if (f % 2) store(tile, first + 8 * (f - 1), left, total);
        else left = total;
      };
    });
  }

  // One fragment of B's. Its decoded rows are in an order that gives a lane four adjacent columns.
  // Where tiles overlap only one stores, as two would add the splits in different orders.
  DEVICE void store(const Tile& tile, u32 first, const Sums& left, const Sums& right) const {
    const u32 column = column0_of(tile) + 4 * lane_block(lane) + first;
    if (column < tile.frag0 * FRAG_N || column >= p.n) return;
    const u32 fetched[] = {epilogue.fetch_adjacent(column), epilogue.fetch_adjacent(column + 2)};
    UNROLLED (u32 i = 0; i < 2; ++i) {
      auto pair = [&](const Sums& own, u32 j) {
        const float* two = own.item + 2 * i;
        return epilogue(to_bf16(two[0] * RESTORE, two[1] * RESTORE), fetched[j]);
      };
      const u32 row = warp * WARP_ROWS + lane_row(lane) + 8 * i;
      char* const to = p.c + (u64(tile.row0 + row) * p.n + column) * BF16_BYTES;
      if (row < Dense::own_rows(p, tile)) *(uint2*)to = {pair(left, 0), pair(right, 1)};
    }
  }
};

__global__ __launch_bounds__(WARPS * WARP, 1) void predecoded(
    CONSTANT Map a, CONSTANT Map b, CONSTANT Problem p, CONSTANT Dense scheduler,
    CONSTANT Epilogue epilogue, u32 split_k_tiles) {
  __shared__ Predecoded::Memory memory;
  Predecoded{a, b, p, scheduler, epilogue, split_k_tiles, memory}.run();
}
