// What the entry's split-K kernel asks of a chip, for Hopper. With it, tests run that kernel's
// indexing, its barriers and its reduction of sums on silicon.
#include "../hopper/csrc/epilogues.cuh"
#include "../hopper/csrc/operands.cuh"

constexpr u32 WAVE = WARP, OUT_OF_RANGE = 0x80000000;
enum : u32 { CACHED, ONCE, COHERENT };

DEVICE u32 thread_index() { return await_previous_kernel(), threadIdx.x; }
DEVICE u32 wave_index() { return warp_index(); }
DEVICE u32 group_x() { return blockIdx.x; }
DEVICE u32 group_y() { return blockIdx.y; }
DEVICE u32 group_z() { return blockIdx.z; }
DEVICE void sync_wave() { __syncwarp(); }
DEVICE void sync_group() { asm volatile("barrier.sync 0;" ::: "memory"); }
template <class T> DEVICE void fetch_now(T) {}

// Everything bypasses the L1, which is not coherent.
struct Buffer {
  const char* base;
  u32 bytes;
  DEVICE volatile u32* words(u32 at) const { return (volatile u32*)(base + at); }
  template <u32 POLICY = CACHED, class T> DEVICE void read(T& got, u32 at) const {
    UNROLLED (u32 i = 0; i < sizeof(T) / 4; ++i) {
      const u32 word = at < bytes ? words(at)[i] : 0;
      memcpy((u32*)&got + i, &word, 4);
    }
  }
  template <u32 POLICY> DEVICE void write(u32 at, const Words& value) const {
    if (at < bytes) UNROLLED (u32 i = 0; i < 4; ++i) words(at)[i] = value.word[i];
  }
};

DEVICE u32 count_in(u32* counter, u32 lane) { return lane == 0 ? atomicAdd(counter, 1) : 0; }
DEVICE u32 of_first_lane(u32 value) { return __shfl_sync(~0u, value, 0); }
DEVICE bool in_any_lane(bool value) { return __any_sync(~0u, value); }

// Here A is rounded only as it is read.
struct SharedActivations {
  HalfBlock rows[FRAG_M][8];
  DEVICE void put(u32 row, u32 half_block, const HalfBlock& values) {
    rows[row][half_block] = values;
  }
  DEVICE Activations get(u32 lane) const {
    const HalfBlock* own = rows[lane_row(lane)] + 2 * lane_block(lane);
    return quantise(Block{own[0][0], own[0][1], own[1][0], own[1][1]});
  }
};

typedef Words StagedRow;
template <u32 POLICY> DEVICE void store(const Buffer& c, u32 pitch, u32 row0, u32 column_byte,
                                        const Sums (&pair)[2], StagedRow*, u32 lane) {
  Problem p = {};
  p.c = (char*)c.base, p.n = pitch / BF16_BYTES;
  UNROLLED (u32 half = 0; half < 2; ++half)
    if (const u32 column = column_byte / BF16_BYTES + half * FRAG_N; column < p.n) {
      const FragmentStore store(p, 0, c.bytes / pitch, row0, column + 2 * lane_row(lane), lane, 0);
      store(0, pair[half], RESTORE, {});
    }
}

DEVICE Weights decode_low_bytes(const Array<Words, 2>& codes, const Array<u32, 2>& scales) {
  return decode(codes, {scales[0] & 0xFF, scales[1] & 0xFF});
}
#define decode decode_low_bytes
#undef Epilogue

namespace entry {
#include "../cdna4/csrc/split_k.cuh"
}
