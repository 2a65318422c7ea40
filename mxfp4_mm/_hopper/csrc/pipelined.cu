// For large products. A first launch rounds A once. Here A and B then arrive by TMA, and the warps
// only decode B, in registers, and multiply.
//
//   scratch --TMA--> | ring of   | --> wgmma --> sums --> staging --TMA--> C
//   B, scales -TMA-> | stages    | --> decode --^     `-> or, if k is split, to the cluster
//
// A block works on pieces of ROWS x COLUMNS of C. If k is whole it takes piece after piece, and
// the ring fills for the next while one is stored. If not, a cluster has one piece.
#include "stage.cuh"

constexpr u32 GROUP_WARPS = 4, GROUP_THREADS = GROUP_WARPS * WAVE;
constexpr u32 SHARED_BYTES = 227 << 10, MOST_CLUSTER = 8;

struct Arguments {
  Problem p;
  const char* bias;
  Factors factors;
  u32 split_steps, across, down;
  Map a, b, scales, c;
};

// One warp a tile multiplies, in groups of four. Two warps of one more group start the copies.
template <u32 ROWS, u32 COLUMNS>
struct Pipelined {
  static constexpr u32 BANDS = ROWS / BAND, TILES = COLUMNS / TILE, GROUPS = TILES / GROUP_WARPS;
  static constexpr u32 THREADS = (GROUPS + 1) * GROUP_THREADS;
  // Where the sums need it, the group that only copies gives registers to the others.
  static constexpr bool TAKES_REGISTERS = ROWS * (MODE == NARROWED ? 2 : 1) * GROUPS > 288;
  static constexpr u32 COPIERS_REGISTERS = GROUPS == 2 ? 40 : 32;
  static constexpr u32 MULTIPLIERS_REGISTERS = GROUPS == 2 ? 232 : 160;
  typedef Stage<ROWS, TILES> Step;
  typedef Line Staging[GROUPS][ROWS];
  struct alignas(16) PieceFactors { float of_a[ROWS], of_b[COLUMNS]; };  // FP8's
  static constexpr u32 BESIDE_RING = sizeof(Staging) + (MODE == NARROWED ? 3 : 1) * 1024;
  static constexpr u32 STAGES = least((SHARED_BYTES - BESIDE_RING) / sizeof(Step), 8);
  struct Memory {
    union {
      struct { Step ring[STAGES]; Staging staging; };
      Sums inbox[TILES][BANDS + MOST_CLUSTER - 1][WAVE];
    };
    PieceFactors factors[MODE == NARROWED ? 2 : 0];  // of this piece and the next
    Barrier filled[STAGES], drained[STAGES], delivered[TILES], factors_read[2];
    bool must_mend[TILES];
  };
  // Over half, or a launch that starts early may put two blocks on one multiprocessor.
  static constexpr u32 SHARED = sizeof(Memory) > SHARED_BYTES / 2 ? sizeof(Memory) : SHARED_BYTES;
  static_assert(SHARED <= SHARED_BYTES);

