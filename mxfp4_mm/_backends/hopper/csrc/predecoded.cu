// For many rows on a narrow layer, where B is the cheaper operand to prepare. An earlier launch has
// decoded it, so the operands swap roles: wgmma takes B from shared memory, and A from the
// registers of the warps that round it.
//
// A block has one tile of ROWS x COLUMNS, and each warp that multiplies has WARP_ROWS of that. Two
// more warps bring A and B to a ring.
#include "epilogues.cuh"
#include "operands.cuh"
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
static_assert(STAGES > 1 && STAGES * PARTS < WARPS);

struct Predecoded {
  struct Memory {
    Stage ring[STAGES];
    struct { Barrier filled, drained; } barriers[STAGES][PARTS];
  };
  typedef Array<Block, 2> Values;  // a lane has the same block of two rows, which are 8 apart
  typedef Sums TileSums[COLUMNS / 8];

  const Map &a, &b;
  const Problem& p;
  const Epilogue& epilogue;
  Memory& memory;
  const u32 lane = threadIdx.x % WARP, warp = warp_index(), k_tiles = ceil_div(p.k, K_TILE);
  // The last tiles move back to end with C, as TMA is slow over what it must fill with zeros.
  const u32 row0 = least(blockIdx.y * ROWS, max(p.m, ROWS) - ROWS);
  const u32 column0 = least(blockIdx.x * COLUMNS, max(p.n, COLUMNS) - COLUMNS);

  DEVICE void run() const {
    if (lane == 0) set_up();
    __syncthreads();
    await_previous_kernel(), let_next_kernel_start();
    if (warp < MULTIPLIERS) return take_registers<MULTIPLIERS_REGISTERS>(), compute();
    give_registers<FEEDERS_REGISTERS>();
    if (warp == MULTIPLIERS && is_elected()) copy_activations();
    else if (warp == MULTIPLIERS + 1 && is_elected()) copy_weights();
  }

  DEVICE void set_up() const {
    if (warp == WARPS - 1) a.prefetch(), b.prefetch();
    if (warp >= STAGES * PARTS) return;
    auto& own = memory.barriers[warp / PARTS][warp % PARTS];
    own.filled.expect(1), own.drained.expect(MULTIPLIERS), publish_barriers();
  }

  // `visit` gets a k-tile, its stage, and the parity of its lap. A lap is unrolled so that every
  // address is a constant, which saves a fifth of the instructions.
  template <class Visit> DEVICE void for_each_k_tile(Visit visit) const {
    _Pragma("unroll 1") for (u32 k_tile = 0, parity = 0;; parity ^= 1)
      UNROLLED (u32 stage = 0; stage < STAGES; ++stage) {
        visit(k_tile, stage, parity);
        if (++k_tile == k_tiles) return;
      }
  }

  DEVICE Barrier& await_room(u32 stage, u32 part, u32 parity, u32 bytes) const {
    auto& own = memory.barriers[stage][part];
    own.drained.wait(parity ^ 1), own.filled.arrive_expecting(bytes);
    return own.filled;
  }
  DEVICE void copy_activations() const {
    for_each_k_tile([&](u32 k_tile, u32 stage, u32 parity) {
      auto& to = memory.ring[stage].a;
      a.load(to, await_room(stage, OF_A, parity, sizeof(to)), BRIEFLY, {0, 2 * k_tile, row0});
    });
  }
  DEVICE void copy_weights() const {
    for_each_k_tile([&](u32 k_tile, u32 stage, u32 parity) {
      UNROLLED (u32 half = 0; half < 2; ++half) {
        auto& to = memory.ring[stage].b[half];
        Barrier& filled = await_room(stage, OF_B + half, parity, sizeof(to));
        b.load(to, filled, AS_USUAL, {0, column0, 2 * k_tile + half});
      }
    });
  }

