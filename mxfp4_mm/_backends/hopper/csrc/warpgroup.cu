// Hopper has to decode B and round A in software, so from a few dozen rows up it needs a kernel
// that does each once for a large tile of C, and keeps wgmma busy meanwhile.
//
// A block has a tile of ROWS x COLUMNS. Each of its MULTIPLIERS decodes one or two fragments of B,
// and multiplies. Other warps round A for all of them, into a ring. The blocks of a cluster divide
// k between them. If it IS_PAIRED there are two, and each has more than PUT_OFF k-tiles.
#include "epilogues.cuh"
#include "fragment_stream.cuh"
#include "head_start.cuh"
#include "pair.cuh"
#include "rounder.cuh"
#include "splits.cuh"
#include "turns.cuh"

constexpr u32 TALLEST_LOW = 64;  // rows of a tile
constexpr u32 FRAGS_M = ROWS / FRAG_M, FRAGS_N = COLUMNS / FRAG_N;
constexpr u32 OWN_FRAGS = COLUMNS > 192 ? 2 : 1, MULTIPLIERS = FRAGS_N / OWN_FRAGS;
constexpr u32 GROUPS = MULTIPLIERS / GROUP_WARPS, STAGES = ROWS > TALLEST_LOW ? 2 : 4;
// A takes longer to come than half a k-tile lasts, but large tiles lack the registers for more.
constexpr u32 BATCH = ROWS > TALLEST_LOW && (ROWS <= 96 || COLUMNS <= 128) ? 2 : 1;
// To round and multiply a whole k-tile of a wide tile takes as long as a load from memory.
constexpr bool PREFETCHES_A = !ROUNDS_A || BATCH == 1 || COLUMNS <= 128;
typedef Rounder<FRAGS_M, STAGES, BATCH, PREFETCHES_A> Rounding;
typedef FragmentStream<OWN_FRAGS> Stream;
typedef Splits<FRAGS_M>::Inbox Inbox;  // the launch makes room for as many as are sent
typedef Pair<OWN_FRAGS, FRAGS_M, Rounding::Ring> Pairing;

// On these tiles, decoding and multiplying take about as long as each other, and overlap least.
constexpr bool TAKES_TURNS = ROWS > 32 && ROWS <= TALLEST_LOW && GROUPS > 1;
// Lower tiles have fewer sums to send, and no registers to spare.
constexpr bool GIVES_HEAD_START = GROUPS == 3 && ROWS > 96;
// Where a k-tile takes long enough, the weights' copies can wait until wgmma has been started.
constexpr bool REFILLS_LATE = ROWS >= TALLEST_LOW;

// Where they need them, the groups that multiply take registers from the two that round.
constexpr bool TAKES_REGISTERS = ROWS * COLUMNS > 96 * 192 || IS_PAIRED;
constexpr u32 WARPS = MULTIPLIERS + Rounding::WARPS;
constexpr u32 ROUNDERS_REGISTERS = BATCH > 1 ? 96 : 56;
constexpr u32 MULTIPLIERS_REGISTERS =
    (all_registers(WARPS) - 2 * ROUNDERS_REGISTERS) / GROUPS / 8 * 8;
constexpr u32 DECODED_AT_ONCE = GROUPS > 2 && ROWS > TALLEST_LOW ? 4 : 8;  // of a k-tile's eight

// With what the prologue stages, this is more than half of a multiprocessor's shared memory.
constexpr u32 OVER_HALF = (115 << 10) - least(Prologue::SHARED_BYTES, 114 << 10);

struct Warpgroup {
  struct Memory {
    union {
      struct { Rounding::Ring ring; Stream::Memory streams[MULTIPLIERS]; };
      // Or a launch that starts early may put two blocks on each multiprocessor that is free.
      char too_much_for_two[COLUMNS > 64 ? OVER_HALF : 1];
    };
    union { Splits<FRAGS_M> splits[FRAGS_N]; Barrier delivered[MULTIPLIERS]; };
  };

  const Problem p;
  const Prologue prologue;
  const Epilogue epilogue;
  const u32 split_k_tiles;
  Memory& memory;
  Inbox* const inboxes;
  const u32 lane = threadIdx.x % WARP, warp = warp_index();

  // The scheduler: the grid's axes are the tiles across C, the tiles down it, and the splits of k.
  const u32 row0 = blockIdx.y * ROWS, k_tile0 = blockIdx.z * split_k_tiles;
  // The second block of a pair swaps the halves, so that in both it is the first that stays.
  const u32 swap = IS_PAIRED ? blockIdx.z : 0;
  const Slab slab{row0, least(p.m - row0, ROWS), OWN_FRAGS > 1 ? 0 : swap * (ROWS / 2), k_tile0,
                  least(p.k - k_tile0 * K_TILE, split_k_tiles * K_TILE)};
  const u32 frag0 = blockIdx.x * FRAGS_N + warp * OWN_FRAGS + swap % OWN_FRAGS;

  DEVICE void run() {
    await_previous_kernel(), let_next_kernel_start();
    if (warp < MULTIPLIERS) multiply_fragments();
    else round_activations(warp - MULTIPLIERS);
  }

  // Every warp calls this once its first loads are on their way.
  template <class Work> DEVICE void await_barriers(Work while_cluster_meets) {
    meet_all();
    if (gridDim.z > 1) reach_cluster(), while_cluster_meets(), await_cluster();
  }

