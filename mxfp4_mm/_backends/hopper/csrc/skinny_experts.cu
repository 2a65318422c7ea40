// The kernel of skinny.cuh for a layer of experts with few tokens. Nothing is sorted beforehand:
// each block reads all the indices, and so finds the groups, which are up to ROWS pairs with one
// expert. The groups share the blocks equally.
//
// The FIRST product reads each pair's token, and applies the activation as it stores.
#include "gates.cuh"
#include "prefetch.cuh"
#include "routing.cuh"

constexpr u32 MOST_PAIRS = 32;  // a lane for each

struct Scheduler {
  static constexpr bool PAIRED = FIRST && !INTERLEAVED, HAS_WAITED = FIRST;
  struct Arguments {
    const Index* index;
    int* places;
    u32 experts, choices;
    Gate activate;
  } arguments;
  u32 rows, frags, frag0;
  u64 column0;

  struct Row { u32 of_a, of_c; };
  DEVICE static Row* listed() {
    __shared__ Row list[ROWS];
    return list;
  }

  // The first product lets the second start only once the indices are safe to read.
  DEVICE bool start(Problem& p) {
    const u32 lane = threadIdx.x % WARP, lanes_before = (1 << lane) - 1;
    if (FIRST) await_previous_kernel();
    const u64 index = lane < p.m ? __ldcg(arguments.index + lane) : arguments.experts;
    const bool is_expert = index < arguments.experts;
    if (FIRST && blockIdx.x == 0 && threadIdx.x < p.m)
      arguments.places[lane] = is_expert ? int(lane) : index == arguments.experts ? SKIPPED : INVALID;

    const u32 rank = __popc(__match_any_sync(~0u, is_expert ? u32(index) : ~0u) & lanes_before);
    const bool leads = is_expert && rank % ROWS == 0;
    const u32 leaders = __ballot_sync(~0u, leads), groups = max(__popc(leaders), 1);
    const u32 group = blockIdx.x % groups, part = blockIdx.x / groups, parts = gridDim.x / groups;
    const u32 unit = 1 + PAIRED, units = p.n / FRAG_N / unit;
    if (!leaders || part >= parts) return leave();
    frag0 = part * units / parts, frags = ((part + 1) * units / parts - frag0) * unit;
    if (!frags) return leave();

    const u32 leader = __ffs(__ballot_sync(~0u, leads && __popc(leaders & lanes_before) == group)) - 1;
    const u32 expert = __shfl_sync(~0u, u32(index), leader);
    const u32 row = rank - __shfl_sync(~0u, rank, leader);
    const bool is_own = index == expert && row < ROWS;
    rows = __popc(__ballot_sync(~0u, is_own));
    if (is_own && threadIdx.x < WARP) listed()[row] = {FIRST ? lane / arguments.choices : lane, lane};
    __syncthreads();
    column0 = u64(expert) * p.n;
    p.b += weights_before(expert, p), p.scales += scales_before(expert, p);
    return true;
  }
  // If every block left at once, the launch would end before the one ahead of it.
  DEVICE static bool leave() {
    if (blockIdx.x == 0) await_previous_kernel();
    return false;
  }

  DEVICE u32 frag(const Problem& p, u32 own) const {
    return PAIRED ? frag0 + own / 2 + own % 2 * (p.n / 2 / FRAG_N) : frag0 + own;
  }
  DEVICE const char* row_of_a(const Problem& p, u32 row) const {
    return p.a + listed()[row].of_a * p.a_pitch;
  }
  DEVICE void store(const Problem& p, u32 row, u32 column, u32 pair) const {
    const u32 at = listed()[row].of_c * p.n;
    if (!FIRST) ((u32*)p.c)[(at + column) / 2] = pair;
    else ((unsigned short*)p.c)[at / 2 + (PAIRED ? column : column / 2)] =
        to_bf16(arguments.activate(half_of(pair, 0), half_of(pair, 1)), 0);
  }
};

#include "skinny.cuh"
