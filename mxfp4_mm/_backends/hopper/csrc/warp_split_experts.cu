// The kernel of warp_split.cuh for a layer of experts with very few tokens. Nothing is sorted: the
// grid's axes are the tiles across C and the pairs, and a block looks its pair's expert up itself.
//
// The FIRST product reads each pair's token, and applies the activation as it stores. If g and u
// are not INTERLEAVED, half of a block's fragments are of each.
#include "gates.cuh"
#include "prefetch.cuh"
#include "routing.cuh"

constexpr u32 PREFETCHED_K_TILES = 8;

struct Scheduler {
  static constexpr u32 FRAGS = COLUMNS / FRAG_N, HALF = FRAGS / 2;
  static constexpr bool ADJACENT = !FIRST || INTERLEAVED;
  struct Arguments {
    const Index* index;
    int* places;
    u32 experts, choices;
    Gate activate;
  } arguments;
  u64 column0;

  DEVICE u32 row0() const { return 0; }
  DEVICE u32 frag(const Problem& p, u32 own) const {
    return ADJACENT ? blockIdx.x * FRAGS + own
                    : blockIdx.x * HALF + own % HALF + own / HALF * (p.n / 2 / FRAG_N);
  }
  DEVICE static u32* staged() {
    __shared__ u32 row[COLUMNS / 2];
    return row;
  }
  DEVICE u32* word(const Problem& p, u32, u32 word, u32 own_frag) const {
    return FIRST ? staged() + own_frag * (FRAG_N / 2) + word % (FRAG_N / 2) : (u32*)p.c + word;
  }

  // Narrows the problem to the pair's row. The first product lets the second start only once the
  // indices are safe to read.
  DEVICE bool start(Problem& p) {
    const u32 pair = blockIdx.y, warp = threadIdx.x / WARP;
    if (FIRST) await_previous_kernel(), let_next_kernel_start();
    const u64 expert = __ldcg(arguments.index + pair);
    const bool is_expert = expert < arguments.experts;
    if (FIRST && blockIdx.x == 0 && threadIdx.x == 0)
      arguments.places[pair] =
          is_expert ? int(pair) : expert == arguments.experts ? SKIPPED : INVALID;
    p.m = 1, column0 = expert * p.n;
    p.a += u64(FIRST ? pair / arguments.choices : pair) * p.a_pitch;
    p.c += u64(pair) * (FIRST ? p.n / 2 : p.n) * BF16_BYTES;
    p.b += weights_before(expert, p), p.scales += scales_before(expert, p);
    if (is_expert && warp < FRAGS && frag(p, warp) < p.n / FRAG_N)
      prefetch_weights(p, frag(p, warp), PREFETCHED_K_TILES);
    if (!FIRST) await_previous_kernel(), let_next_kernel_start();
    return is_expert;
  }

  DEVICE void finish(const Problem& p) const {
    if (!FIRST) return;
    __syncthreads();
    const u32 own = threadIdx.x, column = blockIdx.x * (COLUMNS / 2) + own;
    if (own >= COLUMNS / 2 || column >= p.n / 2) return;
    const unsigned short* row = (const unsigned short*)staged();
    const u32 g = row[INTERLEAVED ? 2 * own : own];
    const u32 u = row[INTERLEAVED ? 2 * own + 1 : own + COLUMNS / 2];
    ((unsigned short*)p.c)[column] = to_bf16(arguments.activate(half_of(g, 0), half_of(u, 0)), 0);
  }
};

#include "warp_split.cuh"
