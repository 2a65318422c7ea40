"""A whole layer of experts: routing, both products, the activation and the weighted sum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp4_mm import _formats
from mxfp4_mm._backends import plain
from mxfp4_mm._backends.call import Call, Gate, Mixture
from mxfp4_mm._formats import Activations

from . import checks
from .grouped import grouped_gemm
from .operation import Operation, define

_TENSORS = 11  # the three of the tokens, and four of each projection
_HIDDEN, _WEIGHTS = 0, 2  # their places among those


class Projection(NamedTuple):
    """As `grouped_gemm` takes them."""

    b_shuffle: Tensor
    b_scale_sh: Tensor
    bias: Tensor | None = None
    rotation: Tensor | None = None


def experts(
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    up: Projection,
    down: Projection,
    gate: Gate | Callable[[Tensor], Tensor],
    activations: Activations,
) -> Tensor:
    """For each of the bfloat16 tokens [t, k], the weighted sum of its chosen experts' outputs.

    An index equal to the number of experts is skipped. Any other that names no expert makes its
    token NaN. A `gate` that is a function gets the first product's rows, and runs between the two.
    """
    tokens = hidden, top_k_index, top_k_weights
    tensors = *tokens, *up, *down
    if isinstance(gate, Gate):
        output = OPERATION.eagerly((*tensors, None), (activations, *gate))
        if output is not None:
            return output
    names = "hidden", "top_k_index", "top_k_weights"
    checks.require_tensors(dict(zip(names, tokens, strict=True)), {})
    _formats.require_options(activations)
    if isinstance(gate, Gate):
        return _OP(*tensors, activations, *gate)
    _check_tokens(*tokens)
    return _in_steps(*tokens, up, down, gate, activations)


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


def _in_steps(
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    activate: Callable[[Tensor], Tensor],
    activations: Activations,
) -> Tensor:
    """The same from `grouped_gemm` and torch's own operations."""
    pairs = _Sorted(index, count := len(up.b_shuffle))
    # Each gather is a permutation, so that the gradients are added in a fixed order too.
    rows = pairs.of_pairs(hidden[:, None].expand(-1, index.shape[1], -1))
    outputs = pairs.unsorted(pairs.outputs(rows, up, down, activate, activations))
    factors = weights.float().where(pairs.is_expert, torch.where(index == count, 0, torch.nan))
    return (outputs * factors[..., None]).sum(1).bfloat16()


def _check_tokens(hidden: Tensor, index: Tensor, weights: Tensor) -> None:
    checks.require_rows("hidden", hidden, "tokens")
    if index.ndim != 2 or not index.shape[1]:
        raise ValueError(f"top_k_index has shape {list(index.shape)}; it must be [tokens, choices]")
    shape = hidden.shape[0], index.shape[1]
    checks.require_beside(hidden, "top_k_index", index, shape, (torch.int64, torch.int32))
    checks.require_beside(hidden, "top_k_weights", weights, shape, (torch.bfloat16, torch.float32))


def _unpack(*arguments: Any) -> tuple[Any, Any, Any, Projection, Projection, Gate, Activations]:
    hidden, index, weights, *projections = arguments[:_TENSORS]
    activations, *gate = arguments[_TENSORS:]
    up, down = Projection(*projections[:4]), Projection(*projections[4:])
    return hidden, index, weights, up, down, Gate(*gate), activations


def _describe(*arguments: Any) -> tuple[Call, tuple[int, int]]:
    hidden, index, weights, up, down, gate, activations = _unpack(*arguments)
    _check_tokens(hidden, index, weights)
    _formats.require_options(activations)
    if gate.function not in plain.GATE_FUNCTIONS:
        raise ValueError(f"the gate is {gate.function!r}; it must be in {[*plain.GATE_FUNCTIONS]}")
    first = checks.product(hidden, hidden.shape[1], *up, grouped=True, prefix="up.")
    second = checks.product(hidden, first.n // 2, *down, grouped=True, prefix="down.")
    if second.experts != first.experts:
        raise ValueError(f"down has {second.experts} experts, and up has {first.experts}")
    tokens, choices = index.shape
    second = second._replace(activations=activations)
    mixture = Mixture(choices, gate, index.dtype, weights.dtype, second)
    call = first._replace(m=tokens * choices, activations=activations, mixture=mixture)
    return call, (tokens, second.n)


def _without_kernel(*arguments: Any) -> Tensor:
    hidden, index, weights, up, down, gate, activations = _unpack(*arguments)
    return _in_steps(hidden, index, weights, up, down, lambda x: plain.gated(x, gate), activations)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:]


def _backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
    """Runs both products again, so that the forward pass keeps nothing but its inputs.

    The gathers and the weighted sum are undone by hand: autograd would spend longer on them than
    on the products.
    """
    needed, nested = ctx.needs_input_grad, torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = [x.view_as(x) if needed[i] else x for i, x in enumerate(ctx.saved_tensors)]
        hidden, index, weights, up, down, gate, activations = _unpack(*tensors, *ctx.options)
        pairs = _Sorted(index, len(up.b_shuffle))
        tensors[_HIDDEN] = rows = pairs.of_tokens(hidden)
        outputs = pairs.outputs(rows, up, down, lambda x: plain.gated(x, gate), activations)
    d_rows, found = pairs.of_tokens(d_output), {}
    if wanted := {i: x for i, x in enumerate(tensors) if needed[i] and i != _WEIGHTS}:
        d_outputs = (d_rows * pairs.of_pairs(weights)[:, None]).bfloat16()
        own = torch.autograd.grad(outputs, [*wanted.values()], d_outputs, create_graph=nested)
        found = dict(zip(wanted, own, strict=True))
    if needed[_HIDDEN]:
        found[_HIDDEN] = pairs.unsorted(found[_HIDDEN]).sum(1)
    if needed[_WEIGHTS]:
        sums = (outputs * d_rows).sum(1, dtype=torch.float32)
        found[_WEIGHTS] = pairs.unsorted(sums).where(pairs.is_expert, 0).to(weights.dtype)
    return tuple(map(found.get, range(len(needed))))


_OWN = "b", "scales", "bias", "rotation"
_NAMES = "a", "index", "weights", *_OWN, *(f"down_{name}" for name in _OWN), "c"
OPERATION = Operation(_NAMES, _describe, _without_kernel)
_PROJECTION = "Tensor {0}_b_shuffle, Tensor {0}_b_scale_sh, Tensor? {0}_bias, Tensor? {0}_rotation"
_OP = define(
    "experts(Tensor hidden, Tensor top_k_index, Tensor top_k_weights,"
    f" {_PROJECTION.format('up')}, {_PROJECTION.format('down')}, str activations,"
    " str gate, bool interleaved, float alpha, float limit, float offset) -> Tensor",
    OPERATION,
    lambda *arguments: ((*arguments[:_TENSORS], None), arguments[_TENSORS:]),
    _backward,
    _save,
)
