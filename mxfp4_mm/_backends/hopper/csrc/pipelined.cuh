// For large products. A and B arrive by TMA, and the warps only decode B, in registers, and
// multiply. The file that includes this one has defined the MainLoop that does so, and the
// WeightTile that it reads.
//
//   A         --TMA--> | ring of | --> wgmma --> sums --> staging --> C
//   B, scales --TMA--> | stages  | --> decode --^     `-> or, if k is split, to the cluster
//
// A block works on tiles of ROWS x COLUMNS of C, and RESIDENT blocks share a multiprocessor. If k
// is whole a block takes tile after tile, and the ring fills for the next while one is stored. If
// not, a cluster has one tile. One warp for each fragment of B multiplies, in groups of four. Two
// more warps start the copies, and the Preparers may add some that make A ready.
#pragma once
#include "epilogues.cuh"
#include "preparers.cuh"
#include "splits.cuh"

constexpr u32 MOST_GROUPED_SPLIT_ROWS = 32;
constexpr bool MAY_SPLIT = !Scheduler::RAGGED || ROWS <= MOST_GROUPED_SPLIT_ROWS;
constexpr u32 PREFETCHED_K_TILES = 2;  // more delay the first loads, and measured slower

// Where the sums need it, whole groups of other warps give registers to those that multiply.
constexpr bool TAKES_REGISTERS =
    ROWS * MainLoop::SUMS_PER_OUTPUT * GROUPS > 288 || Preparers::SPARE_REGISTERS;
constexpr u32 FEEDERS = TAKES_REGISTERS ? GROUP_WARPS : 2;
constexpr u32 WARPS = FRAGS_N + FEEDERS + Preparers::SPARE_WARPS;
constexpr u32 MULTIPLIERS_REGISTERS =
    (all_registers(WARPS) - Preparers::REGISTERS - Preparers::SPARE_REGISTERS) / GROUPS;

template <u32 REGISTERS> DEVICE void keep_only() {
  if constexpr (TAKES_REGISTERS && REGISTERS) give_registers<REGISTERS>();
}

typedef MainLoop::Stage Stage;
typedef Line Staging[GROUPS][LENDS_STAGE ? 1 : ROWS];
DEVICE constexpr u32 shared_bytes(u32 blocks) { return (228 / blocks - 1) << 10; }
constexpr u32 BESIDE_RING = sizeof(Staging) + Preparers::SHARED_BYTES +
                            ceil_div(sizeof(MainLoop::Memory) + 768, 1024) * 1024;
constexpr u32 STAGES = least((shared_bytes(RESIDENT) - BESIDE_RING) / sizeof(Stage), 8);

struct Pipelined {
  struct Memory {
    union {
      struct { Stage ring[STAGES]; Staging staging; };
      Splits<FRAGS_M>::Inbox inboxes[MAY_SPLIT ? 2 * FRAGS_N + MOST_SPLITS : 1];
      // Or a launch that starts early may put more blocks on the multiprocessors that are free.
      char too_much_for_more[shared_bytes(RESIDENT + 1)];
    };
    MainLoop::Memory of_loop;
    Ring<Stage, STAGES>::Barriers barriers[STAGES];
    Splits<FRAGS_M> splits[FRAGS_N];
    Preparers::Memory of_preparers;
  };
  static_assert(sizeof(Memory) <= shared_bytes(RESIDENT));

  const Inputs& in;
  const Map& c;
  const Preparers::Source& source;
  const Scheduler& scheduler;
  const Epilogue& epilogue;
  const Preparers& preparers;
  const MainLoop::Arguments& arguments;
  Memory& memory;
  const Problem& p = in.p;
  const u32 lane = in.lane, warp = in.warp, group = warp / GROUP_WARPS;
  MainLoop loop{in, arguments, memory.of_loop};
  Ring<Stage, STAGES> ring{memory.ring, memory.barriers};

  DEVICE void run() {
    if (group < GROUPS) preparers.foresee(*this);
    if (group < GROUPS && lane == 0) set_up_barriers();
    else if (warp == FRAGS_N && lane == 0) in.b.prefetch(), in.scales.prefetch(), c.prefetch();
    else if (warp == FRAGS_N + 1 && lane == 0) preparers.prefetch(source), in.a.prefetch();
    __syncthreads();
    if (group < GROUPS) multiply_tiles();
    else if (!Preparers::SPARE_WARPS || warp < FRAGS_N + FEEDERS) feed_ring(warp - FRAGS_N);
    else prepare(warp - FRAGS_N - FEEDERS);
  }

