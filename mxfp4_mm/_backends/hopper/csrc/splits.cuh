// Where the blocks of a cluster divide k, they add up their sums. Under each fragment of B, each
// half of the rows has an owner among them, which adds the others' sums to its own, in order.
#pragma once
#include "barrier.cuh"

constexpr u32 MOST_SPLITS = 8;  // the largest cluster that every Hopper allows

// What a warp needs for one fragment of B, in shared memory.
template <u32 FRAGS> class Splits {
  static constexpr u32 HALF = FRAGS / 2;

  // Addresses in the owner of each half. If that is this block, there is no barrier to tell.
  struct alignas(16) Routes { u32 inbox[2], barrier[2]; } routes;
  Barrier delivered;

 public:
  typedef Sums Inbox[HALF][WARP];  // a block needs one from each other block for each half it owns

  DEVICE void set_up_barrier() { delivered.expect(1); }

  // If k is split, one lane calls this for each half, best while the warp waits for something else.
  DEVICE void find_route(u32 frag, u32 half, Inbox* inboxes) {
    const u32 split = blockIdx.z, splits = gridDim.z;
    // The blocks take turns along the halves of all fragments.
    const u32 turn = (2 * frag + half) / splits, owner = 2 * frag + half - turn * splits;
    const Inbox *first = inboxes + turn * (splits - 1), *ours = first + split - (split > owner);
    routes.inbox[half] = owner == split ? address_of(first) : address_in(owner, ours);
    routes.barrier[half] = owner == split ? 0 : address_in(owner, &delivered);
    if (owner == split) delivered.arrive_expecting((splits - 1) * sizeof(Inbox));
  }

  DEVICE bool owns(u32 f) const { return gridDim.z == 1 || !routes.barrier[f / HALF]; }

  // `store_from(row)` gives a function, which gets each finished fragment from that row on, and its
  // number among those.
  template <class StoreFrom> DEVICE void add(Sums (&sums)[FRAGS], u32 lane, StoreFrom store_from) {
    __syncwarp();
    Routes own = gridDim.z > 1 ? routes : Routes{};
    UNROLLED (u32 half = 0; half < 2; ++half) {
      own.inbox[half] += lane * sizeof(Sums);
      if (own.barrier[half]) send<HALF>(own.inbox[half], own.barrier[half], sums + half * HALF);
    }
    _Pragma("unroll 1") for (u32 half = 0; half < 2; ++half) {
      if (!own.barrier[0]) {
        const auto store = store_from(half * HALF * FRAG_M);
        if (gridDim.z > 1) receive(sums, own.inbox[0]);
        UNROLLED (u32 f = 0; f < HALF; ++f) store(f, sums[f]);
        if (gridDim.z > 1) return;
      }
      UNROLLED (u32 f = 0; f < HALF; ++f) sums[f] = sums[HALF + f];
      own.inbox[0] = own.inbox[1], own.barrier[0] = own.barrier[1];
    }
  }

 private:
  DEVICE void receive(Sums (&sums)[FRAGS], u32 from) {
    const u32 others = gridDim.z - 1;
    auto add_other = [&](u32 other) {
      UNROLLED (u32 f = 0; f < HALF; ++f) sums[f] += (&shared_at<Inbox>(from))[other][f][0];
    };
    delivered.wait_for_cluster();
    // With few rows it is the wait for each load that takes the time.
    if constexpr (HALF <= 2) {
      UNROLLED (u32 other = 0; other < MOST_SPLITS - 1; ++other)
        if (other < others) add_other(other);
    } else {
      u32 other = 0;
      _Pragma("unroll 1") do add_other(other); while (++other < others);
    }
  }
};
