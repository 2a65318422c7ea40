// Every test kernel takes an output, an input and a number, and gets a launcher named run_<name>.
#include <hip/hip_runtime.h>

using u32 = unsigned;
using u32x4 = u32 __attribute__((ext_vector_type(4)));
using i32x8 = int __attribute__((ext_vector_type(8)));
using f32x4 = float __attribute__((ext_vector_type(4)));

#define KERNEL(name)                                                                  \
  __global__ void name(u32* out, const u32* in, int n);                               \
  extern "C" int run_##name(u32* out, u32* in, int n, int groups, int threads, int lds) { \
    hipLaunchKernelGGL(name, dim3(groups), dim3(threads), lds, 0, out, in, n);        \
    return hipGetLastError();                                                         \
  }                                                                                   \
  __global__ void name(u32* out, const u32* in, int n)

#define THREAD threadIdx.x
#define ITEM (blockIdx.x * blockDim.x + threadIdx.x)
#define BARRIER() asm volatile("s_barrier" ::: "memory")
#define WAIT(counts) asm volatile("s_waitcnt " counts ::: "memory")

extern __shared__ u32 lds[];

__device__ inline auto buffer(const u32* data, int bytes) {
  return __builtin_amdgcn_make_buffer_rsrc(const_cast<u32*>(data), 0, bytes, 0x20000);
}
