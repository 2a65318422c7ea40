// For many tokens, the first launch of a layer of experts: one workgroup sorts the rows by expert.
// The order of an expert's rows varies from run to run, but no row's result depends on it.
#include "lanes.cuh"

constexpr u32 ROUTE_THREADS = 1024, AT_ONCE = 4;  // loads in flight

__global__ __launch_bounds__(ROUTE_THREADS) void route(const Index* index, int* offsets,
                                                       u32* sorted, u32 m) {
  __shared__ u32 counts[EXPERTS];
  const u32 thread = thread_index();
  auto count = [&](auto visit) {
    for (u32 first = thread; first < m; first += AT_ONCE * ROUTE_THREADS) {
      u64 chosen[AT_ONCE];
      UNROLLED (u32 i = 0; i < AT_ONCE; ++i)
        chosen[i] = index[least(first + i * ROUTE_THREADS, m - 1)];
      UNROLLED (u32 i = 0; i < AT_ONCE; ++i)
        if (const u32 row = first + i * ROUTE_THREADS; row < m && chosen[i] < EXPERTS)
          visit(row, __hip_atomic_fetch_add(counts + chosen[i], 1, __ATOMIC_RELAXED,
                                            __HIP_MEMORY_SCOPE_WORKGROUP));
    }
  };
  for (u32 expert = thread; expert < EXPERTS; expert += ROUTE_THREADS) counts[expert] = 0;
  sync_group();
  count([](u32, u32) {});
  sync_group();
  if (wave_index() == 0)
    for (u32 expert0 = 0, done = 0; expert0 < EXPERTS; expert0 += WAVE) {
      const u32 expert = expert0 + thread, rows = expert < EXPERTS ? counts[expert] : 0;
      const u32 end = done + running_sum(rows);
      if (expert < EXPERTS) counts[expert] = end - rows, offsets[expert] = end;
      done = of_lane(end, WAVE - 1);
    }
  sync_group();
  count([&](u32 row, u32 place) { sorted[place] = row; });
}