  const Arguments& in;
  Memory& memory;
  const Problem& p = in.p;
  const u32 lane = threadIdx.x % WAVE, warp = wave_index(), group = warp / GROUP_WARPS;
  const u32 step0 = blockIdx.z * in.split_steps;
  const u32 end_step = least(step0 + in.split_steps, ceil_div(p.k, STEP));
  u32 stage = 0, round = 0, earlier_pieces = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, ++round;
  }

  // Pieces go down strips of a few rows, so that those in work at once share A and B in L2.
  DEVICE u32 pieces() const { return in.across * in.down; }
  template <class Visit> DEVICE void at_piece(u32 piece, Visit visit) const {
    constexpr u32 STRIP = 8;
    const u32 top = piece / (STRIP * in.across) * STRIP, height = least(in.down - top, STRIP);
    const u32 within = piece - top * in.across;
    visit((top + within % height) * ROWS, within / height * TILES);
  }
  template <class Visit> DEVICE void for_each_piece(Visit visit) const {
    _Pragma("unroll 1") for (u32 piece = blockIdx.x; piece < pieces(); piece += gridDim.x)
      at_piece(piece, visit);
  }

  template <class Copy> DEVICE void fill_ring(Copy copy) {
    for_each_piece([&](u32 row0, u32 tile0) {
      for (u32 step = step0; step < end_step; ++step, advance()) {
        if (round > 0) memory.drained[stage].wait(round - 1);
        copy(memory.ring[stage], memory.filled[stage], row0, tile0, step);
      }
    });
  }

  DEVICE void copy_weights() {
    const Keep keep = in.down == 1 ? BRIEFLY : AS_USUAL;
    fill_ring([&](Step& to, Barrier& done, u32, u32 tile0, u32 step) {
      done.arrive_expecting(sizeof(to.b) + sizeof(to.patches));
      in.b.load(to.b, done, keep, 0, step * B_LINES, tile0);
      in.scales.load(to.patches, done, AS_USUAL, step / 2 * (PATCH_BYTES / 4), tile0 / 2);
    });
  }

  DEVICE void copy_activations() {
    await_previous_kernel();
    fill_ring([&](Step& to, Barrier& done, u32 row0, u32 tile0, u32 step) {
      const bool with_factors = MODE == NARROWED && step == step0;
      done.arrive_expecting(sizeof(to.a) + with_factors * sizeof(PieceFactors));
      UNROLLED (u32 line = 0; line < A_LINES; ++line)
        in.a.load(to.a[line], done, AS_USUAL, (step * A_LINES + line) * LINE_WORDS, row0);
      if (!with_factors) return;
      if (earlier_pieces >= 2) memory.factors_read[earlier_pieces % 2].wait(earlier_pieces / 2 - 1);
      PieceFactors& own = memory.factors[earlier_pieces++ % 2];
      load_bytes(own.of_a, done, in.factors.of_a + row0, sizeof(own.of_a));
      load_bytes(own.of_b, done, in.factors.of_b + tile0 * TILE, sizeof(own.of_b));
    });
  }

  DEVICE void release(u32 which) const {
    sync_wave();
    if (lane == 0) memory.drained[which].arrive();
  }
  DEVICE void sync_own_group() const {
    asm volatile("barrier.sync %0, %1;" ::"r"(1 + group), "n"(GROUP_THREADS) : "memory");
  }

  // Half a step is decoded while the half before it multiplies.
  DEVICE void multiply_bf16(Sums (&sums)[BANDS], u32 tile) {
    const Place own{warp, lane};
    // Past the edges the codes read as zero, but the scales may be NaN.
    const u32 own_steps = tile * TILE < p.n ? (p.k / BLOCK + 3 - lane_block(lane)) / 4 : 0;
    u32 previous = 0;
    for (u32 step = step0; step < end_step; ++step, previous = stage, advance()) {
      const Step& from = memory.ring[stage];
      memory.filled[stage].wait(round);
      const auto codes = from.codes(own);
      const auto scales = from.scales(own, step, step < own_steps);
      UNROLLED (u32 half = 0; half < 2; ++half) {
        Block weights = decode_half(codes, scales, half);
        pin(weights), begin_products();
        UNROLLED (u32 i = 0; i < 4; ++i)
          wgmma(sums, weights[i], describe(from.a) + (half * ROWS * 8 + 2 * i));
        commit_products(), await_products<1>();
        if (half == 0 && step > step0) release(previous);
      }
    }
    await_products<0>(), release(previous), pin(sums);
    UNROLLED (u32 i = 0; i < BANDS * 4; ++i) sums[i / 4].item[i % 4] *= RESTORE_SUMS;
  }

  // The same on the FP8 unit. Its sums are short, so they go to fp32 after every CHAIN steps.
  DEVICE void multiply_fp8(Sums (&sums)[BANDS], u32 row0, u32 tile) {
    constexpr u32 CHAIN = 4;
    const Place own{warp, lane};
    // Through a shuffle, or ptxas would keep the address in a register that the sums need.
    auto factors = [&] { return memory.factors + __shfl_sync(~0u, earlier_pieces % 2, 0); };
    auto of_b = [&](u32 i) { return factors()->of_b[warp * TILE + i * 8 + lane_row(lane)]; };
    memory.filled[stage].wait(round);
    const u32 tops[] = {top_of(of_b(0)), top_of(of_b(1))};
    auto codes = memory.ring[stage].codes(own);
    auto scales = memory.ring[stage].scales(own, step0);
    u32 previous = 0;
    for (u32 first = step0; first < end_step; first += CHAIN) {
      Sums part[BANDS];
      u32 step = first;
      _Pragma("unroll 1") do {
        UNROLLED (u32 half = 0; half < 2; ++half) {
          auto weights = decode_fp8(codes, {tops[0] - scales[0], tops[1] - scales[1]}, half);
          pin(weights), begin_products();
          UNROLLED (u32 i = 0; i < 2; ++i)
            wgmma_fp8(part, weights[i], describe(memory.ring[stage].a) + (4 * i + 2 * half),
                      half || i || step > first);
          commit_products();
          if (half == 1) {  // past the last step, this reads the same stage again
            previous = stage;
            if (++step < end_step) advance(), memory.filled[stage].wait(round);
            codes = memory.ring[stage].codes(own), scales = memory.ring[stage].scales(own, step);
          }
          await_products<1>();
          if (half == 0 && step > step0) release(previous);
        }
      } while (step < least(first + CHAIN, end_step));
      await_products<0>(), pin(part);
      UNROLLED (u32 band = 0; band < BANDS; ++band) sums[band] += part[band];
    }
    release(stage), advance();

    const float columns[] = {of_b(0), of_b(1)}, *of_a = factors()->of_a;
    bool unheld = columns[0] == UNHELD || columns[1] == UNHELD;
    UNROLLED (u32 j = 0; j < BANDS * 2; ++j) {
      const u32 row = j / 2 * BAND + 2 * lane_block(lane) + j % 2;
      const float factor = of_a[row];
      unheld |= factor == UNHELD && row < p.m - row0;  // past the edges, factors are anything
      UNROLLED (u32 i = 0; i < 2; ++i) sums[j / 2].item[i * 2 + j % 2] *= factor * columns[i];
    }
    if (__any_sync(~0u, unheld) && tile * TILE < p.n && lane == 0) memory.must_mend[warp] = true;
    publish_shared(), memory.factors_read[earlier_pieces++ % 2].arrive();
  }

  // A lane has two rows of two columns. stmatrix turns them round, and TMA stores whole lines.
  DEVICE void store_piece(const Sums (&sums)[BANDS], u32 row0, u32 tile) const {
    const bool stores = threadIdx.x % GROUP_THREADS == 0;
    u32 bias[2];
    UNROLLED (u32 i = 0; i < 2; ++i) {  // adding -0 changes no bit
      const u32 column = least(tile * TILE + i * 8 + lane_row(lane), p.n - 1);
      bias[i] = both(in.bias ? ((const unsigned short*)in.bias)[column] : 0x8000);
    }
    if (stores) await_sources_read();
    sync_own_group();
    const u32 row = lane / 16 * BAND + lane % BAND, unit = warp % GROUP_WARPS * 2 + lane / 8 % 2;
    UNROLLED (u32 band = 0; band < BANDS; band += 2) {
      u32 pairs[4];
      UNROLLED (u32 i = 0; i < 4; ++i) {
        const float* two = sums[band + i / 2].item + i % 2 * 2;
        pairs[i] = plus(to_bf16(two[0], two[1]), bias[i % 2]);
      }
      Words& to = memory.staging[group][band * BAND + row][swizzled(row, unit)];
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(address_of(&to)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]),
                     "r"(pairs[3]) : "memory");
    }
    publish_shared();
    sync_own_group();
    if (stores) in.c.store(memory.staging[group], tile * (TILE / 2), row0);
  }

  // The block of the cluster that finishes a warp's band.
  DEVICE u32 owner_of(u32 band) const { return (band + warp) % gridDim.z; }

  // Sends each band's sums to its owner, into the memory that was the ring. There the same warp
  // adds them in order.
  DEVICE void add_splits(const Sums (&sums)[BANDS], u32 row0, u32 tile) const {
    const u32 split = blockIdx.z, splits = gridDim.z;
    const u32 rows = least(p.m - row0, ROWS), bands = ceil_div(rows, BAND);
    const u32 first = (split + splits - owner_of(0)) % splits;
    const u32 owned = (bands + splits - 1 - first) / splits;
    Barrier& delivered = memory.delivered[warp];
    if (lane == 0) delivered.arrive_expecting(owned * (splits - 1) * WAVE * sizeof(Sums));
    meet_cluster();
    u32 owner = owner_of(0), place = split, turn = 0;
    UNROLLED (u32 band = 0; band < BANDS; ++band) {
      if (band >= bands) break;
      Sums& to = memory.inbox[warp][place][lane];
      if (owner == split) to = sums[band];
      else delivered.send(owner, to, sums[band]);
      if (++owner == splits) owner = 0;
      if (++turn == splits) turn = 0, place += splits;
    }
    delivered.wait_for_cluster(), sync_wave();

    // The senders had columns 8 apart, and `store` wants adjacent ones.
    const u32 from = lane_row(lane) % 4 * 8 + lane_block(lane), item = lane_row(lane) / 4 * 2;
    constexpr u32 AT_ONCE = least(BANDS / 2, 4);
    const u32 pitch = p.n * BF16_BYTES, byte = tile * TILE * BF16_BYTES;
    if (byte >= pitch) return;
    _Pragma("unroll 1") for (u32 done = 0; done < owned; done += AT_ONCE) {
      Sums totals[AT_ONCE] = {};
      _Pragma("unroll 2") for (u32 other = 0; other < splits; ++other)
        UNROLLED (u32 i = 0; i < AT_ONCE; ++i) {
          const Sums* part = memory.inbox[warp][least(done + i, owned - 1) * splits + other];
          const float2 x = *(const float2*)(part[from].item + item);
          const float2 y = *(const float2*)(part[from + 4].item + item);
          totals[i] += Sums{x.x, x.y, y.x, y.y};
        }
      UNROLLED (u32 i = 0; i < AT_ONCE; ++i)  // a band past the last lies past `rows`
        store(p.c + size_t(row0) * pitch + byte, pitch, (first + (done + i) * splits) * BAND, rows,
              lane, totals[i], in.bias ? in.bias + byte : nullptr, 1);
    }
  }

  DEVICE void multiply_pieces() {
    for_each_piece([&](u32 row0, u32 tile0) {
      Sums sums[BANDS] = {};
      if constexpr (MODE == NARROWED) multiply_fp8(sums, row0, tile0 + warp);
      else multiply_bf16(sums, tile0 + warp);
      if (gridDim.z == 1) store_piece(sums, row0, tile0 + warp);
      else add_splits(sums, row0, tile0 + warp);
    });
    await_sources_read();
    if constexpr (MODE == NARROWED) mend_pieces();
  }

  DEVICE void mend_pieces() {
    sync_wave();
    if (gridDim.z == 1) {  // `mend` writes over what TMA stores for the whole group
      if (!__any_sync(~0u, memory.must_mend[group * GROUP_WARPS + lane % GROUP_WARPS])) return;
      await_stores(), sync_own_group();
    }
    if (!memory.must_mend[warp]) return;
    await_previous_kernel();
    for_each_piece([&](u32 row0, u32 tile0) {
      const u32 tile = tile0 + warp;
      _Pragma("unroll 1") for (u32 band = 0; band < BANDS; ++band)
        if (tile * TILE < p.n && owner_of(band) == blockIdx.z)
          mend(p, in.bias, in.factors, row0 + band * BAND, tile, lane);
    });
  }

  // TMA must first fetch its maps. Meanwhile a warp's first two steps can be on their way to L2.
  DEVICE void prefetch_weights(u32 tile0) const {
    const u32 tile_bytes = p.k * (TILE / 2), code_lines = 2 * B_LINES;
    const u32 byte = least(step0 * B_STEP_BYTES + lane * LINE_BYTES, tile_bytes - LINE_BYTES);
    const size_t tile = least(tile0 + warp, p.n / TILE - 1);
    const size_t patch = tile / 2 * ceil_div(p.k, 2 * STEP) + step0 / 2;
    const char* line = lane < code_lines ? p.b + tile * tile_bytes + byte
                                         : p.scales + patch * PATCH_BYTES + lane % 2 * LINE_BYTES;
    if (lane < code_lines + 2) asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
  }

  DEVICE void run() {
    if (group < GROUPS) {
      at_piece(blockIdx.x, [&](u32, u32 tile0) { prefetch_weights(tile0); });
      if (lane == 0) {  // one warp could set them up only one after another
        if (warp < STAGES) memory.filled[warp].expect(2), memory.drained[warp].expect(TILES);
        if (warp < 2) memory.factors_read[warp].expect(TILES * WAVE);
        memory.delivered[warp].expect(1), memory.must_mend[warp] = false;
        publish_barriers();
      }
    } else if (warp == TILES && lane == 0) {
      in.b.prefetch(), in.scales.prefetch(), in.a.prefetch(), in.c.prefetch();
    }
    __syncthreads();
    if (group < GROUPS) {
      if (TAKES_REGISTERS)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MULTIPLIERS_REGISTERS));
      multiply_pieces();
    } else {
      if (TAKES_REGISTERS)
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COPIERS_REGISTERS));
      if (warp == TILES && lane == 0) copy_weights();
      if (warp == TILES + 1 && lane == 0) copy_activations();
    }
  }
};