  DEVICE void round_activations(u32 index) {
    if constexpr (TAKES_REGISTERS) give_registers<ROUNDERS_REGISTERS>();  // would wait for loads
    Rounding rounder(p, slab, index, lane);
    prologue.stage(index, WARPS), await_barriers([] {});
    rounder.run(memory.ring, prologue);
  }

  // For a fragment of B, from that row on.
  DEVICE auto store_of(u32 frag, u32 row) const {
    const u32 column = frag * FRAG_N + 2 * lane_row(lane);
    const FragmentStore store(p, row0, column < p.n ? slab.rows : 0, row, column, lane,
                              epilogue.fetch_adjacent(least(column, p.n - 2)));
    return [=](u32 f, const Sums& total) { store(f, total, RESTORE, epilogue); };
  }

  DEVICE void multiply_fragments() {
    auto* const splits = memory.splits + warp * OWN_FRAGS;
    Stream stream(p, frag0, k_tile0, slab.length, memory.streams[warp], lane);
    if (lane == 0) {
      if (auto* own = memory.ring.barriers + warp; warp < STAGES)
        own->filled.expect(Rounding::PER_K_TILE), own->drained.expect(MULTIPLIERS);
      if (IS_PAIRED) Pairing::set_up(memory.delivered[warp]);
      else UNROLLED (u32 i = 0; i < OWN_FRAGS; ++i) splits[i].set_up_barrier();
      publish_barriers();
    }
    if (Prologue::IS_WIDE) prologue.stage(WARPS - MULTIPLIERS + warp, WARPS);
    await_barriers([&] {
      if (!IS_PAIRED && lane < 2 * OWN_FRAGS)
        splits[lane / 2].find_route(warp * OWN_FRAGS + lane / 2, lane % 2, inboxes);
    });
    stream.fill(lane);
    if constexpr (TAKES_REGISTERS) take_registers<MULTIPLIERS_REGISTERS>();
    epilogue.prefetch(least(frag0 * FRAG_N, p.n - 2));

    const Turns<TAKES_TURNS * GROUPS> turns;
    Sums sums[OWN_FRAGS][FRAGS_M] = {};
    const u32 k_tiles = slab.k_tiles() - IS_PAIRED * PUT_OFF;
    turns.begin(), multiply(sums, stream, turns, k_tiles);
    if constexpr (IS_PAIRED) {
      const auto& inbox = ((Pairing::Inbox*)inboxes)[warp];
      Pairing{memory.ring, stream, inbox, memory.delivered[warp], k_tiles, lane}.finish(
          sums, [&] { return store_of(frag0, slab.top); });
    } else {
      stream.finish();
      UNROLLED (u32 i = 0; i < OWN_FRAGS; ++i)
        splits[i].add(sums[i], lane, [&](u32 row) { return store_of(frag0 + i, row); });
    }
    turns.end();
  }

  template <class Turns>
  DEVICE void multiply(Sums (&sums)[OWN_FRAGS][FRAGS_M], Stream& stream, const Turns& turns,
                       u32 k_tiles) {
    auto& ring = memory.ring;
    const u32 start = ring.start();
    const HeadStart<GIVES_HEAD_START> head_start(k_tiles);
    u32 k_tile = 0;
    auto step = [&](u32 ahead) {
      auto& stage = ring.barriers_of(k_tile, ahead);
      stream.await<1>();
      UNROLLED (u32 frag = 0; frag < OWN_FRAGS; ++frag) {
        const auto own = stream.take(ahead, frag);
        const bool is_last = frag == OWN_FRAGS - 1;
        if (is_last && !REFILLS_LATE) stream.refill(k_tile + ahead, ahead);
        UNROLLED (u32 first = 0; first < 8; first += DECODED_AT_ONCE) {
          auto weights = decode<DECODED_AT_ONCE>(own.codes, own.scales, first);
          pin(weights);
          if (frag + first == 0)
            stage.filled.wait(ring.parity_of(k_tile)), head_start.await(k_tile + ahead);
          turns.take(), begin_products();
          UNROLLED (u32 i = first; i < first + DECODED_AT_ONCE; ++i) {
            if (i == 6) turns.pass_on();  // early, so that the next group leaves the unit no gap
            wgmma<true>(sums[frag], weights[i - first], ring.operand(start, k_tile, ahead, i));
          }
          commit_products();
          if (first + DECODED_AT_ONCE == 8) head_start.leave(k_tile + ahead);
          if (is_last && REFILLS_LATE && first == 0) stream.refill(k_tile + ahead, ahead);
          await_products<0>(), pin(sums[frag]);
        }
      }
      if (lane == 0) stage.drained.arrive();
    };
    _Pragma("unroll 1") do {
      step(0);
      if (k_tile + 1 < k_tiles) step(1);
    } while ((k_tile += 2) < k_tiles);
  }
};

__global__ __launch_bounds__(WARPS * WARP, 1) void warpgroup(
    Problem p, Prologue prologue, Epilogue epilogue, u32 split_k_tiles) {
  __shared__ Warpgroup::Memory memory;
  extern __shared__ Inbox inboxes[];
  Warpgroup{p, prologue, epilogue, split_k_tiles, memory, inboxes}.run();
}
