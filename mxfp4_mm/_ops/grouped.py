"""`grouped_gemm`: a product in which each run of rows has weights of its own."""

from typing import Any

import torch
from torch import Tensor

from mxfp4_mm import _formats
from mxfp4_mm._backends import cpu, plain
from mxfp4_mm._backends.call import Call
from mxfp4_mm._formats import Activations

from . import checks, gradients
from .operation import Operation, define


def grouped_gemm(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    rotation: Tensor | None = None,
    activations: Activations = "mxfp4",
) -> Tensor:
    """`gemm` of each expert's rows of a [m, k] with its own weights, as bfloat16 [m, n].

    The weights and `bias` have a leading axis of experts. `offsets` is int32 [experts], and holds
    the row at which each expert's rows end. Rows after the last of those give zeros.
    """
    checks.require_shuffled(b_shuffle, b_scale_sh)
    tensors = a, b_shuffle, b_scale_sh, offsets, bias, rotation, None
    if (c := OPERATION.eagerly(tensors, (activations,))) is not None:
        return c
    operands: dict[str, object] = {"a": a, "b_shuffle": b_shuffle, "b_scale_sh": b_scale_sh}
    checks.require_tensors(operands | {"offsets": offsets}, {"bias": bias, "rotation": rotation})
    _formats.require_options(activations)
    return _OP(a, b_shuffle, b_scale_sh, offsets, bias, activations, rotation)


def _describe(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    rotation: Tensor | None,
    activations: Activations,
) -> tuple[Call, tuple[int, int]]:
    checks.require_rows("a", a, "m")
    _formats.require_options(activations)
    m, k = a.shape
    call = checks.product(a, k, b_shuffle, b_scale_sh, bias, rotation, grouped=True)
    checks.require_beside(a, "offsets", offsets, (call.experts,), (torch.int32,))
    return call._replace(m=m, activations=activations), (m, call.n)


def _without_kernel(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    rotation: Tensor | None,
    activations: Activations,
) -> Tensor:
    if rotation is not None:  # of a width that no kernel takes, or on a CPU
        tensors = plain.rotated(a, rotation), b_shuffle, b_scale_sh, offsets, bias, None, None
        return OPERATION.run(tensors, (activations,))
    c = a.new_zeros((len(a), b_shuffle.shape[1]))
    for expert, rows in plain.rows_of_experts(offsets, len(a)):
        own_bias = None if bias is None else bias[expert]
        weights = b_shuffle[expert], b_scale_sh[expert]
        c[rows] = cpu.multiply(a[rows], *weights, activations, own_bias)
    return c


def _arrange(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    activations: Activations = "mxfp4",
    rotation: Tensor | None = None,
) -> tuple[tuple[Tensor | None, ...], tuple[Activations]]:
    return (a, b_shuffle, b_scale_sh, offsets, bias, rotation, None), (activations,)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b_shuffle, b_scale_sh, offsets, *_, rotation = inputs
    gradients.save(ctx, gradients.Saved(b_shuffle, b_scale_sh, offsets, rotation, a))


def _backward(ctx: Any, dc: Tensor) -> tuple[Tensor | None, ...]:
    da, d_bias, d_rotation = gradients.of_product(ctx, dc, bias_index=4)
    return da, None, None, None, d_bias, None, d_rotation


_NAMES = "a", "b", "scales", "offsets", "bias", "rotation", "c"
OPERATION = Operation(_NAMES, _describe, _without_kernel)
_OP = define(
    "grouped_gemm(Tensor a, Tensor b_shuffle, Tensor b_scale_sh, Tensor offsets,"
    ' Tensor? bias=None, str activations="mxfp4", Tensor? rotation=None) -> Tensor',
    OPERATION,
    _arrange,
    _backward,
    _save,
)
