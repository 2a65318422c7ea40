// The chip's instructions, as the kernels use them.
#pragma once
#include "mxfp4.cuh"

template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));

// A fragment of A has FRAG_M rows. A lane holds one block of one of them, and the same block of
// LANE_COLUMNS rows of B.
constexpr u32 WAVE = 64, FRAG_M = 16, LANE_COLUMNS = 1;
DEVICE u32 lane_row(u32 lane) { return lane % FRAG_N; }
DEVICE u32 lane_block(u32 lane) { return lane / FRAG_N; }

DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 wave_index() { return __builtin_amdgcn_readfirstlane(thread_index()) / WAVE; }
DEVICE u32 group_x() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 group_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE u32 group_z() { return __builtin_amdgcn_workgroup_id_z(); }
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }
// Or else an argument is loaded only where it is needed, and the wave waits for it there.
template <class T> DEVICE void fetch_now(T argument) { asm volatile("" ::"s"(argument)); }
DEVICE void sync_group() { __syncthreads(); }
DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
  __builtin_amdgcn_wave_barrier();
}

// Cache policies. ONCE is the nt bit, and COHERENT the sc1 bit, which goes past the die's L2.
enum : u32 { CACHED = 0, ONCE = 2, COHERENT = 16 };

// A range of memory that reads as zero past its end, and drops what is written there.
constexpr u32 OUT_OF_RANGE = 0x80000000;
struct Buffer {
  static constexpr u32 RAW_DWORDS = 0x20000;  // the format field of the descriptor
  __amdgpu_buffer_rsrc_t range;
  DEVICE Buffer(const char* base, u32 bytes)
      : range(__builtin_amdgcn_make_buffer_rsrc((void*)base, 0, bytes, RAW_DWORDS)) {}
  template <u32 POLICY = CACHED, class T> DEVICE void read(T& got, u32 at) const {
    if constexpr (sizeof(T) == 4)
      got = __builtin_bit_cast(T, __builtin_amdgcn_raw_buffer_load_b32(range, at, 0, POLICY));
    else
      got = __builtin_bit_cast(T, __builtin_amdgcn_raw_buffer_load_b128(range, at, 0, POLICY));
  }
  // The scalar offset must stay 0, or ROCm 7.1 leaves out a wait state.
  template <u32 POLICY, class T> DEVICE void write(u32 at, const T& value) const {
    const auto words = __builtin_bit_cast(Vector<u32, 4>, value);
    __builtin_amdgcn_raw_buffer_store_b128(words, range, at, 0, POLICY);
  }
};

// What a counter held before this wave added one. The wave waits for it only in `of_first_lane`.
DEVICE u32 count_in(u32* counter, u32 lane) {
  return lane == 0 ? __builtin_amdgcn_atomic_inc32(counter, ~0u, __ATOMIC_RELAXED, "agent") : 0;
}
DEVICE u32 of_first_lane(u32 value) { return __builtin_amdgcn_readfirstlane(value); }
DEVICE bool in_any_lane(bool value) { return __builtin_amdgcn_ballot_w64(value); }

// B is the first operand, so a lane holds four adjacent columns of one row.
typedef Vector<__bf16, 4> Four;
DEVICE Four rounded(const Sums& sums) {
  return __builtin_convertvector(__builtin_bit_cast(Vector<float, 4>, sums), Four);
}

// Stores a pair of fragments, by way of LDS so that four adjacent lanes write one row. The buffer
// drops rows past the last: under a branch, LLVM 20 would move the matrix instructions there too,
// and run them on half-made operands.
typedef Array<Words, 5> StagedRow;  // with padding
template <u32 POLICY> DEVICE void store(const Buffer& c, u32 pitch, u32 row0, u32 column_byte,
                                        const Sums (&pair)[2], StagedRow* staging, u32 lane) {
  UNROLLED (u32 half = 0; half < 2; ++half) {
    const Four four = rounded(pair[half]);
    __builtin_memcpy((Four*)&staging[lane_row(lane)] + 4 * half + lane_block(lane), &four, 8);
  }
  sync_wave();
  const u32 byte = column_byte + lane % 4 * 16;
  const u32 at = byte < pitch ? (row0 + lane / 4) * pitch + byte : OUT_OF_RANGE;
  c.write<POLICY>(at, staging[lane / 4][lane % 4]);
}
