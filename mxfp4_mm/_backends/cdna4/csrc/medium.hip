// For some hundreds of rows: the split-K kernel's main loop with k left whole, and tiles so large
// that one round of them covers C. The L2s' bandwidth bounds it, and not memory's latency.
#include "bias.cuh"
#include "fp4_operands.cuh"
#include "prologues.cuh"

constexpr u32 WIDEST_PAIRS = 8, STAGE_K_TILES = 4;
constexpr u32 MEDIUM_PHASES = 2;  // with so few, misses and hits in L2 overlap for half of k
typedef SplitK<TILE_ROWS, STAGE_K_TILES, CACHED, ONCE, Unsplit, WIDEST_PAIRS> Medium;

// A wide tile's loads of B keep the queue full, so a quantiser that loaded its next stage before
// the barrier would keep the other waves from the stage that it has just put.
DEVICE void feed_after_barriers(Quantiser<TILE_ROWS, STAGE_K_TILES>& quantiser, const Medium& own) {
  const Prologue prologue{nullptr, 0, own.lane, [] {}};
  for (u32 stage = own.first_stage, left = own.stages; left--; stage = own.after(stage)) {
    quantiser.load(stage);
    quantiser.put(own.memory.quantised[left % 2], prologue, [](u32) {});
    sync_group();
  }
}

template <class... More>
__global__ __launch_bounds__(Medium::MOST_THREADS) void medium(
    const char* a, const char* b, const char* scales, const char* matrix, u32 a_pitch, u32 m, u32 n,
    u32 k, u32 pairs, char* c, More... more) {
  __shared__ Medium::Memory memory;
  if (group_x() * pairs * 2 * FRAG_N >= n) return;
  const u32 phase = (group_x() / DIES + group_y()) % MEDIUM_PHASES;
  const u32 apart = ceil_div(k, STAGE_K_TILES * K_TILE) / MEDIUM_PHASES;
  const Medium own{.p = {a, b, scales, c, a_pitch, m, n, k}, .d = {pairs}, .memory = memory,
                   .first_stage = phase * apart};
  // The likely way's code comes first, so A is asked for before B fills the queue.
  if (__builtin_expect(own.wave >= QUANTISERS, false)) return own.run(more...);
  const Buffer rows{a + u64(own.row0) * a_pitch, (own.rows - 1) * a_pitch + k * BF16_BYTES};
  auto start_of = [&](u32 row) { return row * a_pitch; };
  Quantiser<TILE_ROWS, STAGE_K_TILES> quantiser{rows, k, own.lane, own.wave, start_of};
  // A rotation takes so long that its loads must overlap it.
  const bool overlaps = !__is_same(Prologue, Unrotated) || pairs <= MOST_PAIRS;
  if (__builtin_expect(overlaps, false)) return quantiser.feed(own, matrix);
  feed_after_barriers(quantiser, own);
}
