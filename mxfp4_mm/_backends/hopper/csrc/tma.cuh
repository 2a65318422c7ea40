// The tensor memory accelerator, which copies boxes of an array to and from shared memory. What
// lies outside the array reads as zero, and is not written.
#pragma once
#include "barrier.cuh"

constexpr u32 LINE_BYTES = 128, LINE_WORDS = LINE_BYTES / 4;
typedef Words Line[LINE_BYTES / sizeof(Words)];

// Where a swizzled box has a line's 16-byte unit.
DEVICE u32 swizzled(u32 line, u32 unit) { return unit ^ line % 8; }

struct Corner { u32 x, y, z; };  // of a box

#define CONSTANT const __grid_constant__  // which a kernel's Map must be

// What the driver made of a TensorMap in plan.py: an array of 32-bit words with three axes.
struct alignas(64) Map {
  char opaque[128];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // To L2. That is safe before the wait for the previous kernel, as every write passes through L2.
  DEVICE void prefetch(Corner at) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                 ::"l"(this), "r"(at.x), "r"(at.y), "r"(at.z));
  }

  DEVICE void load(void* to, Barrier& done, Keep keep, Corner at) const {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6;"
                 ::"r"(address_of(to)), "l"(this), "r"(address_of(&done)), "r"(at.x), "r"(at.y),
                   "r"(at.z), "l"((u64)keep) : "memory");
  }

  DEVICE void store(const void* from, u32 x, u32 y) const {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
                 " cp.async.bulk.commit_group;"
                 ::"l"(this), "r"(address_of(from)), "r"(x), "r"(y), "r"(0) : "memory");
  }
};

// A copy of plain bytes, which needs no map.
DEVICE void load_bytes(void* to, Barrier& done, const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1], %2, [%3];"
               ::"r"(address_of(to)), "l"(from), "r"(bytes), "r"(address_of(&done)) : "memory");
}

// Both are about the stores that this thread began.
DEVICE void await_sources_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEVICE void await_stores() {
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async;" ::: "memory");
}
