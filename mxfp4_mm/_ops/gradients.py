"""The gradients of a product. They pass straight through the rounding of its input."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp4_mm._backends import plain
from mxfp4_mm._backends.call import Call

from . import checks
from .operation import Operation, define


class Saved(NamedTuple):
    """Nothing here is made for the backward pass, and `a` is kept only for a rotation's sake."""

    b_shuffle: Tensor
    b_scale_sh: Tensor
    offsets: Tensor | None
    rotation: Tensor | None
    a: Tensor | None


def save(ctx: Any, saved: Saved) -> None:
    needs_a = saved.rotation is not None and saved.rotation.requires_grad
    ctx.save_for_backward(*(saved if needs_a else saved._replace(a=None)))


def of_product(ctx: Any, dc: Tensor, bias_index: int) -> tuple[Tensor | None, ...]:
    """Those of a, the bias and the rotation."""
    b_shuffle, b_scale_sh, offsets, rotation, a = Saved(*ctx.saved_tensors)
    da = d_bias = d_rotation = None
    if any(ctx.needs_input_grad[bias_index : bias_index + 1]):
        d_bias = plain.sum_of_rows(dc, offsets)
    if ctx.needs_input_grad[0] or a is not None:
        da = input_gradient(dc, b_shuffle, b_scale_sh, offsets)
    if rotation is not None and da is not None:
        if a is not None:
            runs, d_runs = (x.reshape(-1, len(rotation)).float() for x in (a, da))
            d_rotation = (runs.T @ d_runs).to(rotation.dtype)
        da = plain.rotated(da, rotation.T)
    return da, d_bias, d_rotation


def input_gradient(
    dc: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor, offsets: Tensor | None
) -> Tensor:
    """dc [..., n] times the weights [n, k], not transposed."""
    da = OPERATION.eagerly((dc, b_shuffle, b_scale_sh, offsets, None), ())
    return _OP(dc, b_shuffle, b_scale_sh, offsets) if da is None else da


def _describe(
    dc: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor, offsets: Tensor | None
) -> tuple[Call, tuple[int, ...]]:
    k, grouped = 2 * b_shuffle.shape[-1], offsets is not None
    call = checks.product(dc, k, b_shuffle, b_scale_sh, None, None, grouped=grouped)
    checks.require_beside(dc, "dc", dc, (*dc.shape[:-1], call.n))
    if offsets is not None:
        checks.require_beside(dc, "offsets", offsets, (call.experts,), (torch.int32,))
    return call._replace(m=math.prod(dc.shape[:-1])).for_gradient(), (*dc.shape[:-1], k)


def _backward(ctx: Any, dda: Tensor) -> tuple[Tensor | None, ...]:
    *weights, offsets = ctx.saved_tensors
    if offsets is None:
        return torch.ops.mxfp4_mm.gemm(dda, *weights, None, "bf16"), None, None, None
    return torch.ops.mxfp4_mm.grouped_gemm(dda, *weights, offsets, None, "bf16"), None, None, None


OPERATION = Operation(("a", "b", "scales", "offsets", "c"), _describe, plain.input_gradient)
_OP = define(
    "input_gradient(Tensor dc, Tensor b_shuffle, Tensor b_scale_sh, Tensor? offsets) -> Tensor",
    OPERATION,
    lambda *tensors: ((*tensors, None), ()),
    _backward,
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:]),
)
