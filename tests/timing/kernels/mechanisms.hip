// Each kernel leans on one mechanism of the timing model. All take an output, an input and a count.
#include <hip/hip_runtime.h>

using u32 = unsigned;
using u32x4 = u32 __attribute__((ext_vector_type(4)));
using i32x8 = int __attribute__((ext_vector_type(8)));
using f32x4 = float __attribute__((ext_vector_type(4)));

#define LAUNCHER(name, ...)                                                               \
  extern "C" int run_##name(u32* out, u32* in, int n, int groups, int threads, int lds) { \
    hipLaunchKernelGGL(name, dim3(groups), dim3(threads), lds, 0, __VA_ARGS__);           \
    return hipGetLastError();                                                             \
  }
#define KERNEL(name)                                    \
  __global__ void name(u32* out, const u32* in, int n); \
  LAUNCHER(name, out, in, n)                            \
  __global__ void name(u32* out, const u32* in, int n)
#define TIMES(count) _Pragma("unroll") for (int i = 0; i < count; ++i)
#define TURNS _Pragma("nounroll") for (int turn = 0; turn < n; ++turn)
#define X4(text) text text text text
#define X64(text) X4(X4(X4(text)))
#define WAIT(counts) asm volatile("s_waitcnt " counts ::: "memory")

constexpr int NT = 2, SC1 = 16;
extern __shared__ u32 lds[];

__device__ inline auto buffer(const u32* data) {
  return __builtin_amdgcn_make_buffer_rsrc(const_cast<u32*>(data), 0, 0x7fffffff, 0x20000);
}
template <int POLICY = 0> __device__ inline u32x4 load(const u32* data, int item) {
  return __builtin_amdgcn_raw_buffer_load_b128(buffer(data), 16 * item, 0, POLICY);
}
template <int POLICY = 0> __device__ inline void store(u32* data, int item, u32x4 value) {
  __builtin_amdgcn_raw_buffer_store_b128(value, buffer(data), 16 * item, 0, POLICY);
}
template <class T> __device__ inline void use(T value) { asm volatile("" ::"v"(value)); }

KERNEL(adds) {
  u32 x = threadIdx.x;
  TURNS asm volatile(X64("v_add_u32_e32 %0, 1, %0\n") : "+v"(x));
}

KERNEL(exponentials) {
  float x;
  TURNS asm volatile(X64("v_exp_f32_e32 %0, 1.0\n") : "=v"(x));
}

// 8-byte instructions, as the compiler places them and 4 bytes later. One of the two straddles.
KERNEL(long_adds) {
  u32 x = threadIdx.x;
  TURNS asm volatile(X64("v_add_u32_e64 %0, 1, %0\n") "s_nop 0" : "+v"(x));
}
KERNEL(long_adds_shifted) {
  u32 x = threadIdx.x;
  TURNS asm volatile("s_nop 0\n" X64("v_add_u32_e64 %0, 1, %0\n") : "+v"(x));
}

KERNEL(products) {
  i32x8 factor = int(threadIdx.x);
  f32x4 sum = {};
  TURNS TIMES(64)
    sum = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(factor, factor, sum, 4, 4, 0, 0, 0, 0);
  use(sum);
}

// Only the first wave works, and all wait for it.
KERNEL(straggler) {
  u32 x = threadIdx.x;
  if (threadIdx.x < 64) TURNS asm volatile(X64("v_add_u32_e32 %0, 1, %0\n") : "+v"(x));
  __builtin_amdgcn_s_barrier();
}

// Lanes are n dwords apart.
KERNEL(lds_writes) {
  TIMES(256) asm volatile("ds_write_b32 %0, %0" ::"v"(threadIdx.x * n * 4));
}

// Each turn's load waits for the one before, at a new line or the same one.
template <int POLICY> __device__ inline void chase(const u32* in, int n, int step) {
  int item = 0;
  TURNS item += step + load<POLICY>(in, item).x;
  use(item);
}
KERNEL(chase_misses) { chase<0>(in, n, 8); }
KERNEL(chase_hits) { chase<0>(in, n, 0); }
KERNEL(chase_past_l1) { chase<NT>(in, n, 0); }

