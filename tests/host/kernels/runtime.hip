// Launchers that use the HIP runtime as entries do.
#include <hip/hip_runtime.h>
#include <cassert>

using i32x8 = int __attribute__((ext_vector_type(8)));
using f32x4 = float __attribute__((ext_vector_type(4)));

__constant__ int table[4] = {1, 2, 3, 4};
__device__ int calls;

__global__ void count_up(int* first, int* end) {
  if (first + threadIdx.x < end) first[threadIdx.x] += threadIdx.x + 1;
}

__global__ void look_up(int* out) { out[threadIdx.x] = table[threadIdx.x] + 100 * atomicAdd(&calls, 0); }
__global__ void count_call() { ++calls; }
__global__ void follow(int** rows) { rows[threadIdx.x][0] = 7 + threadIdx.x; }

__global__ void vote(int* out) { *out = __syncthreads_count(threadIdx.x % 3 == 0); }

__global__ void talk(int limit) {
  printf("%s %d of %lld: %5.2f%%\n", "lane", threadIdx.x, 1LL << 40, threadIdx.x / 4.f);
  assert(threadIdx.x < limit);
}

__global__ void select_scale(f32x4* out, int scales) {
  const i32x8 ones = 0x22222222;
  out[threadIdx.x] = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(ones, ones, {}, 4, 4, 1, scales, 3, scales);
}

template <int BYTE> __device__ void convert_byte(float* out, int word) {
  out[BYTE] = __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(word, 1.f, BYTE)[0];
  out[4 + BYTE] = __builtin_amdgcn_cvt_scalef32_f32_fp8(word, 512.f, BYTE);
}
__global__ void select_byte(float* out, int word) {
  convert_byte<0>(out, word), convert_byte<1>(out, word), convert_byte<2>(out, word), convert_byte<3>(out, word);
}

extern "C" {

int run_count_up(int* first, int* end, hipStream_t stream) {
  void* arguments[] = {&first, &end};
  return hipLaunchKernel((const void*)count_up, dim3(1), dim3(64), arguments, 0, stream);
}

int run_look_up(int* out, int third) {
  if (hipMemcpyToSymbol(HIP_SYMBOL(table), &third, sizeof third, 2 * sizeof third)) return -1;
  look_up<<<1, 4>>>(out);
  count_call<<<1, 1>>>();
  int seen = 0;
  return hipMemcpyFromSymbol(&seen, HIP_SYMBOL(calls), sizeof seen) ? -1 : seen;
}

void run_follow(int** rows, int count) { follow<<<1, count>>>(rows); }
void run_vote(int* out) { vote<<<1, 192>>>(out); }
void run_talk(int limit) { talk<<<1, 2>>>(limit); }
void run_select_scale(f32x4* out, int scales) { select_scale<<<1, 64>>>(out, scales); }
void run_select_byte(float* out, int word) { select_byte<<<1, 1>>>(out, word); }
int fill(void* to, size_t count) { return hipMemsetAsync(to, 1, count, 0); }

// Counts up in `count` ints of a workspace of 8, and copies those 8 out.
int use_workspace(int* out, int count, int freed) {
  int* workspace;
  if (hipMalloc(&workspace, 32) || hipMemset(workspace, 0, 32)) return -1;
  if (freed && hipFree(workspace)) return -1;
  count_up<<<1, 64>>>(workspace, workspace + count);
  return hipMemcpy(out, workspace, 32, hipMemcpyDeviceToDevice) || hipFree(workspace);
}

int replay_twice(int* first, int* end) {
  hipStream_t stream;
  hipGraph_t graph;
  hipGraphExec_t executable;
  if (hipStreamCreate(&stream) || hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal)) return -1;
  count_up<<<1, 64, 0, stream>>>(first, end);
  if (hipStreamEndCapture(stream, &graph)) return -1;
  if (hipGraphInstantiate(&executable, graph, nullptr, nullptr, 0)) return -1;
  return hipGraphLaunch(executable, stream) || hipGraphLaunch(executable, stream);
}

int describe(long* out, char* architecture) {
  hipDeviceProp_t chip;
  hipFuncAttributes kernel;
  int lanes, resident;
  if (hipGetDeviceProperties(&chip, 0) || hipFuncGetAttributes(&kernel, (const void*)count_up)) return -1;
  if (hipDeviceGetAttribute(&lanes, hipDeviceAttributeWarpSize, 0)) return -1;
  if (hipOccupancyMaxActiveBlocksPerMultiprocessor(&resident, count_up, 256, 60000)) return -1;
  __builtin_strcpy(architecture, chip.gcnArchName);
  out[0] = chip.multiProcessorCount, out[1] = chip.sharedMemPerBlock, out[2] = lanes;
  out[3] = kernel.maxThreadsPerBlock, out[4] = resident;
  return 0;
}

}
