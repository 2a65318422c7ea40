// A barrier in shared memory, which counts arrivals and bytes.
#pragma once
#include "sm90.cuh"

DEVICE u32 address_of(const void* shared) { return __cvta_generic_to_shared(shared); }
template <class T> DEVICE T& shared_at(u32 at) { return *(T*)__cvta_shared_to_generic(at); }

// Lets wgmma and TMA see what this thread has written to shared memory.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A barrier for every thread of the cluster that has not ended. It orders no other memory.
DEVICE void reach_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in another block of the cluster.
DEVICE u32 address_in(u32 block, const void* shared) {
  u32 there;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(address_of(shared)), "r"(block));
  return there;
}

// Writes a lane's sums of COUNT fragments to another block, and counts the bytes at its barrier.
template <u32 COUNT> DEVICE void send(u32 to, u32 barrier, const Sums* sums) {
  UNROLLED (u32 i = 0; i < COUNT; ++i, to += WARP * sizeof(Sums))
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 " [%0], {%2, %3, %4, %5}, [%1];"
                 ::"r"(to), "r"(barrier), "f"(sums[i].item[0]), "f"(sums[i].item[1]),
                   "f"(sums[i].item[2]), "f"(sums[i].item[3]));
}

struct alignas(8) Barrier {
  unsigned long long state;
  DEVICE void expect(u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address_of(this)), "r"(arrivals));
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(address_of(this)), "r"(bytes) : "memory");
  }
  // For the end of a phase of that parity. Before the first phase ends, parity 1 passes.
  DEVICE void wait(u32 parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                 " @!done bra again; }" ::"r"(address_of(this)), "r"(parity) : "memory");
  }
  // For what other blocks send, once. `wait` acquires only the writes of its own block.
  DEVICE void wait_for_cluster() {
    asm volatile("{ .reg .pred done;"
                 " again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;"
                 " @!done bra again; }" ::"r"(address_of(this)) : "memory");
  }
};
