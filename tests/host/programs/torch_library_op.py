"""A Triton kernel shipped as a torch operator for "cuda" only, beside a different kernel for the CPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def squared_relu(X, Y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.maximum(tl.load(X + i, i < n), 0.0)
    tl.store(Y + i, v * v, i < n)


served = []


@torch.library.custom_op("author::squared_relu", mutates_args=(), device_types="cpu")
def activation(x: torch.Tensor) -> torch.Tensor:
    served.append("cpu")
    return x.relu().square()


@activation.register_kernel("cuda")
def _(x):
    served.append("cuda")
    y = torch.empty_like(x)
    squared_relu[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), 256)
    return y


torch.manual_seed(0)
x = torch.randn(1000)
torch.testing.assert_close(activation(x.cuda()).cpu(), activation(x))
assert served == ["cuda", "cpu"], served
print("ok")
