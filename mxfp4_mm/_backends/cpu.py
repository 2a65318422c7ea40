"""The product on a CPU: the reference's float64 sums in plain torch, arranged for speed.

With few rows of A, the time goes to decoding the weights. So they are looked up four codes at a
time, in parts that stay in the cache. Nothing decoded outlives the call.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp4_mm import _formats
from mxfp4_mm._exact import round_once
from mxfp4_mm._formats import BLOCK, TILE_N, Activations

_PART_ELEMENTS = 1 << 17  # of decoded weights: 1 MiB in float64
_CHUNK_ELEMENTS = 1 << 24  # bounds each float64 copy of rows of A or C at 128 MiB
_FEW_ROWS = 16  # up to here, scaling each block's sums is cheaper than scaling its weights


class _Tables(NamedTuple):
    four_values: Tensor  # by two bytes of codes: their doubled values, four int8 in one int32
    half_factor: Tensor  # by scale byte
    factor_of_largest: Tensor  # by the bits of a block's largest magnitude
    nearest_value: Tensor  # by the bits of a bfloat16 value over its block's factor


def multiply(
    a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor, activations: Activations, bias: Tensor | None
) -> Tensor:
    """Return a [m, k] times the weights transposed, summed in float64, as bfloat16."""
    c = _product(a, b_shuffle, b_scale_sh, activations)
    return c if bias is None else c.add_(bias.detach())


def _product(a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor, activations: Activations) -> Tensor:
    (m, k), n = a.shape, b_shuffle.shape[0]
    chunk_rows = 1 + _CHUNK_ELEMENTS // max(n, k)
    if m > chunk_rows:
        chunks = a.split(chunk_rows)
        return torch.cat([_product(rows, b_shuffle, b_scale_sh, activations) for rows in chunks])

    tables, blocks = _tables(), k // BLOCK
    a = a.detach().reshape(m, blocks, BLOCK)
    values = _rounded(a) if activations == "mxfp4" else a.double()
    scales = _look_up(b_scale_sh.view(torch.uint8).flatten(), _scale_positions(n, k))
    factors = _look_up(tables.half_factor, scales)  # [blocks, n]
    codes = b_shuffle.view(torch.uint8).contiguous()
    if codes.storage_offset() % 2:  # two bytes cannot be viewed as one index there
        codes = codes.clone()
    tiles = codes.view(torch.uint16).view(n // TILE_N, blocks, -1)
    parts = tiles.transpose(0, 1).split(1 + max(_PART_ELEMENTS // k, m) // TILE_N, dim=1)
    decoded = (
        _look_up(tables.four_values, part).view(torch.int8).view(blocks, -1, BLOCK).double()
        for part in parts
    )  # each [blocks, some of n, 32], without its scales

    sums, start = values.new_empty((m, n)), 0
    for weights in decoded:
        columns = slice(start, start := start + weights.shape[1])
        if m <= _FEW_ROWS:
            block_sums = torch.bmm(values.transpose(0, 1), weights.mT)
            sums[:, columns] = block_sums.mul_(factors[:, None, columns]).sum(0)
        else:
            weights *= factors[:, columns, None]
            sums[:, columns] = values.flatten(1) @ weights.transpose(0, 1).flatten(1).T
    return round_once(sums.add_(0.0))  # a sum starts from +0


def _rounded(blocks: Tensor) -> Tensor:
    """The values that `quantize` gives bfloat16 blocks [..., 32], in float64."""
    tables = _tables()
    largest = (blocks.view(torch.int16) & 0x7FFF).amax(-1, keepdim=True)
    factors = _look_up(tables.factor_of_largest, largest)
    scaled = (blocks / factors).bfloat16()
    return _look_up(tables.nearest_value, scaled.view(torch.uint16)).mul_(factors)


def _look_up(table: Tensor, keys: Tensor) -> Tensor:
    # Several times as fast as `table[keys]`, and as selecting rows of a two-dimensional table.
    indices = keys.to(torch.int32, memory_format=torch.contiguous_format)
    return table.index_select(0, indices.flatten()).view(keys.shape)


@functools.lru_cache(maxsize=16)  # a model has few shapes
def _scale_positions(n: int, k: int) -> Tensor:
    """Where each block of each row has its scale among the shuffled ones, as [k/32, n]."""
    rows, columns = _formats.shuffled_scales_shape(n, k)
    positions = torch.arange(rows * columns, dtype=torch.int32, device="cpu").view(rows, columns)
    return _formats.in_plain_order(positions, n, k).T.contiguous()


@functools.cache
def _tables() -> _Tables:
    """What `quantize` and `dequantize` give for every input, so that the rules stand once."""
    patterns = torch.arange(1 << 16, device="cpu").to(torch.uint16)
    codes = patterns.view(torch.uint8).view(-1, BLOCK // 2)
    doubled = _formats.dequantize(codes, torch.full_like(codes[:, :1], 128)).to(torch.int8)
    factor = patterns[:256].to(torch.uint8).view(torch.float8_e8m0fnu).double()

    blocks = patterns.view(torch.bfloat16)[:, None].repeat(1, BLOCK)
    _, scales = _formats.quantize(blocks[: 1 << 15])
    blocks[:, 1:] = 4  # gives the factor 1 to every value below 7, and no other is looked up
    nearest = _formats.dequantize(*_formats.quantize(blocks))[:, 0].double()
    return _Tables(
        four_values=doubled.view(torch.int32).flatten(),
        half_factor=factor / 2,
        factor_of_largest=_look_up(factor, scales.flatten()),
        nearest_value=nearest,
    )
