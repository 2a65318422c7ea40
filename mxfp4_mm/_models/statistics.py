"""What calibration learns of one layer's inputs, and the packed layer that follows from it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from mxfp4_mm import _formats
from mxfp4_mm._experts import MXFP4Experts, is_plain_experts, plain_weights
from mxfp4_mm._formats import BLOCK, Activations
from mxfp4_mm._layer import key_of
from mxfp4_mm._linear import MXFP4Linear, is_conv1d, linear_weight
from mxfp4_mm._models import gptq, packing
from mxfp4_mm._rotation import Rotation, hadamard
from mxfp4_mm._stacked import Quantized

_FEWEST_TOKENS = 32
_INPUTS_PER_TOKEN = 16  # a wide layer needs at least one token for so many of its inputs

_MOMENTS_AT_ONCE = 1 << 26  # values, of all the experts that are fitted together


class Statistics(Protocol):
    def add(self, *inputs: Tensor) -> None:
        """Take the arguments of one call, each with a row for every token."""

    def packed(self, exact: bool) -> tuple[nn.Module, dict[str, str]]:
        """The new module; and, by the end of its name, why it or a part was plainly rounded."""


def statistics_for(layer: nn.Module, activations: Activations) -> Statistics:
    kind = _ExpertsStatistics if is_plain_experts(layer) else _LinearStatistics
    return kind(layer, activations)


class Moments:
    """The sum of x^T x over the inputs x of one product. It takes no memory until it sees some."""

    def __init__(self, k: int) -> None:
        self.k, self.tokens = k, 0
        self.sum: Any = None

    def add(self, x: Tensor) -> None:
        x = x.float()
        with torch.autocast(x.device.type, enabled=False):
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
    sums /= sums.amax((-2, -1), keepdim=True)  # so that no sum of them can overflow
    tokens = torch.tensor([each.tokens for each in moments], device=weights.device)
    weights = weights.float()
    with torch.autocast(weights.device.type, enabled=False):
        if rotation is not None:
            weights = rotated(weights, rotation)
            sums = rotated(rotated(sums, rotation).mT, rotation)
        return gptq.choose_weights(weights, sums, tokens)


def rotated(x: Tensor, rotation: Tensor) -> Tensor:
    """The matrix is orthogonal, so a weight and its input are multiplied by the same one."""
    with torch.autocast(x.device.type, enabled=False):
        return (x.unflatten(-1, (-1, len(rotation))) @ rotation.to(x.device)).flatten(-2)


def _rotation_for(k: int, activations: Activations) -> Rotation | None:
    return hadamard(BLOCK) if activations == "mxfp4" and not k % BLOCK else None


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
        rotation = _rotation_for(k, activations)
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


class _ExpertsStatistics:
    """Keeps the tokens and their routing, which take far less room than every expert's moments."""

    def __init__(self, experts: Any, activations: Activations) -> None:
        self._experts, self._activations = experts, activations
        self._calls: list[tuple[Tensor, Tensor]] = []
        self._rounded: dict[str, set[int]] = defaultdict(set)  # experts, by the reason

    def add(self, *inputs: Tensor) -> None:
        hidden = next(x for x in inputs if x.is_floating_point())
        index = next(x for x in inputs if not x.is_floating_point())
        self._calls.append((hidden.clone(), index.clone()))

    def packed(self, exact: bool) -> tuple[nn.Module, dict[str, str]]:
        layer = MXFP4Experts._in_place_of(self._experts, self._activations)
        weights = plain_weights(self._experts)
        first = next(iter(weights))
        count = len(weights[first])
        if all(reason := self._moments(first, expert).shortcoming() for expert in range(count)):
            return packing.rounded(self._experts, self._activations, exact), {"": str(reason)}
        for name, weight in weights.items():
            rotation = _rotation_for(weight.shape[2], self._activations)
            layer._hold(name, self._each_expert(name, weight, rotation), weight.device)
            if rotation:
                setattr(layer, key_of(name, "input_rotation"), rotation)
        layer._renew_weight()
        return layer, {
            f".{i}": reason for reason, own in self._rounded.items() for i in sorted(own)
        }

    def _each_expert(
        self, name: str, weight: Tensor, rotation: Rotation | None
    ) -> Iterator[Quantized]:
        """GPTQ takes a step for each input, so it fits as many experts at once as there is room."""
        matrix = rotation.matrix if rotation else None
        for group in torch.arange(len(weight)).split(1 + _MOMENTS_AT_ONCE // weight.shape[2] ** 2):
            moments = {expert: self._moments(name, expert) for expert in group.tolist()}
            for expert in group.tolist():
                if reason := moments[expert].shortcoming():
                    self._rounded[reason].add(expert)
                    del moments[expert]
            values = fitted(weight[[*moments]], [*moments.values()], matrix) if moments else ()
            chosen = dict(zip(moments, values, strict=True))
            for expert in group.tolist():
                if (own := chosen.get(expert)) is None:
                    own = (
                        weight[expert]
                        if matrix is None
                        else rotated(weight[expert].float(), matrix)
                    )
                yield _formats.quantize_padded(own)

    def _moments(self, name: str, expert: int) -> Moments:
        experts, weights = self._experts, plain_weights(self._experts)
        moments, first = Moments(weights[name].shape[2]), next(iter(weights))
        if not self._calls:
            return moments
        rows = torch.cat([hidden[(index == expert).any(1)] for hidden, index in self._calls])
        if name != first:
            bias = getattr(experts, key_of(first, "bias"))[expert] if experts.has_bias else None
            rows = nn.functional.linear(rows.to(weights[first]), weights[first][expert], bias)
            rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
        moments.add(rows)
        return moments