template <class Kernel>
__global__ __launch_bounds__(Kernel::THREADS, 1) void pipelined(
    const __grid_constant__ Arguments in) {
  extern __shared__ __align__(1024) char memory[];
  Kernel{in, *(typename Kernel::Memory*)memory}.run();
}

template <u32 ROWS, u32 COLUMNS>
const char* load() {
  typedef Pipelined<ROWS, COLUMNS> Kernel;
  const char* error = MODE == NARROWED ? load_kernel(prepare_fp8) : load_kernel(prepare_bf16);
  return error ? error : load_kernel(pipelined<Kernel>, Kernel::SHARED);
}

// Scratch holds the operand of A, with k rounded up to whole steps. FP8's factors follow, with room
// for a piece that reaches past their end.
inline const char* prepare(const Call& call, u32 pitch, Factors& factors) {
  const u32 jobs = ceil_div(call.k, STEP) * STEP_JOBS;
  Words* scratch = (Words*)call.scratch;
  if (MODE != NARROWED) {
    const u32 blocks = (size_t(call.m) * jobs + PREPARE_THREADS - 1) / PREPARE_THREADS;
    const Launch launch{blocks, PREPARE_THREADS, 0, call.stream, true};
    return launch(prepare_bf16, problem_of(call), scratch);
  }
  factors.of_a = (float*)(call.scratch + size_t(call.m) * pitch);
  factors.of_b = factors.of_a + ceil_div(call.m, 4) * 4;
  // Many rows go faster in small blocks, of which several share a multiprocessor.
  const u32 most = call.m > call.units ? PREPARE_THREADS : MOST_NARROWERS;
  const u32 threads = ceil_div(jobs, ceil_div(jobs, most) * WAVE) * WAVE;
  const Launch launch{ceil_div(call.n, 2 * TILE) + call.m, threads, 0, call.stream, true};
  return launch(prepare_fp8, problem_of(call), scratch, factors);
}

