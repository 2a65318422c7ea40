"""Layer norm as an autograd Function; the weight gradients are summed with float atomics."""

import torch
import triton
import triton.language as tl


@triton.jit
def norm_forward(X, G, B, Y, Stats, D, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    live = col < D
    x = tl.load(X + row * D + col, live, 0.0)
    mu = tl.sum(x) / D
    centred = tl.where(live, x - mu, 0.0)
    inv = tl.rsqrt(tl.sum(centred * centred) / D + 1e-5)
    tl.store(Stats + 2 * row, mu)
    tl.store(Stats + 2 * row + 1, inv)
    tl.store(
        Y + row * D + col, centred * inv * tl.load(G + col, live) + tl.load(B + col, live), live
    )


@triton.jit
def norm_backward(X, G, Stats, DY, DX, DG, DB, D, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    live = col < D
    inv = tl.load(Stats + 2 * row + 1)
    unit = (tl.load(X + row * D + col, live, 0.0) - tl.load(Stats + 2 * row)) * inv
    dy = tl.load(DY + row * D + col, live, 0.0)
    t = dy * tl.load(G + col, live, 0.0)
    tl.store(DX + row * D + col, inv * (t - (tl.sum(t) + unit * tl.sum(t * unit)) / D), live)
    tl.atomic_add(DG + col, dy * unit, live, sem="relaxed")
    tl.atomic_add(DB + col, dy, live, sem="relaxed")


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, bias):
        rows, d = x.shape
        y, stats = torch.empty_like(x), x.new_empty(rows, 2)
        norm_forward[(rows,)](x, gain, bias, y, stats, d, triton.next_power_of_2(d))
        ctx.save_for_backward(x, gain, stats)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, gain, stats = ctx.saved_tensors
        rows, d = x.shape
        assert dy.is_cuda
        dx = torch.empty_like(x)
        dg, db = torch.zeros(d, device=x.device), torch.zeros(d, device=x.device)
        norm_backward[(rows,)](
            x, gain, stats, dy.contiguous(), dx, dg, db, d, triton.next_power_of_2(d)
        )
        return dx, dg, db


torch.manual_seed(0)
leaves = [torch.randn(s, device="cuda", requires_grad=True) for s in ((24, 200), (200,), (200,))]
upstream = torch.randn(24, 200, device="cuda")
want = torch.nn.functional.layer_norm(leaves[0], (200,), leaves[1], leaves[2])
want_grads = torch.autograd.grad(want, leaves, upstream)
got = Norm.apply(*leaves)
got.backward(upstream)
torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
for leaf, grad in zip(leaves, want_grads, strict=False):
    torch.testing.assert_close(leaf.grad, grad, atol=1e-4, rtol=1e-4)
print("ok")
