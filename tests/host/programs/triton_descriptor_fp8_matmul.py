"""An FP8 matmul whose tiles come through tensor descriptors that the host makes."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def product(a, b, c, K, TILE: tl.constexpr):
    i, j = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for p in range(0, K, TILE):
        total = tl.dot(a.load([i, p]), b.load([j, p]).T, total)
    c.store([i, j], total)


torch.manual_seed(0)
m, n, k, tile = 80, 128, 192, 64
a = torch.randn(m, k, device="cuda").to(torch.float8_e4m3fn)
b = torch.randn(n, k, device="cuda").to(torch.float8_e4m3fn)
c = torch.empty(m, n, device="cuda")
views = [TensorDescriptor.from_tensor(t, [tile, tile]) for t in (a, b, c)]
product[(triton.cdiv(m, tile), triton.cdiv(n, tile))](*views, k, tile)
torch.testing.assert_close(c, a.float() @ b.float().T, atol=2e-2, rtol=1e-2)
print("ok")