// Lanes are n times 16 bytes apart, and all but the first load hit the L1.
KERNEL(gather) {
  u32 offset = threadIdx.x * n * 16;
  TIMES(256) asm volatile("global_load_dwordx4 v[8:11], %0, %1" ::"v"(offset), "s"(in) : "v11");
}

// A wave asks for 32 KiB at a time. Workgroups with the same part read the same lines.
template <int POLICY> __device__ inline u32x4 read(const u32* in, int n, int part) {
  u32x4 sum = {};
  TURNS {
    u32x4 values[32];
    TIMES(32) values[i] = load<POLICY>(in, ((part * n + turn) * 32 + i) * blockDim.x + threadIdx.x);
    __builtin_amdgcn_sched_barrier(0);
    TIMES(32) sum += values[i];
  }
  return sum;
}
#define READER(name, policy, part) \
  __global__ __launch_bounds__(512) void name(u32* out, const u32* in, int n) { \
    use(read<policy>(in, n, part));                                             \
  }                                                                             \
  LAUNCHER(name, out, in, n)
READER(read_own, 0, blockIdx.x)
READER(read_own_nt, NT, blockIdx.x)
READER(read_with_die, 0, blockIdx.x % 8)
READER(read_across_dies, 0, blockIdx.x / 8)
READER(read_across_dies_nt, NT, blockIdx.x / 8)

// The file is built to preload arguments, which a struct prevents.
struct Arguments {
  u32* out;
  const u32* in;
};
KERNEL(copy_preloaded) { store(out, threadIdx.x, load(in, threadIdx.x)); }
__global__ void copy_struct(Arguments it) { store(it.out, threadIdx.x, load(it.in, threadIdx.x)); }
LAUNCHER(copy_struct, Arguments{out, in})

// Four workgroups each load a part of a tile, and the last to count itself in adds them up. The
// output holds the parts, the sums, and the counters n dwords apart.
enum Protocol { PARTS_ONLY, WRITE_THROUGH, FENCES };
template <Protocol PROTOCOL> __device__ inline void fold(u32* out, const u32* in, int n) {
  constexpr int THREADS = 256, SPLITS = 4, POLICY = PROTOCOL == WRITE_THROUGH ? SC1 : 0;
  int tile = blockIdx.x / SPLITS, item = blockIdx.x * THREADS + threadIdx.x;
  int sums = gridDim.x * THREADS;
  store<POLICY>(out, item, load(in, item));
  if (PROTOCOL == PARTS_ONLY) return;
  WAIT("vmcnt(0)");
  __syncthreads();
  if (threadIdx.x == 0) {
    constexpr int ORDER = PROTOCOL == FENCES ? __ATOMIC_ACQ_REL : __ATOMIC_RELAXED;
    lds[0] = __hip_atomic_fetch_add(out + 8 * sums + tile * n, 1, ORDER, __HIP_MEMORY_SCOPE_AGENT);
  }
  __syncthreads();
  if (lds[0] != SPLITS - 1) return;
  u32x4 sum = {};
  TIMES(SPLITS) sum += load<POLICY>(out, (tile * SPLITS + i) * THREADS + threadIdx.x);
  store(out, sums + tile * THREADS + threadIdx.x, sum);
}
KERNEL(parts_only) { fold<PARTS_ONLY>(out, in, n); }
KERNEL(fold_write_through) { fold<WRITE_THROUGH>(out, in, n); }
KERNEL(fold_fences) { fold<FENCES>(out, in, n); }

// Workgroup 8 works and then raises a flag. Workgroup 0, on its die, polls that and then works.
KERNEL(relay) {
  u32 x = threadIdx.x;
  if (blockIdx.x % 8) return;
  if (blockIdx.x == 0)
    while (!__hip_atomic_load(out, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)) {}
  TURNS asm volatile(X64("v_add_u32_e32 %0, 1, %0\n") : "+v"(x));
  if (blockIdx.x == 8) __hip_atomic_store(out, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
