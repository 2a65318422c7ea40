"""An MXFP6 product, e2m3 by e3m2, on the scaled matrix instruction; one wave makes each 16 x 16 tile."""

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <torch/extension.h>
#include <hip/hip_runtime.h>
using i32x8 = int __attribute__((ext_vector_type(8)));
using f32x4 = float __attribute__((ext_vector_type(4)));

// A block of 32 values is six words. The operand's last two words are unused.
__device__ i32x8 block_at(const int* words, int block) {
  const int* w = words + 6 * block;
  return i32x8{w[0], w[1], w[2], w[3], w[4], w[5], 0, 0};
}

__global__ void product(const int* a, const uint8_t* sa, const int* b, const uint8_t* sb, float* c, int n, int blocks) {
  int r = threadIdx.x % 16, g = threadIdx.x / 16, top = blockIdx.x * 16, left = blockIdx.y * 16;
  f32x4 sum = {};
  for (int p = 0; p < blocks; p += 4) {
    int i = (top + r) * blocks + p + g, j = (left + r) * blocks + p + g;
    sum = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(block_at(a, i), block_at(b, j), sum, 2, 3, 0, sa[i], 0, sb[j]);
  }
  for (int i = 0; i < 4; ++i) c[(top + 4 * g + i) * n + left + r] = sum[i];
}

torch::Tensor run(torch::Tensor a, torch::Tensor sa, torch::Tensor b, torch::Tensor sb) {
  auto c = torch::empty({a.size(0), b.size(0)}, a.options().dtype(torch::kFloat));
  product<<<dim3(a.size(0) / 16, b.size(0) / 16), 64>>>((int*)a.data_ptr(), sa.data_ptr<uint8_t>(),
      (int*)b.data_ptr(), sb.data_ptr<uint8_t>(), c.data_ptr<float>(), b.size(0), sa.size(1));
  return c;
}
"""
module = load_inline(
    "mxfp6",
    "torch::Tensor run(torch::Tensor, torch::Tensor, torch::Tensor, torch::Tensor);",
    SOURCE,
    functions=["run"],
    extra_cuda_cflags=["--offload-arch=gfx950"],
)


def operand(rows, k, fraction_bits, bias):
    """Random codes packed from the lowest bit up, their scale bytes, and their values."""
    code = torch.randint(64, (rows, k), device="cuda")
    scale = torch.randint(126, 129, (rows, k // 32), device="cuda")
    exponent, fraction = (code & 31) >> fraction_bits, (code % 2**fraction_bits) / 2**fraction_bits
    size = (fraction + (exponent > 0)) * 2.0 ** (exponent.clamp(min=1) - bias)
    value = torch.where(code >= 32, -size, size) * (2.0 ** (scale - 127)).repeat_interleave(32, 1)
    fours = sum(code[:, i::4] << 6 * i for i in range(4))
    packed = torch.stack([(fours >> shift) & 255 for shift in (0, 8, 16)], 2).flatten(1)
    return packed.to(torch.uint8), scale.to(torch.uint8), value.double()


torch.manual_seed(0)
a, sa, a_values = operand(32, 256, 3, 1)
b, sb, b_values = operand(48, 256, 2, 3)
torch.testing.assert_close(
    module.run(a, sa, b, sb).double(), a_values @ b_values.T, atol=0.5, rtol=1e-3
)
print("ok")
