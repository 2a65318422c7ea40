// The pipelined kernel's main loop on the FP8 unit, whose sums keep fewer bits than fp32.
#include "epilogues.cuh"
#include "fp8.cuh"
#include "weight_tile.cuh"

DEVICE u32 pick_bytes(u32 x, u32 y, u32 picks) {  // __byte_perm would mask the picks first
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(picks));
  return x;
}

// Half of a lane's two blocks of weights as two operands: each word's first four codes, and its
// last four. The magnitudes come from a table of eight bytes, which holds the scale as well.
DEVICE Array<Words, 2> decode_fp8(const Array<Words, 2>& codes, const Array<u32, 2>& below_top,
                                  u32 half) {
  Array<Words, 2> out;
  UNROLLED (u32 column = 0; column < 2; ++column) {
    const u32 down = least(below_top[column], SPAN);
    const u32 low = 0x72706C00 - down * 0x04040400, high = 0x7A787674 - down * 0x04040404;
    UNROLLED (u32 i = 0; i < 4; ++i) {
      const u32 w = i / 2, last = i % 2, word = codes[column].word[2 * half + w];
      const u32 magnitudes = pick_bytes(low, high, (word & 0x77777777) >> 16 * last);
      const u32 signs = __byte_perm(word << 4, word, last ? 0x7362 : 0x5140);
      out[last].word[w * 2 + column] = magnitudes | (signs & 0x80808080);
    }
  }
  return out;
}

// A warp works out one fragment of C in bf16, from A and B themselves, and stores what is unheld.
DEVICE void recompute(const Problem& p, const Epilogue& epilogue, Factors factors, u32 row0,
                      u32 frag, u32 lane) {
  bool unheld[4], any = false;
  auto row_of = [&](u32 i) { return row0 + 2 * lane_block(lane) + i % 2; };
  auto column_of = [&](u32 i) { return frag * FRAG_N + 2 * lane_row(lane) + i / 2; };
  UNROLLED (u32 i = 0; i < 4; ++i)
    any |= unheld[i] = row_of(i) < p.m &&
                       (factors.of_a[row_of(i)] == UNHELD || factors.of_b[column_of(i)] == UNHELD);
  if (!__any_sync(~0u, any)) return;

  const Block* a = (const Block*)(p.a + u64(least(row0 + lane_row(lane), p.m - 1)) * p.a_pitch);
  const u32 cell = lane_block(lane) * FRAG_N + lane_row(lane) * LANE_COLUMNS;
  const char* b = p.b + u64(frag) * p.k * (FRAG_N / 2) + cell * (BLOCK / 2);
  const char* scales = p.scales + u64(frag / 2) * ceil_div(p.k, 2 * K_TILE) * SCALE_TILE_BYTES +
                       cell * SCALE_ROW_STRIDE + frag % 2;
  Sums sums = {};
  _Pragma("unroll 1") for (u32 k_tile = 0; k_tile * K_TILE < p.k; ++k_tile) {
    Block values = {};
    Array<Words, 2> codes = {};
    Array<u32, 2> scale = {};
    if (const u32 block = k_tile * 4 + lane_block(lane); block * BLOCK < p.k) {
      values = a[block], codes = *(const Array<Words, 2>*)(b + k_tile * B_K_TILE_BYTES);
      const u32 at = k_tile / 2 * SCALE_TILE_BYTES + k_tile % 2 * SCALE_K_STRIDE;
      UNROLLED (u32 i = 0; i < 2; ++i) scale[i] = scales[at + i * SCALE_ROW_STRIDE] & 0xFF;
    }
    multiply(sums, decode(codes, {scale[0], scale[1]}), quantise(values));
  }
  UNROLLED (u32 i = 0; i < 4; ++i)
    if (unheld[i])
      ((unsigned short*)p.c)[u64(row_of(i)) * p.n + column_of(i)] =
          epilogue(to_bf16(sums.item[i] * RESTORE, 0), epilogue.fetch(column_of(i)));
}

struct MainLoop : LoopDefaults {
  static constexpr u32 SUMS_PER_OUTPUT = 2;
  static constexpr u32 CHAIN = 4;  // k-tiles, after which the unit's short sums go to fp32
  typedef Factors Arguments;
  struct alignas(1024) Stage {
    Line a[1][ROWS];
    WeightTile weights;
  };
  struct alignas(16) TileFactors { float of_a[ROWS], of_b[COLUMNS]; };
  struct Memory {
    TileFactors factors[2];  // of this tile and the next
    Barrier factors_read[2];
    bool has_unheld[FRAGS_N];
    DEVICE void set_up(u32 warp) {
      if (warp < 2) factors_read[warp].expect(FRAGS_N * WARP);
      has_unheld[warp] = false;
    }
  };
  const Inputs& in;
  const Arguments& arguments;
  Memory& memory;
  u32 earlier_tiles = 0;

