"""What calibration learns of one layer's inputs, and the packed layer that follows from it."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from mxfp4_mm import _formats
from mxfp4_mm._formats import BLOCK, Activations
from mxfp4_mm._linear import MXFP4Linear, is_conv1d, linear_weight
from mxfp4_mm._models import gptq, packing
from mxfp4_mm._rotation import hadamard

_FEWEST_TOKENS = 32
_INPUTS_PER_TOKEN = 16  # a wide layer needs at least one token for so many of its inputs


class Statistics(Protocol):
    def add(self, *inputs: Tensor) -> None:
        """Take the arguments of one call, each with a row for every token."""

    def packed(self, exact: bool) -> tuple[nn.Module, dict[str, str]]:
        """The new module; and, by the end of its name, why it or a part was plainly rounded."""


def statistics_for(layer: nn.Module, activations: Activations) -> Statistics:
    return _LinearStatistics(layer, activations)


class Moments:
    """The sum of x^T x over the inputs x of one product. It takes no memory until it sees some."""

    def __init__(self, k: int) -> None:
        self.k, self.tokens = k, 0
        self.sum: Any = None

    def add(self, x: Tensor) -> None:
        x = x.float()
        self.sum = x.T @ x if self.sum is None else self.sum.addmm_(x.T, x)
        self.tokens += len(x)

    def shortcoming(self) -> str | None:
        """Why GPTQ should not go by this."""
        if self.tokens < (fewest := max(_FEWEST_TOKENS, self.k // _INPUTS_PER_TOKEN)):
            return f"too few tokens reached it (under {fewest})"
        if not self.sum.isfinite().all() or not self.sum.any():
            return "its inputs were all zero, or too large to square"
        return None


def fitted(weights: Tensor, moments: list[Moments], rotation: Tensor | None) -> Tensor:
    """GPTQ's values for weights [len(moments), n, k], whose inputs will be rotated first."""
    sums = torch.stack([each.sum for each in moments]).to(weights.device)
    tokens = torch.tensor([each.tokens for each in moments], device=weights.device)
    weights = weights.float()
    with torch.autocast(weights.device.type, enabled=False):
        if rotation is not None:
            weights = rotated(weights, rotation)
            sums = rotated(rotated(sums, rotation).mT, rotation)
        return gptq.choose_weights(weights, sums, tokens)


def rotated(x: Tensor, rotation: Tensor) -> Tensor:
    """The matrix is orthogonal, so a weight and its input are multiplied by the same one."""
    return (x.unflatten(-1, (-1, len(rotation))) @ rotation.to(x.device)).flatten(-2)


class _LinearStatistics:
    def __init__(self, linear: Any, activations: Activations) -> None:
        self._linear, self._activations = linear, activations
        self._moments = Moments(linear_weight(linear).shape[1])

    def add(self, *inputs: Tensor) -> None:
        self._moments.add(*inputs)

    def packed(self, exact: bool) -> tuple[nn.Module, dict[str, str]]:
        weight, activations = linear_weight(self._linear), self._activations
        if reason := self._moments.shortcoming():
            return packing.rounded(self._linear, activations, exact), {"": reason}
        k = weight.shape[1]
        rotation = hadamard(BLOCK) if activations == "mxfp4" and not k % BLOCK else None
        values = fitted(weight[None], [self._moments], rotation.matrix if rotation else None)[0]
        layer = MXFP4Linear.from_quantized(
            *_formats.quantize_padded(values),
            in_features=k,
            dtype=weight.dtype,
            activations=activations,
            exact=exact,
        )
        layer.was_conv1d = is_conv1d(self._linear)
        if rotation:
            layer.input_rotation = rotation
        return layer, {}
