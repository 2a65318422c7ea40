"""Two textbook Triton kernels, by which the virtual MI355X's speed is measured."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

TILE, K_TILE = 128, 64


@triton.jit
def _product(a, b, c, size, TILE: tl.constexpr, K_TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    k = tl.arange(0, K_TILE)
    a += rows[:, None] * size + k
    b += k[:, None] * size + columns
    total = tl.zeros((TILE, TILE), tl.float32)
    for _ in range(0, size, K_TILE):
        total = tl.dot(tl.load(a), tl.load(b), total)
        a += K_TILE
        b += K_TILE * size
    tl.store(c + rows[:, None] * size + columns, total.to(tl.float16))


@triton.jit
def _softmax(x, y, width, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, WIDTH)
    items = tl.program_id(0) * width + columns
    row = tl.load(x + items, columns < width, -float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(y + items, powers / tl.sum(powers), columns < width)


def product(size: int) -> Callable[[], object]:
    """Checks an fp16 product of two square matrices, and returns a call of it."""
    a, b, c = (torch.randn(size, size, dtype=torch.float16) for _ in range(3))

    def call() -> object:
        return _product[size // TILE, size // TILE](a, b, c, size, TILE, K_TILE)

    call()
    torch.testing.assert_close(c, (a.float() @ b.float()).half(), rtol=1e-3, atol=1e-3)
    return call


def softmax(size: int) -> Callable[[], object]:
    """Checks an fp16 softmax of a square matrix's rows, and returns a call of it."""
    x, y = (torch.randn(size, size, dtype=torch.float16) for _ in range(2))

    def call() -> object:
        return _softmax[(size,)](x, y, size, triton.next_power_of_2(size))

    call()
    torch.testing.assert_close(y, x.float().softmax(1).half())
    return call
