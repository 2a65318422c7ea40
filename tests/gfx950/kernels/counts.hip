// Kernels whose counts can be worked out by hand.
#include "launch.h"

KERNEL(strided_copy) { out[ITEM] = in[ITEM * n]; }

KERNEL(nops) {
#pragma nounroll
  for (int i = 0; i < n; ++i) asm volatile("v_nop");
}

KERNEL(pointer_chase) {
  u32 at = THREAD;
#pragma nounroll
  for (int i = 0; i < n; ++i) at = in[at];
  out[ITEM] = at;
}

KERNEL(independent_loads) { out[ITEM] = in[THREAD] + in[THREAD + 64] + in[THREAD + 128]; }
KERNEL(scalar_then_vector_load) { out[ITEM] = in[in[3] + THREAD]; }

KERNEL(barriers) {
#pragma nounroll
  for (int i = 0; i < n; ++i) BARRIER();
}

// Lanes read n bytes apart: once, and then in three turns of a loop.
#define STRIDED_LDS(name, type, instruction)                                                  \
  KERNEL(name) {                                                                              \
    type data = {};                                                                           \
    asm volatile(instruction "\n s_waitcnt lgkmcnt(0)" : "+v"(data) : "v"(THREAD * n));       \
    _Pragma("nounroll") for (u32 i = 0; i < in[3]; ++i)                                       \
      asm volatile(instruction "\n s_waitcnt lgkmcnt(0)" : "+v"(data) : "v"(THREAD * n));     \
  }
STRIDED_LDS(ds_read_b32, u32, "ds_read_b32 %0, %1")
STRIDED_LDS(ds_read_b128, u32x4, "ds_read_b128 %0, %1")
STRIDED_LDS(ds_write_b128, u32x4, "ds_write_b128 %1, %0")

// Four steps of a load and a matrix instruction. With n = 1 a step waits only for the older load.
KERNEL(pipeline) {
  for (int step = 0; step < 4; ++step) {
    asm volatile("global_load_dword v50, %0, off" :: "v"(in + THREAD) : "v50");
    if (n) WAIT("vmcnt(1)"); else WAIT("vmcnt(0)");
    asm volatile("v_mfma_f32_16x16x4_f32 v[40:43], v44, v44, 0"
                 ::: "v40", "v41", "v42", "v43", "v44");
  }
}

__attribute__((amdgpu_waves_per_eu(8))) KERNEL(spilling) {
  u32 kept[160];
#pragma unroll
  for (int i = 0; i < 160; ++i) kept[i] = in[THREAD + i];
  asm volatile("" ::: "memory");
#pragma unroll
  for (int i = 0; i < 160; ++i) out[THREAD * 160 + i] = kept[159 - i];
}
