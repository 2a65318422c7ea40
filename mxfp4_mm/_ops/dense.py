"""`gemm`, and the two torch ops behind it."""

import math
from typing import Any

from torch import Tensor

from mxfp4_mm import _formats
from mxfp4_mm._backends import cpu, plain
from mxfp4_mm._backends.call import Call
from mxfp4_mm._formats import Activations

from . import checks, gradients
from .operation import Operation, define, needs_gradient


def gemm(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    *,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    rotation: Tensor | None = None,
    activations: Activations = "mxfp4",
    exact: bool = True,
) -> Tensor:
    """Quantise bfloat16 a [..., k] to MXFP4 and multiply it by packed weights [n, k] transposed.

    Returns bfloat16 [..., n], which is `out` if that is given. A bfloat16 `bias` [n] is added to
    the rounded product. Each run of a that is as long as the square `rotation` is multiplied by
    that first. With `activations="bf16"`, a is not quantised. `exact=False` lets a Hopper GPU
    keep fewer bits in its sums.
    """
    checks.require_shuffled(b_shuffle, b_scale_sh)
    tensors = a, b_shuffle, b_scale_sh, bias, rotation, out
    if (c := OPERATION.eagerly(tensors, (activations, exact))) is not None:
        return c
    operands: dict[str, object] = {"a": a, "b_shuffle": b_shuffle, "b_scale_sh": b_scale_sh}
    checks.require_tensors(operands, {"out": out, "bias": bias, "rotation": rotation})
    _formats.require_options(activations, exact)
    if out is None:
        return _GEMM(a, b_shuffle, b_scale_sh, bias, activations, exact, rotation)
    if not needs_gradient(*tensors):
        _GEMM_OUT(a, b_shuffle, b_scale_sh, out, bias, activations, exact, rotation)
        return out
    if out.requires_grad and out.is_leaf:
        raise ValueError("out requires a gradient and is a leaf, so it cannot be written")
    c = _GEMM(a, b_shuffle, b_scale_sh, bias, activations, exact, rotation)
    checks.require_beside(a, "out", out, c.shape)
    return out.copy_(c)


def _describe(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    bias: Tensor | None,
    rotation: Tensor | None,
    activations: Activations,
    exact: bool,
) -> tuple[Call, tuple[int, ...]]:
    checks.require_rows("a", a)
    _formats.require_options(activations, exact)
    call = checks.product(a, a.shape[-1], b_shuffle, b_scale_sh, bias, rotation)
    m, exact = math.prod(a.shape[:-1]), exact or activations == "bf16"
    return call._replace(m=m, activations=activations, exact=exact), (*a.shape[:-1], call.n)


def _without_kernel(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    bias: Tensor | None,
    rotation: Tensor | None,
    activations: Activations,
    exact: bool,
) -> Tensor:
    if rotation is not None:  # of a width that no kernel takes, or on a CPU
        tensors = plain.rotated(a, rotation), b_shuffle, b_scale_sh, bias, None, None
        return OPERATION.run(tensors, (activations, exact))
    c = cpu.multiply(a.reshape(-1, a.shape[-1]), b_shuffle, b_scale_sh, activations, bias)
    return c.view(*a.shape[:-1], len(b_shuffle))


def _arrange(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    out: Tensor | None,
    bias: Tensor | None = None,
    activations: Activations = "mxfp4",
    exact: bool = True,
    rotation: Tensor | None = None,
) -> tuple[tuple[Tensor | None, ...], tuple[Activations, bool]]:
    return (a, b_shuffle, b_scale_sh, bias, rotation, out), (activations, exact)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b_shuffle, b_scale_sh, *_, rotation = inputs
    gradients.save(ctx, gradients.Saved(b_shuffle, b_scale_sh, None, rotation, a))


def _backward(ctx: Any, dc: Tensor) -> tuple[Tensor | None, ...]:
    da, d_bias, d_rotation = gradients.of_product(ctx, dc, bias_index=3)
    return da, None, None, d_bias, None, None, d_rotation


OPERATION = Operation(("a", "b", "scales", "bias", "rotation", "c"), _describe, _without_kernel)
_OPERANDS = "Tensor a, Tensor b_shuffle, Tensor b_scale_sh"
_OPTIONS = 'Tensor? bias=None, str activations="mxfp4", bool exact=True, Tensor? rotation=None'
_GEMM = define(
    f"gemm({_OPERANDS}, {_OPTIONS}) -> Tensor",
    OPERATION,
    lambda a, b_shuffle, b_scale_sh, *options: _arrange(a, b_shuffle, b_scale_sh, None, *options),
    _backward,
    _save,
)
_GEMM_OUT = define(f"gemm_out({_OPERANDS}, Tensor(a!) out, {_OPTIONS}) -> ()", OPERATION, _arrange)
