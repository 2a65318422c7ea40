"""Stochastic rounding to FP8, as in training: each result is a neighbour, and the mean is unbiased."""

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <torch/extension.h>
#include <hip/hip_runtime.h>

__global__ void dither(const float4* x, const int4* noise, int* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, word = 0;
  float4 v = x[i];
  int4 bits = noise[i];
  word = __builtin_amdgcn_cvt_sr_fp8_f32(v.x, bits.x, word, 0);
  word = __builtin_amdgcn_cvt_sr_fp8_f32(v.y, bits.y, word, 1);
  word = __builtin_amdgcn_cvt_sr_fp8_f32(v.z, bits.z, word, 2);
  y[i] = __builtin_amdgcn_cvt_sr_fp8_f32(v.w, bits.w, word, 3);
}

void run(torch::Tensor x, torch::Tensor noise, torch::Tensor y) {
  dither<<<x.numel() / 1024, 256>>>((float4*)x.data_ptr(), (int4*)noise.data_ptr(), (int*)y.data_ptr());
}
"""
module = load_inline(
    "dither",
    "void run(torch::Tensor, torch::Tensor, torch::Tensor);",
    SOURCE,
    functions=["run"],
    extra_cuda_cflags=["--offload-arch=gfx950"],
)
torch.manual_seed(0)
draws = 4096
values = torch.randn(32, device="cuda").sign() * 2 ** (torch.rand(32, device="cuda") * 10 - 3)
x = values.repeat(draws, 1)
noise = torch.randint(-(2**31), 2**31, x.shape, device="cuda").int()
y = torch.empty(x.shape, device="cuda", dtype=torch.float8_e4m3fn)
module.run(x, noise, y)
step = 2 ** (values.abs().log2().floor() - 3)
got, below = y.float() / step, (values / step).floor()
assert ((got == below) | (got == below + 1)).all()
torch.testing.assert_close(
    got.mean(0), values / step, atol=0.05, rtol=0
)  # over six standard errors
print("ok")