  // A few for each warp: one warp could set them up only one after another.
  DEVICE void set_up_barriers() {
    UNROLLED (u32 first = 0; first < STAGES; first += FRAGS_N)
      if (auto* own = memory.barriers + first + warp; first + warp < STAGES) {
        own->landed.expect(1), own->filled.expect(1 + Preparers::ARRIVALS);
        own->drained.expect(FRAGS_N);
      }
    memory.splits[warp].set_up_barrier(), memory.of_loop.set_up(warp);
    publish_barriers();
  }

  DEVICE void multiply_tiles() {
    await_previous_kernel(), let_next_kernel_start();
    if constexpr (TAKES_REGISTERS) take_registers<MULTIPLIERS_REGISTERS>();
    preparers.start(*this);
    scheduler.for_each_tile(p, [&](const Tile& tile) { compute(tile); });
    await_sources_read();
    loop.finish(*this);
  }

  DEVICE void feed_ring(u32 own_warp) {
    keep_only<Preparers::REGISTERS>();
    if (own_warp == 1 && is_elected())
      if (const Tile first = scheduler.foreseen(p); first.rows) prefetch_weights(first);
    await_previous_kernel(), let_next_kernel_start();
    if (own_warp == 0) preparers.copy(*this);
    else if (own_warp == 2) preparers.count(memory.of_preparers, lane);
    else if (own_warp == 1 && is_elected())
      fill_ring([&](Stage& to, auto& barriers, const Tile& tile, u32 k_tile) {
        copy_weights(to.weights, barriers.filled, tile, k_tile);
      });
  }

  DEVICE void prepare(u32 own_warp) {
    keep_only<Preparers::SPARE_REGISTERS>();
    preparers.prepare(*this, own_warp);
  }

  DEVICE void prefetch_weights(const Tile& tile) const {
    UNROLLED (u32 i = 0; i < PREFETCHED_K_TILES; ++i) {
      const Corners own = WeightTile::corners(p, tile, in.k_tile0 + i);
      in.b.prefetch(own.codes), in.scales.prefetch(own.scales);
    }
  }

  DEVICE void copy_weights(WeightTile& to, Barrier& done, const Tile& tile, u32 k_tile) const {
    const Corners own = WeightTile::corners(p, tile, k_tile);
    done.arrive_expecting(sizeof(WeightTile));
    in.b.load(to.b, done, tile.shares_weights ? AS_USUAL : BRIEFLY, own.codes);
    in.scales.load(to.scale_tiles, done, AS_USUAL, own.scales);
  }

  template <class Copy> DEVICE void fill_ring(Copy copy) {
    scheduler.for_each_tile(p, [&](const Tile& tile) {
      _Pragma("unroll 1") for (u32 k_tile = in.k_tile0; k_tile < in.end_k_tile; ++k_tile) {
        ring.await_drained();
        copy(ring.current(), ring.barriers(), tile, k_tile), ring.advance();
      }
    });
  }

  DEVICE void compute(const Tile& tile) {
    if (Scheduler::RAGGED) epilogue.prefetch(column_of(tile, 0));
    Sums sums[FRAGS_M] = {};
    loop.multiply(sums, ring, tile);
    if (MAY_SPLIT && gridDim.z > 1) add_splits(sums, tile);
    else store(sums, tile);
  }

  // A column of this warp's, as the epilogue counts them.
  DEVICE u64 column_of(const Tile& tile, u32 own) const {
    return u64(tile.expert) * p.n + least((tile.frag0 + warp) * FRAG_N + own, p.n - 2 + own % 2);
  }

  // A lane has two rows of two columns, which are 8 apart. If the loop is INTERLEAVED they are
  // adjacent, and two warps take turns along their 32 columns: this is then where a lane's lie.
  DEVICE u32 interleaved_column() const {
    return warp / 2 * 32 + lane_row(lane) * 4 + warp % 2 * 2;
  }

