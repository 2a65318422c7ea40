"""RMS norm in the style of a PyTorch extension: dtype dispatch, accessors and cooperative groups."""

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <torch/extension.h>
#include <hip/hip_runtime.h>
#include <hip/hip_cooperative_groups.h>
namespace cg = cooperative_groups;
template <class T> using Rows = torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits>;

template <class T> __global__ void normalise(Rows<T> x, Rows<T> y) {
  auto team = cg::tiled_partition<32>(cg::this_thread_block());
  int row = blockIdx.x * 4 + threadIdx.x / 32;
  float squares = 0;
  for (int i = team.thread_rank(); i < x.size(1); i += 32) squares += float(x[row][i]) * float(x[row][i]);
  for (int bit = 16; bit; bit /= 2) squares += team.shfl_xor(squares, bit);
  float gain = rsqrtf(squares / x.size(1) + 1e-6f);
  for (int i = team.thread_rank(); i < x.size(1); i += 32) y[row][i] = T(float(x[row][i]) * gain);
}

torch::Tensor rms(torch::Tensor x) {
  TORCH_CHECK(x.size(0) % 4 == 0);
  auto y = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "rms", [&] {
    normalise<scalar_t><<<x.size(0) / 4, 128>>>(x.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>(),
                                                y.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>());
  });
  return y;
}
"""
module = load_inline("rms_rows", "torch::Tensor rms(torch::Tensor x);", SOURCE, functions=["rms"])
torch.manual_seed(0)
for dtype in (torch.float32, torch.float16):
    x = torch.randn(12, 200, device="cuda", dtype=dtype)
    want = torch.nn.functional.rms_norm(x.float(), (200,), eps=1e-6).to(dtype)
    torch.testing.assert_close(module.rms(x), want)
print("ok")
