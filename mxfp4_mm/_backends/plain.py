"""In plain torch, on any device: the steps for which a back end may have no kernel."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from mxfp4_mm import _formats

from .call import Gate

_PART_VALUES = 1 << 22  # bounds each float32 copy of decoded weights at 16 MiB

GATE_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda g, alpha: g * torch.sigmoid(alpha * g),
    "gelu": lambda g, _: functional.gelu(g),
    "gelu_tanh": lambda g, _: functional.gelu(g, approximate="tanh"),
    "relu": lambda g, _: functional.relu(g),
}


def gated(rows: Tensor, gate: Gate) -> Tensor:
    """In float32, rounded once."""
    return gated_exactly(rows.float(), gate).bfloat16()


def gated_exactly(rows: Tensor, gate: Gate) -> Tensor:
    g, u = (rows[:, ::2], rows[:, 1::2]) if gate.interleaved else rows.chunk(2, -1)
    activated = GATE_FUNCTIONS[gate.function](g.clamp(max=gate.limit), gate.alpha)
    return activated * (u.clamp(-gate.limit, gate.limit) + gate.offset)


def rotated(a: Tensor, rotation: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        runs = a.reshape(-1, len(rotation)).float()
        return (runs @ rotation.float()).bfloat16().view(a.shape)


def rows_of_experts(offsets: Tensor, m: int) -> Iterator[tuple[int, slice]]:
    """Those that have any. An offset counts as at least the one before it, and at most m."""
    start = 0
    for expert, offset in enumerate(offsets.tolist()):
        if (end := min(offset, m)) > start:
            yield expert, slice(start, end)
            start = end


def sum_of_rows(dc: Tensor, offsets: Tensor | None) -> Tensor:
    """Of all rows, or of each expert's."""
    if offsets is None:
        return dc.reshape(-1, dc.shape[-1]).sum(0)
    rows = torch.arange(len(dc), dtype=offsets.dtype, device=dc.device)
    owners = torch.searchsorted(offsets.cummax(0).values, rows, right=True)
    sums = dc.new_zeros((len(offsets) + 1, dc.shape[1]), dtype=torch.float32)
    return sums.index_put((owners,), dc.float(), accumulate=True)[:-1].bfloat16()


def input_gradient(
    dc: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor, offsets: Tensor | None
) -> Tensor:
    """dc [..., n] times the weights [n, k]. It decodes a part of them at a time."""
    if offsets is not None:
        da = dc.new_zeros((len(dc), 2 * b_shuffle.shape[-1]))
        for expert, rows in rows_of_experts(offsets, len(dc)):
            da[rows] = input_gradient(dc[rows], b_shuffle[expert], b_scale_sh[expert], None)
        return da
    n, k = len(b_shuffle), 2 * b_shuffle.shape[1]
    height = (_PART_VALUES // (k * _formats.TILE_N) + 1) * _formats.TILE_N
    scales = _formats.unshuffle_scales(b_scale_sh, n, k)
    decode = functools.partial(_formats.dequantize, dtype=torch.float32)
    sums = dc.new_zeros((dc.numel() // n, k), dtype=torch.float32)
    for start in range(0, n, height):
        part = slice(start, start + height)
        weights = decode(_formats.unshuffle_weight(b_shuffle[part]), scales[part])
        sums.addmm_(dc.reshape(-1, n)[:, part].float(), weights)
    return sums.bfloat16().view(*dc.shape[:-1], k)
