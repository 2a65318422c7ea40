"""The problem in plain Triton: one untuned `tl.dot_scaled` kernel, on unshuffled weights."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from bench.peers._weights_only import unshuffled
from reference import check_implementation as check
from task import input_t

__all__ = ["check", "prepare"]

_TILE_N = 64


@triton.jit
def _quantize(x: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    blocks = x.to(tl.float32).reshape(ROWS, COLUMNS // 32, 32)
    largest_bits = tl.max(tl.abs(blocks), axis=2).to(tl.int32, bitcast=True)
    scales = tl.maximum(((largest_bits + 0x200000) >> 23) - 2, 0)
    size = tl.abs(blocks) * ((254 - scales) << 23).to(tl.float32, bitcast=True)[:, :, None]
    # Count the midpoints passed; a tie passes only where that leads to an even code.
    codes = (size > 0.25).to(tl.uint8) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    codes = codes + (size > 2.5) + (size >= 3.5) + (size > 5.0) + ((blocks < 0).to(tl.uint8) << 3)
    low, high = codes.reshape(ROWS, COLUMNS // 2, 2).split()
    return low | (high << 4), scales.to(tl.uint8)


@triton.jit
def _dot_scaled_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    c: tl.tensor,
    m: int,
    n: int,
    K: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[:, None]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(tl.cdiv(K, TILE_K)):
        value = step * TILE_K + tl.arange(0, TILE_K)[None, :]
        byte = step * (TILE_K // 2) + tl.arange(0, TILE_K // 2)[None, :]
        block = step * (TILE_K // 32) + tl.arange(0, TILE_K // 32)[None, :]
        a_tile = tl.load(a + rows * K + value, (rows < m) & (value < K), 0.0)
        b_codes = tl.load(codes + columns * (K // 2) + byte, (columns < n) & (byte < K // 2), 0)
        b_scales = tl.load(
            scales + columns * (K // 32) + block, (columns < n) & (block < K // 32), 0
        )
        a_codes, a_scales = _quantize(a_tile, TILE_M, TILE_K)
        sums = tl.dot_scaled(a_codes, a_scales, "e2m1", b_codes.T, b_scales, "e2m1", sums)
    tl.store(c + rows * n + columns.T, sums.to(tl.bfloat16), (rows < m) & (columns < n).T)


def prepare(data: input_t) -> Callable[[], torch.Tensor]:
    a, (codes, scales) = data[0], unshuffled(data)
    (m, k), n = a.shape, codes.shape[0]
    tile_m, tile_k = (16, 256) if m <= 32 else (64, 128)
    grid = (triton.cdiv(m, tile_m), triton.cdiv(n, _TILE_N))

    def call() -> torch.Tensor:
        c = a.new_empty((m, n))
        _dot_scaled_kernel[grid](a, codes, scales, c, m, n, k, tile_m, _TILE_N, tile_k)
        return c

    return call
