// Workgroups that share global memory. See test_coherence.py.
#include "launch.h"

#define ASM(text) asm volatile(text ::: "memory")
#define AGENT __HIP_MEMORY_SCOPE_AGENT
#define ADD(place, value, order) __hip_atomic_fetch_add(place, value, __ATOMIC_##order, AGENT)
#define LOAD(place, order) __hip_atomic_load(place, __ATOMIC_##order, AGENT)
#define STORE(place, value, order) __hip_atomic_store(place, value, __ATOMIC_##order, AGENT)

// `out` holds 128 results, then counters, and then a row of 128 for each workgroup.
#define RESULT (reinterpret_cast<float*>(out) + THREAD)
#define COUNTER(index) (out + 128 + (index))
#define PARTIAL(group) (RESULT + 256 + 128 * (group))

// The bits of n. The first two choose a protocol, and each of the others takes a piece out of it.
enum {
  FENCED = 1, EACH_WAVE = 2, STORE_SC1 = 4, STORE_WAIT = 8, FIRST_BARRIER = 16, WRITE_BACK = 32,
  WRITE_BACK_SC1 = 64, WRITE_BACK_WAIT = 128, ATOMIC_WAIT = 256, INVALIDATE = 512,
  INVALIDATE_SC1 = 1024, LOAD_SC1 = 2048, VECTOR_LOAD = 4096,
};

KERNEL(last_to_arrive_adds) {
  const auto has = [=](int piece) { return !(n & piece); };
  const bool fenced = n & FENCED, each_wave = n & EACH_WAVE;
  const float own = in[ITEM];
  if (!fenced && has(STORE_SC1)) STORE(PARTIAL(blockIdx.x), own, RELAXED);
  else *PARTIAL(blockIdx.x) = own;
  if (has(STORE_WAIT)) WAIT("vmcnt(0)");
  if (!each_wave && has(FIRST_BARRIER)) BARRIER();

  u32* counter = COUNTER(each_wave ? THREAD / 64 : 0);
  u32 arrived = 0;
  if ((each_wave ? THREAD % 64 : THREAD) == 0) {
    if (fenced && has(WRITE_BACK)) {
      if (has(WRITE_BACK_SC1)) ASM("buffer_wbl2 sc1"); else ASM("buffer_wbl2 sc0");
      if (has(WRITE_BACK_WAIT)) WAIT("vmcnt(0)");
    }
#define ARRIVE(then) \
  asm volatile("global_atomic_add %0, %1, %2, off sc0\n" then : "=&v"(arrived) \
               : "v"(counter), "v"(1) : "memory")
    if (!fenced || !has(INVALIDATE)) ARRIVE("s_waitcnt vmcnt(0)");
    else if (!has(INVALIDATE_SC1)) ARRIVE("s_waitcnt vmcnt(0)\n buffer_inv sc0");
    else if (!has(ATOMIC_WAIT)) ARRIVE("buffer_inv sc1\n s_waitcnt vmcnt(0)");
    else ARRIVE("s_waitcnt vmcnt(0)\n buffer_inv sc1");
    if (!each_wave) lds[0] = arrived;
  }
  if (!each_wave) __syncthreads();
  if ((each_wave ? __builtin_amdgcn_readfirstlane(arrived) : lds[0]) != gridDim.x - 1) return;

  float sum = 0;
  if (!has(VECTOR_LOAD))
    asm volatile("s_load_dword %0, %1, 1024\n s_waitcnt lgkmcnt(0)" : "=s"(arrived) : "s"(out));
  for (int group = 0; group < gridDim.x; ++group)
    sum += !fenced && has(LOAD_SC1) ? LOAD(PARTIAL(group), RELAXED) : *PARTIAL(group);
  *RESULT = sum;
  if (THREAD % 64 == 0) *counter = 0;
}

// The same in plain HIP. With n = 1 a wait that the compiler can see comes before its fence.
KERNEL(last_to_arrive_in_plain_hip) {
  *PARTIAL(blockIdx.x) = in[ITEM];
  if (n) {
    __builtin_amdgcn_s_waitcnt(0);
    __syncthreads();
    if (THREAD == 0) lds[0] = ADD(COUNTER(0), 1, ACQ_REL);
  } else {
    __threadfence();
    __syncthreads();
    if (THREAD == 0) lds[0] = atomicAdd(COUNTER(0), 1), __threadfence();
  }
  __syncthreads();
  if (lds[0] != gridDim.x - 1) return;
  float sum = 0;
  for (int group = 0; group < gridDim.x; ++group) sum += *PARTIAL(group);
  *RESULT = sum;
}

