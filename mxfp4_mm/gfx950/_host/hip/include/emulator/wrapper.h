// Included before every HIP file, in place of the wrapper that ROCm's clang has and zig's lacks.
#pragma once

#define __CLANG_HIP_RUNTIME_WRAPPER_INCLUDED__ 1
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __managed__ __attribute__((managed))

// <cmath> comes later, and takes these overloads into namespace std with the host's.
#include <hip/amd_detail/clang_hip_math.h>
static inline int min(int x, int y) { return x < y ? x : y; }
static inline int max(int x, int y) { return x > y ? x : y; }

__device__ inline void* operator new(size_t, void* place) noexcept { return place; }

// Nothing defines this name, so a kernel that synchronises its grid meets a limit of the emulator.
#define __ockl_grid_sync cooperative_groups_grid_sync

// ROCm 7.1's clang has this builtin, and clang 20 only the intrinsic behind it.
#if !__has_builtin(__builtin_amdgcn_raw_ptr_buffer_load_lds)
__device__ void __builtin_amdgcn_raw_ptr_buffer_load_lds(
    __amdgpu_buffer_rsrc_t, __attribute__((address_space(3))) void*, unsigned bytes,
    int offset, int scalar_offset, int constant_offset, int policy)
    __asm("llvm.amdgcn.raw.ptr.buffer.load.lds");
// A builtin takes a pointer of any address space, and a function does not.
#define __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, lds, ...) \
  __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, (__attribute__((address_space(3))) void*)(lds), __VA_ARGS__)
#endif
