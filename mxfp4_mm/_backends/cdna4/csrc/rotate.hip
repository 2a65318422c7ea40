// Rotates A in a launch of its own. The tiled kernel is bound by the matrix unit, and each of its
// tiles across C would repeat that work.
#include "bf16_operands.cuh"
#include "prologues.cuh"

// A workgroup takes a fragment's rows by a k-tile for each wave. `rotated` has no padding.
__global__ __launch_bounds__(QUANTISERS * WAVE) void rotate_a(
    const char* a, char* rotated, const char* matrix, u32 a_pitch, u32 m, u32 k) {
  __shared__ SharedActivations stage[QUANTISERS][1];
  const u32 lane = thread_index() % WAVE, wave = wave_index(), pitch = k * BF16_BYTES;
  const u32 row0 = group_y() * FRAG_M, rows = least(m - row0, FRAG_M);
  const Buffer from{a + u64(row0) * a_pitch, (rows - 1) * a_pitch + pitch};
  auto start_of = [&](u32 row) { return row * a_pitch; };
  Quantiser<FRAG_M, QUANTISERS> quantiser{from, k, lane, wave, start_of};
  const Prologue prologue{matrix, wave % Prologue::SPAN, lane, [&] { quantiser.load(group_x()); }};
  quantiser.put(stage, prologue, [](u32) {});
  sync_group();
  constexpr u32 UNITS = A_K_TILE_BYTES / sizeof(Words);
  const u32 byte = (group_x() * QUANTISERS + wave) * A_K_TILE_BYTES + lane % UNITS * sizeof(Words);
  const Buffer to{rotated + u64(row0) * pitch, rows * pitch};
  UNROLLED (u32 i = 0; i < FRAG_M * UNITS / WAVE; ++i) {
    const u32 row = i * (WAVE / UNITS) + lane / UNITS;
    to.write<CACHED>(byte < pitch ? row * pitch + byte : OUT_OF_RANGE,
                     stage[wave][0].units[row][SharedActivations::place(row, lane % UNITS)]);
  }
}
