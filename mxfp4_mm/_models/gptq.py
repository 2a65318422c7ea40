"""GPTQ (Frantar and others, 2022) on the MXFP4 grid, in the form that needs no inverse.

The inputs are rounded one after another, and each one's error is made up for by those that follow,
as far as the layer's inputs are correlated. Every function also takes leading axes, for experts.
"""

import torch
from torch import Tensor, nn

from mxfp4_mm import _formats
from mxfp4_mm._formats import BLOCK

_GRID = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_SHRINKAGE = 0.25  # gave the least error on unseen text, from 32 to 2,048 tokens
_DAMPING = 0.01  # of the mean square of the inputs
_SILENT = 1e-6  # of that mean square too
_STRIDE = 128  # inputs whose corrections for all earlier ones come from one matrix product


def choose_weights(weight: Tensor, moments: Tensor, tokens: Tensor) -> Tensor:
    """Values that MXFP4 holds exactly, for a weight [..., n, k], in float32.

    `moments` [..., k, k] is the sum of x^T x over the layer's inputs x, and `tokens` their number.
    """
    weight, k = weight.float(), weight.shape[-1]
    energy = moments.diagonal(dim1=-2, dim2=-1)
    order = energy.argsort(dim=-1, descending=True, stable=True)  # the largest inputs go first
    by_input = order[..., None]
    steps = _scales(weight, energy).mT.take_along_dim(by_input // BLOCK, -2)
    wanted = weight.mT.take_along_dim(by_input, -2)
    feedback = _feedback(moments, order, tokens)

    grid = _Grid(weight.device)
    chosen, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for start in range(0, k, _STRIDE):
        rows = slice(start, start + _STRIDE)
        targets = wanted[..., rows, :] + feedback[..., rows, :start] @ errors[..., :start, :]
        for i in range(start, min(start + _STRIDE, k)):
            target = feedback[..., i : i + 1, start:i] @ errors[..., start:i, :]
            target = target.squeeze(-2).add_(targets[..., i - start, :])
            chosen[..., i, :] = value = grid.nearest(target, steps[..., i, :])
            torch.sub(wanted[..., i, :], value, out=errors[..., i, :])
    return chosen.take_along_dim(order.argsort(dim=-1)[..., None], -2).mT


def _feedback(moments: Tensor, order: Tensor, tokens: Tensor) -> Tensor:
    """At [i, j], for j < i in this order: how much of input j's error is added to input i."""
    backwards, k = order.flip(-1), order.shape[-1]
    moments = moments.take_along_dim(backwards[..., None], -2)
    moments = moments.take_along_dim(backwards[..., None, :], -1)
    diagonal = moments.diagonal(dim1=-2, dim2=-1)
    mean = diagonal.mean(-1, keepdim=True).clamp_(min=torch.finfo(moments.dtype).tiny)
    moments /= mean[..., None]
    chance = _share_of_chance(moments, tokens)
    # With few tokens for its size, much of the correlation is chance, and is trusted less.
    diagonal += _DAMPING + _SHRINKAGE * k / tokens[..., None] * diagonal.clamp(max=1)
    diagonal *= 1 + chance.square() / (1 - chance)
    while (factored := torch.linalg.cholesky_ex(moments)).info.any():  # by rounding errors
        diagonal *= 1.1
    lower = factored.L
    return lower.div_(lower.diagonal(dim1=-2, dim2=-1)[..., None, :].clone()).flip(-2, -1).mT


def _share_of_chance(moments: Tensor, tokens: Tensor) -> Tensor:
    """How much of the inputs' squared correlations unrelated inputs would show too."""
    diagonal = moments.diagonal(dim1=-2, dim2=-1)
    is_live = diagonal > _SILENT
    inverse, live = diagonal.reciprocal().where(is_live, 0), is_live.sum(-1, keepdim=True)
    squares = (inverse[..., None, :] @ moments.square() @ inverse[..., None]).squeeze(-1) - live
    return (live * (live - 1) / tokens[..., None] / squares.clamp(min=_SILENT)).clamp(max=0.99)


def _scales(weight: Tensor, energy: Tensor) -> Tensor:
    """Each block's usual scale or a neighbour: that whose errors, times the inputs, are least."""
    padding = 0, -weight.shape[-1] % BLOCK
    blocks = nn.functional.pad(weight, padding).unflatten(-1, (-1, BLOCK))
    energy = nn.functional.pad(energy, padding).unflatten(-1, (-1, BLOCK)).unsqueeze(-3)
    usual = _formats.scale_bytes(blocks.abs().amax(-1, keepdim=True).view(torch.int32))
    candidates = torch.stack([usual, usual - 1, usual + 1]).clamp_(1, 252)
    candidates = (candidates << 23).view(torch.float32)
    grid = _Grid(weight.device)
    costs = [(grid.nearest(blocks, x).sub_(blocks).square_() * energy).sum(-1) for x in candidates]
    return candidates.squeeze(-1).gather(0, torch.stack(costs).argmin(0, keepdim=True))[0]


class _Grid:
    def __init__(self, device: torch.device) -> None:
        values = [*(-x for x in _GRID[:0:-1]), *_GRID]
        self._values = torch.tensor(values, dtype=torch.float32, device=device)
        self._midpoints = (self._values[1:] + self._values[:-1]) / 2

    def nearest(self, x: Tensor, scales: Tensor) -> Tensor:
        indices = torch.bucketize((x / scales).contiguous(), self._midpoints)
        return self._values.take(indices).mul_(scales)
