// A stand-alone program. Its first argument says how it ends.
#include <hip/hip_cooperative_groups.h>
#include <hip/hip_runtime.h>

#include <cstdio>
#include <filesystem>
#include <future>
#include <iostream>
#include <random>
#include <regex>

namespace cg = cooperative_groups;

__global__ void groups(int* out) {
  const auto block = cg::this_thread_block();
  const auto tile = cg::tiled_partition<16>(block);
  int* mine = out + 4 * cg::this_grid().thread_rank();
  int sum = block.thread_rank();
  for (int distance = tile.size() / 2; distance; distance /= 2) sum += tile.shfl_down(sum, distance);
  mine[0] = tile.shfl(sum, 0), mine[1] = tile.meta_group_rank(), mine[2] = tile.ballot(block.thread_rank() % 32 < 3);
  mine[3] = 0;
  if (block.thread_rank() % 2) mine[3] = cg::coalesced_threads().shfl_up(block.thread_rank(), 1);
  block.sync();
  if (cg::this_grid().thread_rank() == 0) printf("device\n");
}

__global__ void whole_grid() { cg::this_grid().sync(); }

struct Farewell { ~Farewell() { std::cout << "destroyed\n"; } } farewell;

int main(int, char** arguments) {
  const std::string how = arguments[1];
  int *out, host[256][4];
  (void)hipMalloc(&out, sizeof host - 4 * (how == "overrun"));
  std::cout << "host\n";
  if (how == "grid") whole_grid<<<2, 64>>>();
  std::async(std::launch::async, [&] { groups<<<2, dim3(32, 4)>>>(out); }).get();
  (void)hipMemcpy2D(host, 16, out, 16, 16, 256, hipMemcpyDeviceToHost);
  for (int thread : {0, 37, 255})
    printf("%d %d %d %d\n", host[thread][0], host[thread][1], host[thread][2], host[thread][3]);
  try {
    std::async([] { return std::stoi("x" + std::to_string(std::random_device()())); }).get();
  } catch (const std::invalid_argument&) {
    std::cout << std::regex_replace(std::filesystem::path("a/b.c").stem().string(), std::regex("b"), "caught\n");
  }
  exit(3);
}