  DEVICE void release(u32 stage, u32 part, bool is_held = true) const {
    __syncwarp();
    if (lane == 0 && is_held) memory.barriers[stage][part].drained.arrive();
  }

  DEVICE Values read(const Array<u32, 4>& places, u32 stage, u32 parity) const {
    Values own;
    memory.barriers[stage][OF_A].filled.wait(parity);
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

  DEVICE void compute() const {
    Array<u32, 4> places;  // of this lane's block, in the first stage
    const Line& line = memory.ring[0].a[warp * WARP_ROWS + lane_row(lane)][lane_block(lane) / 2];
    UNROLLED (u32 i = 0; i < 4; ++i)
      places[i] = kept(address_of(line + swizzled(lane / 2, lane % 2 * 4 + i)), lane);
    const Descriptor first = describe_rows(kept(units_of(address_of(memory.ring[0].b))));

    TileSums sums = {};
    Values own;
    if (READS_AHEAD) own = read(places, 0, 0);
    for_each_k_tile([&](u32 k_tile, u32 stage, u32 parity) {
      if (!READS_AHEAD) own = read(places, stage, parity);
      const u32 scales = scales_of(largest_of_each(largest_of(own[0]), largest_of(own[1])));
      auto start = [&](u32 half) {
        Block operands = operands_of(own, scales, half);
        const u32 units = (stage * sizeof(Stage) + half * COLUMNS * LINE_BYTES) / sizeof(Words);
        pin(operands), memory.barriers[stage][OF_B + half].filled.wait(parity), begin_products();
        UNROLLED (u32 i = 0; i < 4; ++i) wgmma(sums, operands[i], first + units + 2 * i);
        commit_products();
        // An arrival does not wait for loads, so TMA may have A only once wgmma has needed it all.
        if (half == (ROUNDS_A ? 0 : 1)) release(stage, OF_A);
      };
      const u32 last = (stage + STAGES - 1) % STAGES, next = (stage + 1) % STAGES;
      start(0);
      if (READS_AHEAD) await_products<1>(), release(last, OF_B + 1, stage || k_tile);
      start(1);
      if (READS_AHEAD && k_tile + 1 < k_tiles) own = read(places, next, parity ^ !next);
      await_products<1>(), release(stage, OF_B);
      if (!READS_AHEAD) await_products<0>(), pin(sums), release(stage, OF_B + 1);
    });
    await_products<0>(), pin(sums), store(sums);
  }

  // The decoded rows of B are in an order that gives a lane four adjacent columns of a fragment.
  DEVICE void store(const TileSums& sums) const {
    const u32 row = row0 + warp * WARP_ROWS + lane_row(lane), own0 = column0 + 4 * lane_block(lane);
    char* const first = p.c + (u64(row) * p.n + own0) * BF16_BYTES;
    UNROLLED (u32 frag = 0; frag < COLUMNS / FRAG_N; ++frag) {
      if (frag * FRAG_N >= p.n) break;
      const u32 column = own0 + frag * FRAG_N;
      const u32 fetched[] = {epilogue.fetch_adjacent(column), epilogue.fetch_adjacent(column + 2)};
      UNROLLED (u32 i = 0; i < 2; ++i) {
        auto pair = [&](u32 j) {
          const float* two = sums[2 * frag + j].item + 2 * i;
          return epilogue(to_bf16(two[0] * RESTORE, two[1] * RESTORE), fetched[j]);
        };
        char* const to = first + (u64(8 * i) * p.n + frag * FRAG_N) * BF16_BYTES;
        if (row + 8 * i < p.m) *(uint2*)to = {pair(0), pair(1)};
      }
    }
  }
};

__global__ __launch_bounds__(WARPS * WARP, 1) void predecoded(
    CONSTANT Map a, CONSTANT Map b, CONSTANT Problem p, CONSTANT Epilogue epilogue) {
  __shared__ Predecoded::Memory memory;
  Predecoded{a, b, p, epilogue, memory}.run();
}
