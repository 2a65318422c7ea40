// Cooperative groups within a workgroup. A grid knows its ranks, but cannot synchronise.
#pragma once

#include <hip/hip_runtime.h>

// Nothing defines it, so a kernel that calls it meets a limit of the emulator.
extern "C" __device__ void cooperative_groups_grid_sync();

namespace cooperative_groups {

class thread_group {
 public:
  enum Scope { wave, workgroup, grid };
  __device__ thread_group(Scope scope, unsigned rank, unsigned count) : scope(scope), rank(rank), count(count) {}
  __device__ unsigned thread_rank() const { return rank; }
  __device__ unsigned size() const { return count; }
  __device__ unsigned num_threads() const { return count; }
  __device__ bool is_valid() const { return true; }
  __device__ __forceinline__ void sync() const {
    if (scope == grid) cooperative_groups_grid_sync();
    else if (scope == workgroup) __syncthreads();
    else __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "workgroup");  // a wave's lanes are in step
  }

 protected:
  Scope scope;
  unsigned rank, count;
};

struct thread_block : thread_group {
  using thread_group::thread_group;
  static __device__ dim3 group_index() { return blockIdx; }
  static __device__ dim3 thread_index() { return threadIdx; }
  static __device__ dim3 group_dim() { return blockDim; }
};
struct grid_group : thread_group { using thread_group::thread_group; };

__device__ inline thread_block this_thread_block() {
  const unsigned rank = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  return {thread_group::workgroup, rank, blockDim.x * blockDim.y * blockDim.z};
}
__device__ inline grid_group this_grid() {
  const thread_block block = this_thread_block();
  const unsigned index = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  return {thread_group::grid, index * block.size() + block.thread_rank(), gridDim.x * gridDim.y * gridDim.z * block.size()};
}

// Consecutive lanes of one wave, as many as a power of two.
class tiled_group : public thread_group {
 public:
  __device__ tiled_group(const thread_group& parent, unsigned size)
      : thread_group(wave, parent.thread_rank() % size, size), parent(parent) {}
  __device__ unsigned meta_group_rank() const { return parent.thread_rank() / count; }
  __device__ unsigned meta_group_size() const { return (parent.size() + count - 1) / count; }
  template <class T> __device__ T shfl(T value, int from) const { return __shfl(value, from, count); }
  template <class T> __device__ T shfl_up(T value, unsigned by) const { return __shfl_up(value, by, count); }
  template <class T> __device__ T shfl_down(T value, unsigned by) const { return __shfl_down(value, by, count); }
  template <class T> __device__ T shfl_xor(T value, unsigned bits) const { return __shfl_xor(value, bits, count); }
  __device__ unsigned long long ballot(int vote) const { return own(__ballot(vote)); }
  __device__ int any(int vote) const { return ballot(vote) != 0; }
  __device__ int all(int vote) const { return !any(!vote); }
  template <class T> __device__ unsigned long long match_any(T value) const { return own(__match_any(value)); }

 private:
  __device__ unsigned long long own(unsigned long long lanes) const { return lanes >> (__lane_id() - rank) & ~0ull >> (64 - count); }
  thread_group parent;
};

template <unsigned Size, class Parent = void> struct thread_block_tile : tiled_group {
  static_assert(Size && Size <= 64 && !(Size & (Size - 1)), "a tile's size is a power of two, up to a wave's");
  __device__ thread_block_tile(const tiled_group& tile) : tiled_group(tile) {}
  static __device__ constexpr unsigned size() { return Size; }
};

__device__ inline tiled_group tiled_partition(const thread_group& parent, unsigned size) { return {parent, size}; }
template <unsigned Size, class Parent> __device__ thread_block_tile<Size, Parent> tiled_partition(const Parent& parent) {
  return tiled_group(parent, Size);
}

// The lanes that are active where it is made.
struct coalesced_group : thread_group {
  __device__ coalesced_group(unsigned long long lanes)
      : thread_group(wave, __popcll(lanes & ((1ull << __lane_id()) - 1)), __popcll(lanes)), lanes(lanes) {}
  template <class T> __device__ T shfl(T value, int from) const { return __shfl(value, __fns64(lanes, 0, from % count + 1)); }
  template <class T> __device__ T shfl_up(T value, unsigned by) const { return shfl(value, by <= rank ? rank - by : rank); }
  template <class T> __device__ T shfl_down(T value, unsigned by) const { return shfl(value, rank + by < count ? rank + by : rank); }
  unsigned long long lanes;
};
__device__ inline coalesced_group coalesced_threads() { return __ballot(1); }

template <class Group> __device__ void sync(const Group& group) { group.sync(); }
template <class Group> __device__ unsigned thread_rank(const Group& group) { return group.thread_rank(); }
template <class Group> __device__ unsigned group_size(const Group& group) { return group.size(); }

}  // namespace cooperative_groups