  DEVICE MainLoop(const Inputs& in, const Arguments& arguments, Memory& memory)
      : in(in), arguments(arguments), memory(memory) {}

  DEVICE void copy_activations(Stage& to, Barrier& done, const Tile& tile, u32 k_tile) {
    const bool with_factors = k_tile == in.k_tile0;
    in.copy_rows(in.a, to.a, done, tile, k_tile, with_factors * sizeof(TileFactors));
    if (!with_factors) return;
    memory.factors_read[earlier_tiles % 2].wait(~earlier_tiles / 2 % 2);
    TileFactors& own = memory.factors[earlier_tiles++ % 2];
    load_bytes(own.of_a, done, arguments.of_a + tile.row0, sizeof(own.of_a));
    load_bytes(own.of_b, done, arguments.of_b + tile.frag0 * FRAG_N, sizeof(own.of_b));
  }

  template <class Ring> DEVICE void multiply(Sums (&sums)[FRAGS_M], Ring& ring, const Tile& tile) {
    const u32 lane = in.lane, warp = in.warp;
    Place own{warp, lane, in.k_tile0};
    // Through a shuffle, or ptxas would keep the address in a register that the sums need.
    auto factors = [&] { return memory.factors + __shfl_sync(~0u, earlier_tiles % 2, 0); };
    auto of_b = [&](u32 i) { return factors()->of_b[warp * FRAG_N + i * 8 + lane_row(lane)]; };
    ring.await_filled();
    const u32 tops[] = {top_of(of_b(0)), top_of(of_b(1))};
    auto codes = ring.current().weights.codes(own);
    auto scales = ring.current().weights.scales(own);
    u32 previous = 0;
    for (u32 first = in.k_tile0; first < in.end_k_tile; first += CHAIN) {
      Sums part[FRAGS_M];
      u32 k_tile = first;
      _Pragma("unroll 1") do {
        UNROLLED (u32 half = 0; half < 2; ++half) {
          auto weights = decode_fp8(codes, {tops[0] - scales[0], tops[1] - scales[1]}, half);
          pin(weights), begin_products();
          UNROLLED (u32 i = 0; i < 2; ++i)
            wgmma_fp8(part, weights[i], describe_rows(units_of(ring.stage_at) + 4 * i + 2 * half),
                      half || i || k_tile > first);
          commit_products();
          if (half == 1) {  // past the last k-tile, this reads the same stage again
            previous = ring.receipt(lane);
            if (++k_tile < in.end_k_tile) ring.advance(), ring.await_filled();
            codes = ring.current().weights.codes(own);
            own.advance(), scales = ring.current().weights.scales(own);
          }
          await_products<1>();
          if (half == 0) ring.release(previous);
        }
      } while (k_tile < least(first + CHAIN, in.end_k_tile));
      await_products<0>(), pin(part);
      UNROLLED (u32 f = 0; f < FRAGS_M; ++f) sums[f] += part[f];
    }
    ring.release(previous), ring.advance();

    const float columns[] = {of_b(0), of_b(1)}, *of_a = factors()->of_a;
    bool unheld = columns[0] == UNHELD || columns[1] == UNHELD;
    UNROLLED (u32 j = 0; j < FRAGS_M * 2; ++j) {
      const u32 row = j / 2 * FRAG_M + 2 * lane_block(lane) + j % 2;
      const float factor = of_a[row];
      unheld |= factor == UNHELD && row < in.p.m - tile.row0;  // past the edges it is anything
      UNROLLED (u32 i = 0; i < 2; ++i) sums[j / 2].item[i * 2 + j % 2] *= factor * columns[i];
    }
    if (__any_sync(~0u, unheld) && (tile.frag0 + warp) * FRAG_N < in.p.n && lane == 0)
      memory.has_unheld[warp] = true;
    publish_shared(), memory.factors_read[earlier_tiles++ % 2].arrive();
  }

  template <class Kernel> DEVICE void finish(Kernel& kernel) {
    __syncwarp();
    if (gridDim.z == 1) {  // `recompute` writes over what TMA stores for the whole group
      const u32 in_group = in.warp / GROUP_WARPS * GROUP_WARPS + in.lane % GROUP_WARPS;
      if (!__any_sync(~0u, memory.has_unheld[in_group])) return;
      await_stores(), in.sync_own_group();
    }
    if (!memory.has_unheld[in.warp]) return;
    kernel.scheduler.for_each_tile(in.p, [&](const Tile& tile) {
      const u32 frag = tile.frag0 + in.warp;
      _Pragma("unroll 1") for (u32 f = 0; f < FRAGS_M; ++f)
        if (frag * FRAG_N < in.p.n && kernel.memory.splits[in.warp].owns(f))
          recompute(in.p, kernel.epilogue, arguments, tile.row0 + f * FRAG_M, frag,
                    kept(in.lane, in.lane));  // or ptxas spills it on one of the tiles
    });
  }
};

#include "pipelined.cuh"
