"""A kernel of our own, built like the one that most of the leaderboard's rows time.

That one is AITER's, which quantises A with ordinary vector instructions, rounding subnormal and
normal codes separately. This does the same work on the same tiles, so it should take the same time.
"""

import re

import torch
import triton
import triton.language as tl


@triton.jit
def quantise(values):
    blocks = values.to(tl.float32).reshape(values.shape[0], values.shape[1] // 32, 32)
    largest = tl.max(tl.abs(blocks), 2).to(tl.int32, bitcast=True)
    scales = tl.maximum(((largest + 0x200000) >> 23) - 2, 0)
    scaled = blocks * tl.exp2(127.0 - scales)[:, :, None]
    size = tl.abs(scaled)
    bits = size.to(tl.int32, bitcast=True)
    subnormal = (size + 2.0**22).to(tl.int32, bitcast=True).to(tl.uint8)
    normal = ((bits + (bits >> 22 & 1) + (0x1FFFFF - (126 << 23))) >> 22).to(tl.uint8)
    codes = tl.where(size >= 6, 7, tl.where(size < 1, subnormal, normal)).to(tl.uint8)
    codes |= (scaled.to(tl.int32, bitcast=True) >> 28 & 8).to(tl.uint8)
    low, high = codes.reshape(values.shape[0], values.shape[1] // 2, 2).split()
    return low | high << 4, scales.to(tl.uint8)


@triton.jit
def product(
    a, b, b_scales, c, m, n, k,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, POLICY: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(n, COLUMNS)
    row0, column0 = tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS
    rows, columns = row0 + tl.arange(0, ROWS)[:, None], column0 + tl.arange(0, COLUMNS)[None, :]
    fragments = (column0 // 16 + tl.arange(0, COLUMNS // 16)[:, None]) % (n // 16)
    a += rows % m * k + tl.arange(0, DEPTH)[None, :]
    b += fragments * (8 * k) + tl.arange(0, 8 * DEPTH)[None, :]
    b_scales += (column0 // 32 + tl.arange(0, COLUMNS // 32)[:, None]) * k + tl.arange(0, DEPTH)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(k // DEPTH):
        scales = tl.load(b_scales, cache_modifier=POLICY)
        scales = scales.reshape(COLUMNS // 32, DEPTH // 256, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
        values, codes = tl.load(a), tl.load(b, cache_modifier=POLICY)
        codes = codes.reshape(COLUMNS // 16, DEPTH // 32, 16, 16).permute(0, 2, 1, 3)
        a_codes, a_scales = quantise(values)
        codes, scales = codes.reshape(COLUMNS, DEPTH // 2), scales.reshape(COLUMNS, DEPTH // 32)
        sums = tl.dot_scaled(a_codes, a_scales, "e2m1", codes.T, scales, "e2m1", sums)
        a, b, b_scales = a + DEPTH, b + 8 * DEPTH, b_scales + DEPTH
    tl.store(c + rows * n + columns, sums.to(tl.bfloat16), (rows < m) & (columns < n))


def launch(row, data):
    """Runs the configuration that the row names."""
    a, _, _, b, scales = data
    rows, columns, depth, warps, stages, waves, mfma = map(
        int, re.findall(r"\d+", row.kernel.partition("preshuffle")[2])
    )
    c = a.new_empty((row.m, row.n))
    product[(triton.cdiv(row.m, rows) * triton.cdiv(row.n, columns),)](
        a, b.view(torch.uint8), scales.view(torch.uint8), c, row.m, row.n, row.k,
        rows, columns, depth, row.cache_modifier.replace("none", ""),
        num_warps=warps, num_stages=stages, waves_per_eu=waves, matrix_instr_nonkdim=mfma,
    )  # fmt: skip
    return c
