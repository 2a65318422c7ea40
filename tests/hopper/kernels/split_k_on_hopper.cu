// What the entry's split-K kernel asks of a chip, for Hopper. With it, tests run that kernel's
// indexing, its barriers and its reduction of sums on silicon.
#include "epilogues.cuh"
#include "operands.cuh"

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
  template <u32 POLICY = CACHED, class T> DEVICE void read(T& got, u32 at) const {
    UNROLLED (u32 i = 0; i < sizeof(T) / 4; ++i) {
      const u32 word = at < bytes ? __ldcg((const u32*)(base + at) + i) : 0;
      memcpy((u32*)&got + i, &word, 4);
    }
  }
  template <u32 POLICY> DEVICE void write(u32 at, const Sums& sums) const {
    __stcg((float4*)(base + at), float4{sums.item[0], sums.item[1], sums.item[2], sums.item[3]});
  }
};

// Hopper has only the fenced protocol.
template <bool FENCES> DEVICE bool arrives_last(u32* counter, u32 count, u32 lane) {
  __threadfence();
  __syncwarp();
  const u32 before = __shfl_sync(~0u, lane == 0 ? atomicInc(counter, count - 1) : 0, 0);
  __threadfence();
  return before == count - 1;
}

struct SharedActivations {
  Activations of[WAVE];
  DEVICE void put(u32 lane, const Activations& a) { of[lane] = a; }
  DEVICE Activations get(u32 lane) const { return of[lane]; }
};

typedef Words StagedRow;
template <u32 POLICY> DEVICE void store(const Buffer& c, u32 pitch, u32 row0, u32 column_byte,
                                        const Sums (&pair)[2], StagedRow*, u32 lane) {
  UNROLLED (u32 half = 0; half < 2; ++half)
    if (const u32 byte = column_byte + half * FRAG_N * BF16_BYTES; byte < pitch)
      store_fragment((char*)c.base + byte + 4 * lane_row(lane), pitch, row0, c.bytes / pitch, lane,
                     pair[half], RESTORE, {}, 0);
}

DEVICE Weights decode_low_bytes(const Array<Words, 2>& codes, const Array<u32, 2>& scales) {
  return decode(codes, {scales[0] & 0xFF, scales[1] & 0xFF});
}
#define decode decode_low_bytes
#undef Epilogue

namespace entry {
#include "split_k.cuh"
}
