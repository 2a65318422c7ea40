"""Builds a stand-alone HIP program with hipcc, runs it, and checks the transpose that it writes."""

import pathlib
import subprocess
import tempfile

import torch

PROGRAM = r"""
#include <hip/hip_runtime.h>
#include <cstdio>
#include <cstdlib>
#include <vector>
#define MUST(call) if (hipError_t e = (call)) { fprintf(stderr, "%s\n", hipGetErrorString(e)); exit(1); }

__global__ void flip(const float* in, float* out, int rows, int cols) {
  __shared__ float patch[16][17];
  int r = blockIdx.y * 16, c = blockIdx.x * 16, x = threadIdx.x, y = threadIdx.y;
  if (r + y < rows && c + x < cols) patch[y][x] = in[(r + y) * cols + c + x];
  __syncthreads();
  if (c + y < cols && r + x < rows) out[(c + y) * rows + r + x] = patch[x][y];
}

int main() {
  const int rows = 40, cols = 70, bytes = rows * cols * sizeof(float);
  std::vector<float> host(rows * cols);
  for (int i = 0; i < rows * cols; ++i) host[i] = i;
  float *in, *out;
  MUST(hipMalloc(&in, bytes));
  MUST(hipMalloc(&out, bytes));
  MUST(hipMemcpy(in, host.data(), bytes, hipMemcpyHostToDevice));
  flip<<<dim3((cols + 15) / 16, (rows + 15) / 16), dim3(16, 16)>>>(in, out, rows, cols);
  MUST(hipGetLastError());
  MUST(hipMemcpy(host.data(), out, bytes, hipMemcpyDeviceToHost));
  for (float v : host) printf("%g\n", v);
  MUST(hipFree(in));
  MUST(hipFree(out));
  return 0;
}
"""
with tempfile.TemporaryDirectory() as folder:
    source, binary = pathlib.Path(folder, "flip.hip"), pathlib.Path(folder, "flip")
    source.write_text(PROGRAM)
    subprocess.run(
        ["hipcc", "-O2", "--offload-arch=gfx950", str(source), "-o", str(binary)], check=True
    )
    printed = subprocess.run([str(binary)], check=True, capture_output=True, text=True).stdout
got = torch.tensor([float(word) for word in printed.split()], device="cuda").view(70, 40)
torch.testing.assert_close(got, torch.arange(2800.0, device="cuda").view(40, 70).T)
print("ok")
