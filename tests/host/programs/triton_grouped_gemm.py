"""Several products of different heights in one launch, reached through a table of pointers."""

import torch
import triton
import triton.language as tl


@triton.jit
def grouped(Table, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr):
    entry = Table + 4 * tl.program_id(0)
    a = tl.load(entry).to(tl.pointer_type(tl.float16))
    b = tl.load(entry + 1).to(tl.pointer_type(tl.float16))
    c = tl.load(entry + 2).to(tl.pointer_type(tl.float16))
    height = tl.load(entry + 3).to(tl.int32)
    t = tl.arange(0, TILE)
    j = tl.program_id(1) * TILE + t[None, :]
    for top in range(0, height, TILE):
        i = top + t[:, None]
        total = tl.zeros((TILE, TILE), tl.float32)
        for p in range(0, K, TILE):
            left = tl.load(a + i * K + p + t[None, :], i < height, 0.0)
            total = tl.dot(left, tl.load(b + (p + t[:, None]) * N + j), total)
        tl.store(c + i * N + j, total, i < height)


torch.manual_seed(0)
n, k, heights = 64, 96, (5, 70, 32, 1)
half = {"device": "cuda", "dtype": torch.float16}
groups = [
    (torch.randn(m, k, **half), torch.randn(k, n, **half), torch.empty(m, n, **half))
    for m in heights
]
table = torch.tensor(
    [[a.data_ptr(), b.data_ptr(), c.data_ptr(), len(a)] for a, b, c in groups], device="cuda"
)
grouped[(len(groups), n // 32)](table, n, k, 32)
for a, b, c in groups:
    torch.testing.assert_close(c.float(), a.float() @ b.float(), atol=2e-2, rtol=2e-3)
print("ok")