  // The sums go by way of shared memory, so that whole lines are stored.
  DEVICE void store(const Sums (&sums)[FRAGS_M], const Tile& tile) const {
    constexpr u32 GROUP_COLUMNS = GROUP_WARPS * FRAG_N;
    const u32 thread = threadIdx.x % GROUP_THREADS;
    const u32 column0 = tile.frag0 * FRAG_N + group * GROUP_COLUMNS;
    Line* const staging = LENDS_STAGE ? (Line*)&ring.last() + group * ROWS : memory.staging[group];
    const u32 fetched[] = {epilogue.fetch(column_of(tile, lane_row(lane))),
                           epilogue.fetch(column_of(tile, lane_row(lane) + 8))};
    if constexpr (LENDS_STAGE) {
      meet<FRAGS_N>();  // as every group has read all of that stage
    } else {
      if (!Scheduler::RAGGED && thread == 0) await_sources_read();
      in.sync_own_group();
    }
    if constexpr (MainLoop::INTERLEAVED) {
      const u32 word = interleaved_column() % GROUP_COLUMNS / 2;
      UNROLLED (u32 i = 0; i < 2 * FRAGS_M; ++i) {
        const u32 row = 2 * lane_block(lane) + i % 2;
        staging[i / 2 * FRAG_M + row][swizzled(row, word / 4)].word[word % 4] =
            to_bf16(sums[i / 2].item[i % 2], sums[i / 2].item[i % 2 + 2]);
      }
    } else {
      const u32 row = lane / 16 * FRAG_M + lane % FRAG_M;
      const u32 unit = swizzled(row, warp % GROUP_WARPS * 2 + lane / 8 % 2);
      UNROLLED (u32 f = 0; f < FRAGS_M; f += 2) {
        if (Scheduler::RAGGED && f * FRAG_M >= tile.rows) break;
        Words pairs;
        UNROLLED (u32 i = 0; i < 4; ++i) {
          const float* two = sums[f + i / 2].item + i % 2 * 2;
          pairs.word[i] = epilogue(to_bf16(two[0], two[1]), fetched[i % 2]);
        }
        store_transposed(address_of(&staging[f * FRAG_M + row][unit]), pairs);
      }
    }
    if constexpr (Scheduler::RAGGED) {  // TMA would write the rows below the tile too
      in.sync_own_group();
      const u32 first = thread / 8, unit = thread % 8, column = column0 + unit * 8;
      Words* to = (Words*)(p.c + (u64(tile.row0 + first) * p.n + column) * BF16_BYTES);
      const u32 rows = column < p.n ? tile.rows : 0;
      UNROLLED (u32 row = 0; row < ROWS; row += 16, to += 2 * p.n)
        if (row + first < rows) *to = staging[row + first][swizzled(first, unit)];
    } else {
      publish_shared(), in.sync_own_group();
      if (thread == 0) c.store(staging, column0 / 2, tile.row0);
    }
  }

  // The sums are sent into the memory that was the ring.
  DEVICE void add_splits(Sums (&sums)[FRAGS_M], const Tile& tile) const {
    preparers.leave_ring(), reach_cluster();
    // Unless they are adjacent already, two lanes will trade columns to make them so.
    const bool is_odd = lane_row(lane) % 2;
    const u32 adjacent = lane_row(lane) + 7 * is_odd;
    const u32 fetched = epilogue.fetch_adjacent(column_of(tile, adjacent));
    const u32 own = MainLoop::INTERLEAVED ? interleaved_column() : warp * FRAG_N + adjacent;
    const u32 column = tile.frag0 * FRAG_N + own;
    // Two tiles would add a row's splits in different orders, so only one may store it.
    const u32 rows = (tile.frag0 + warp) * FRAG_N < p.n ? Scheduler::own_rows(p, tile) : 0;
    if (lane < 2) memory.splits[warp].find_route(warp, lane, memory.inboxes);
    await_cluster();
    memory.splits[warp].add(sums, lane, [&](u32 row0) {
      const FragmentStore store(p, tile.row0, rows, row0, column, lane, fetched);
      return [=](u32 f, Sums total) {
        UNROLLED (u32 row = 0; row < 2 * !MainLoop::INTERLEAVED; ++row) {
          float &low = total.item[row], &high = total.item[row + 2];
          const float traded = __shfl_xor_sync(~0u, is_odd ? low : high, 4);
          low = is_odd ? traded : low, high = is_odd ? high : traded;
        }
        store(f, total, 1, epilogue);
      };
    });
  }
};

__global__ __launch_bounds__(WARPS * WARP, RESIDENT) void pipelined(
    CONSTANT Map a, CONSTANT Map b, CONSTANT Map scales, CONSTANT Map c,
    CONSTANT Preparers::Source source, CONSTANT Problem p, CONSTANT Scheduler scheduler,
    CONSTANT Epilogue epilogue, CONSTANT Preparers preparers,
    CONSTANT MainLoop::Arguments arguments, u32 split_k_tiles) {
  __shared__ Pipelined::Memory memory;
  const Inputs in{p, a, b, scales, split_k_tiles};
  Pipelined{in, c, source, scheduler, epilogue, preparers, arguments, memory}.run();
}