template <u32 ROWS, u32 COLUMNS>
const char* launch(const Call& call) {
  typedef Pipelined<ROWS, COLUMNS> Kernel;
  const u32 m = call.m, n = call.n, k = call.k, steps = ceil_div(k, STEP);
  Arguments in;
  in.p = problem_of(call), in.bias = call.bias, in.split_steps = ceil_div(steps, call.splits);
  in.across = ceil_div(n, COLUMNS), in.down = ceil_div(m, ROWS);

  const u32 pitch = steps * A_LINES * LINE_BYTES, patches = ceil_div(k, 2 * STEP) * PATCH_BYTES;
  // First, as the driver makes maps only for a thread that has used the GPU.
  if (const char* error = prepare(call, pitch, in.factors)) return error;
  const u32 tile_bytes = k * (TILE / 2);
  const bool described =
      in.a.describe_rows(call.scratch, pitch / 4, m, pitch, LINE_WORDS, ROWS) &&
      in.b.describe(call.b, {{LINE_WORDS, tile_bytes / LINE_BYTES, n / TILE},
                             {LINE_BYTES, tile_bytes}, {LINE_WORDS, B_LINES, Kernel::TILES}}) &&
      in.scales.describe_rows(call.scales, patches / 4, ceil_div(n, 2 * TILE), patches,
                              PATCH_BYTES / 4, Kernel::TILES / 2) &&
      in.c.describe_rows(call.c, n / 2, m, n * BF16_BYTES, LINE_WORDS, ROWS);
  if (!described) return "the driver made no tensor map";

  const u32 splits = ceil_div(steps, in.split_steps), pieces = in.across * in.down;
  const dim3 grid(splits > 1 ? pieces : least(pieces, call.units), 1, splits);
  const Launch start{grid, Kernel::THREADS, Kernel::SHARED, call.stream, true};
  return start(pipelined<Kernel>, in);
}