// Each workgroup spins until the one before it has published a running sum. n = 1 drops the fences.
KERNEL(chain_of_flags) {
  const int group = blockIdx.x;
  float sum = in[ITEM];
  if (group) {
    if (n) while (!LOAD(COUNTER(group - 1), RELAXED)) {}
    else while (!LOAD(COUNTER(group - 1), ACQUIRE)) {}
    sum += *PARTIAL(group - 1);
  }
  *(group == gridDim.x - 1 ? RESULT : PARTIAL(group)) = sum;
  WAIT("vmcnt(0)");
  BARRIER();
  if (THREAD) return;
  if (n) STORE(COUNTER(group), 1, RELAXED);
  else { ASM("buffer_wbl2 sc1\n s_waitcnt vmcnt(0)"); STORE(COUNTER(group), 1, RELAXED); }
}

// A slot is its own flag: it is polled until it is not zero.
KERNEL(tagged_slots) {
  STORE(PARTIAL(blockIdx.x), in[ITEM] + 1.0f, RELAXED);
  if (blockIdx.x) return;
  float sum = 0, slot;
  for (int group = 0; group < gridDim.x; ++group) {
    while ((slot = LOAD(PARTIAL(group), RELAXED)) == 0) {}
    sum += slot - 1;
  }
  *RESULT = sum;
}

// The last to start polls the others' slots. It clears them for the next launch, unless n = 1.
// With n = 2 the first to start leaves its slot empty.
KERNEL(last_to_start_adds) {
  u32 ticket = 0;
  if (THREAD % 64 == 0) ticket = ADD(COUNTER(THREAD / 64), 1, RELAXED);
  ticket = __builtin_amdgcn_readfirstlane(ticket);
  STORE(PARTIAL(blockIdx.x), n == 2 && ticket == 0 ? 0 : in[ITEM] + 1.0f, RELAXED);
  if (ticket != gridDim.x - 1) return;
  float sum = 0, slot;
  for (int group = 0; group < gridDim.x; ++group) {
    while ((slot = LOAD(PARTIAL(group), RELAXED)) == 0) {}
    sum += slot - 1;
    if (n != 1) STORE(PARTIAL(group), 0.0f, RELAXED);
  }
  *RESULT = sum;
  if (THREAD % 64 == 0) *COUNTER(THREAD / 64) = 0;
}

// Counts to n in memory, and leaves every register as it was after each step.
KERNEL(count_in_memory) {
  if (THREAD) return;
  asm volatile(".Lagain:\n global_atomic_add %0, %1, off\n global_load_dword v20, %0, off sc1\n"
               "s_waitcnt vmcnt(0)\n v_cmp_gt_u32 vcc, %2, v20\n v_mov_b32 v20, 0\n"
               "s_cbranch_vccnz .Lagain" :: "v"(out), "v"(1), "s"(n) : "v20", "vcc", "memory");
}

KERNEL(float_atomics) {
  if (n && blockIdx.x == 0) *RESULT = 0;
  unsafeAtomicAdd(RESULT, in[ITEM]);
}

KERNEL(read_back) {
  out[THREAD] = in[THREAD];
  if (n) __syncthreads();
  out[256 + THREAD] = out[127 - THREAD];
}

KERNEL(overwrite_what_others_read) { out[ITEM] = out[(ITEM + 128 * n) % 1024] + 1; }

KERNEL(write_one_place) { out[0] = n ? blockIdx.x : 7; }

KERNEL(write_neighbouring_bytes) {
  reinterpret_cast<u32x4*>(out)[128 + ITEM] = 0;
  reinterpret_cast<char*>(out)[blockIdx.x + 8 * THREAD + (n && blockIdx.x == 2)] = blockIdx.x;
}

// Takes the order of arrival for the order of the grid. With n = 1 it also indexes by that.
KERNEL(count_on_the_order) {
  if (THREAD) return;
  const u32 place = ADD(COUNTER(0), 1, RELAXED);
  out[n ? place - blockIdx.x : blockIdx.x] = n ? 0 : place;
}
