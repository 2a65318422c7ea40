"""A whole layer of experts: routing, both products, the activation and the weighted sum."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mxfp4_mm import _backends, _formats
from mxfp4_mm._backends import plain
from mxfp4_mm._backends.call import Call, Gate, Mixture
from mxfp4_mm._backends.repeats import Tensors
from mxfp4_mm._formats import Activations

from . import checks
from .mixture_steps import HIDDEN, TENSORS, WEIGHTS, Projection, gradients, in_steps, unpack
from .operation import Operation, define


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
    return in_steps(*tokens, up, down, gate, activations)


def _check_tokens(hidden: Tensor, index: Tensor, weights: Tensor) -> None:
    checks.require_rows("hidden", hidden, "tokens")
    if index.ndim != 2 or not index.shape[1]:
        raise ValueError(f"top_k_index has shape {list(index.shape)}; it must be [tokens, choices]")
    shape = hidden.shape[0], index.shape[1]
    checks.require_beside(hidden, "top_k_index", index, shape, (torch.int64, torch.int32))
    checks.require_beside(hidden, "top_k_weights", weights, shape, (torch.bfloat16, torch.float32))


def _describe(*arguments: Any) -> tuple[Call, tuple[int, int]]:
    hidden, index, weights, up, down, gate, activations = unpack(*arguments)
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
    hidden, index, weights, up, down, gate, activations = unpack(*arguments)
    return in_steps(hidden, index, weights, up, down, lambda x: plain.gated(x, gate), activations)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:TENSORS])
    ctx.options = inputs[TENSORS:]


def _backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
    """The forward pass has kept nothing but its inputs."""
    arguments = *ctx.saved_tensors, *ctx.options
    needed = {place for place, is_needed in enumerate(ctx.needs_input_grad) if is_needed}
    is_usual = needed <= {HIDDEN, WEIGHTS} and not torch.is_grad_enabled()
    if is_usual and _has_backward_kernels(*arguments):
        checks.require_tensors({"the output's gradient": d_output}, {})
        found = dict(zip((HIDDEN, WEIGHTS), _BACKWARD_OP(d_output, *arguments), strict=True))
    else:
        found = gradients(d_output, arguments, needed)
    return tuple(found[place] if place in needed else None for place in range(len(arguments)))


def _has_backward_kernels(*arguments: Any) -> bool:
    hidden = arguments[HIDDEN]
    if not hidden.is_cuda or not (gpu := _backends.gpu_of(hidden.device)):
        return False
    call = _describe(*arguments)[0]._replace(m=0, transposed=True)  # m may be symbolic
    return any(gpu.backend.variants(call))


def _arrange_backward(d_output: Tensor, *arguments: Any) -> tuple[Tensors, tuple[Any, ...]]:
    d_weights = torch.empty_like(arguments[WEIGHTS], memory_format=torch.contiguous_format)
    return (*arguments[:TENSORS], d_output, d_weights, None), arguments[TENSORS:]


def _split_backward(*arguments: Any) -> tuple[tuple[Any, ...], Tensor, Tensor]:
    """Into the forward pass's arguments, the output's gradient, and room for the weights'."""
    d_output, d_weights, *options = arguments[TENSORS:]
    return (*arguments[:TENSORS], *options), d_output, d_weights


def _describe_backward(*arguments: Any) -> tuple[Call, Sequence[int]]:
    forward, d_output, _ = _split_backward(*arguments)
    (call, shape), hidden = _describe(*forward), forward[HIDDEN]
    checks.require_beside(hidden, "d_output", d_output, shape)
    return call._replace(transposed=True), hidden.shape


def _backward_without_kernel(*arguments: Any) -> Tensor:
    forward, d_output, d_weights = _split_backward(*arguments)
    leaf = forward[HIDDEN].detach().requires_grad_()
    with torch.no_grad():
        found = gradients(d_output, (leaf, *forward[1:]), {HIDDEN, WEIGHTS})
        d_weights.copy_(found[WEIGHTS])
    return found[HIDDEN]


_OWN = "b", "scales", "bias", "rotation"
_INPUTS = "a", "index", "weights", *_OWN, *(f"down_{name}" for name in _OWN)
OPERATION = Operation((*_INPUTS, "c"), _describe, _without_kernel)
BACKWARD = Operation(
    (*_INPUTS, "d_output", "d_weights", "c"), _describe_backward, _backward_without_kernel
)
_PROJECTION = "Tensor {0}_b_shuffle, Tensor {0}_b_scale_sh, Tensor? {0}_bias, Tensor? {0}_rotation"
_ARGUMENTS = (
    "Tensor hidden, Tensor top_k_index, Tensor top_k_weights,"
    f" {_PROJECTION.format('up')}, {_PROJECTION.format('down')}, str activations,"
    " str gate, bool interleaved, float alpha, float limit, float offset"
)
_OP = define(
    f"experts({_ARGUMENTS}) -> Tensor",
    OPERATION,
    lambda *arguments: ((*arguments[:TENSORS], None), arguments[TENSORS:]),
    _backward,
    _save,
)
_BACKWARD_OP = define(
    f"experts_backward(Tensor d_output, {_ARGUMENTS}) -> (Tensor, Tensor)",
    BACKWARD,
    _arrange_backward,
)
