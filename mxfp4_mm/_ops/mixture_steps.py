"""A layer of experts and its gradients, from `grouped_gemm` and torch's own operations."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp4_mm._backends import plain
from mxfp4_mm._backends.call import Gate
from mxfp4_mm._formats import Activations

from .grouped import grouped_gemm

TENSORS = 11  # of the operator's arguments: three of the tokens, and four of each projection
HIDDEN, WEIGHTS = 0, 2  # their places among those


class Projection(NamedTuple):
    """As `grouped_gemm` takes them."""

    b_shuffle: Tensor
    b_scale_sh: Tensor
    bias: Tensor | None = None
    rotation: Tensor | None = None


def unpack(*arguments: Any) -> tuple[Any, Any, Any, Projection, Projection, Gate, Activations]:
    hidden, index, weights, *projections = arguments[:TENSORS]
    activations, *gate = arguments[TENSORS:]
    up, down = Projection(*projections[:4]), Projection(*projections[4:])
    return hidden, index, weights, up, down, Gate(*gate), activations


class _Sorted:
    """The pairs of a token and a choice, by expert. Nothing here waits for the GPU."""

    def __init__(self, index: Tensor, count: int) -> None:
        self.is_expert = (index >= 0) & (index < count)
        chosen, self._order = index.where(self.is_expert, count).flatten().sort(stable=True)
        every = torch.arange(count, dtype=index.dtype, device=index.device)
        self._offsets = torch.searchsorted(chosen, every, right=True, out_int32=True)
        self._places = self._order.argsort()

    def of_pairs(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, self._order)

    def of_tokens(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._order // self.is_expert.shape[1])

    def unsorted(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._places).unflatten(0, self.is_expert.shape)

    def outputs(
        self,
        rows: Tensor,
        up: Projection,
        down: Projection,
        activate: Callable[[Tensor], Tensor],
        activations: Activations,
    ) -> Tensor:
        def multiply(x: Tensor, by: Projection) -> Tensor:
            options = {"bias": by.bias, "rotation": by.rotation, "activations": activations}
            return grouped_gemm(x, by.b_shuffle, by.b_scale_sh, self._offsets, **options)  # type: ignore[arg-type]

        return multiply(activate(multiply(rows, up)).bfloat16(), down)


def in_steps(
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    activate: Callable[[Tensor], Tensor],
    activations: Activations,
) -> Tensor:
    pairs = _Sorted(index, count := len(up.b_shuffle))
    # Each gather is a permutation, so that the gradients are added in a fixed order too.
    rows = pairs.of_pairs(hidden[:, None].expand(-1, index.shape[1], -1))
    outputs = pairs.unsorted(pairs.outputs(rows, up, down, activate, activations))
    factors = weights.float().where(pairs.is_expert, torch.where(index == count, 0, torch.nan))
    return (outputs * factors[..., None]).sum(1).bfloat16()


def gradients(
    d_output: Tensor, arguments: Sequence[Any], needed: Container[int]
) -> dict[int, Tensor]:
    """Of the operator's arguments at the `needed` places. It runs both products again.

    The gathers and the weighted sum are undone by hand: autograd would spend longer on them than
    on the products.
    """
    inputs, options, nested = arguments[:TENSORS], arguments[TENSORS:], torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = [x.view_as(x) if i in needed else x for i, x in enumerate(inputs)]
        hidden, index, weights, up, down, gate, activations = unpack(*tensors, *options)
        pairs = _Sorted(index, len(up.b_shuffle))
        tensors[HIDDEN] = rows = pairs.of_tokens(hidden)
        outputs = pairs.outputs(rows, up, down, lambda x: plain.gated(x, gate), activations)
    d_rows, found = pairs.of_tokens(d_output), {}
    if wanted := {i: x for i, x in enumerate(tensors) if i in needed and i != WEIGHTS}:
        d_outputs = (d_rows * pairs.of_pairs(weights)[:, None]).bfloat16()
        own = torch.autograd.grad(outputs, [*wanted.values()], d_outputs, create_graph=nested)
        found = dict(zip(wanted, own, strict=True))
    if HIDDEN in needed:
        found[HIDDEN] = pairs.unsorted(found[HIDDEN]).sum(1)
    if WEIGHTS in needed:
        sums = (outputs * d_rows).sum(1, dtype=torch.float32)
        found[WEIGHTS] = pairs.unsorted(sums).where(pairs.is_expert, 0).to(weights.dtype)
    return found
