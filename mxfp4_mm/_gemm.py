"""`gemm`, and the two torch ops behind it."""

import functools
import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mxfp4_mm import _cpu, _formats
from mxfp4_mm._formats import Activations
from mxfp4_mm._hopper import shortcuts

_BFLOAT16 = (torch.bfloat16,)


def gemm(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    *,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    activations: Activations = "mxfp4",
    exact: bool = True,
) -> Tensor:
    """Quantise bfloat16 a [..., k] to MXFP4 and multiply it by packed weights [n, k] transposed.

    Returns bfloat16 [..., n], which is `out` if that is given. Gradients pass to a and `bias`.
    A bfloat16 `bias` [n] is added to the rounded product. With `activations="bf16"`, a is not
    quantised. `exact=False` lets a Hopper GPU keep fewer bits in its sums.
    """
    for name, packed in ("b_shuffle", b_shuffle), ("b_scale_sh", b_scale_sh):
        if getattr(packed, "is_shuffled", True) is False:
            raise ValueError(f"{name} is not shuffled; gemm takes what `pack_weights` gives")
    needs_gradient = torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in (a, bias)
    )
    if not is_dynamo_compiling() and not needs_gradient:
        c = shortcuts.table.multiply(a, b_shuffle, b_scale_sh, out, bias, activations, exact)
        if c is not None:
            return c
    _check_types(a, b_shuffle, b_scale_sh, out, bias, activations, exact)
    if out is None:
        return _GEMM(a, b_shuffle, b_scale_sh, bias, activations, exact)
    if needs_gradient:
        _check_beside(a, "out", out, (*a.shape[:-1], b_shuffle.shape[0]))
        return out.copy_(_GEMM(a, b_shuffle, b_scale_sh, bias, activations, exact))
    _GEMM_OUT(a, b_shuffle, b_scale_sh, out, bias, activations, exact)
    return out


def _check_types(
    a: object,
    b_shuffle: object,
    b_scale_sh: object,
    out: object,
    bias: object,
    activations: object,
    exact: object,
) -> None:
    """Name what torch's dispatcher would refuse in the words of its schema."""
    tensors = {"a": a, "b_shuffle": b_shuffle, "b_scale_sh": b_scale_sh, "out": out, "bias": bias}
    for name, tensor in tensors.items():
        # A Proxy stands for a tensor while torch.fx traces.
        if not isinstance(tensor, (Tensor, torch.fx.Proxy)) and (
            tensor is not None or name not in ("out", "bias")
        ):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    _formats.require_options(activations, exact)


@functools.cache
def _kernels() -> ModuleType:
    from mxfp4_mm import _runtime  # imports Triton, which `import mxfp4_mm` does without

    return _runtime


def _checked_rows(
    a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor, bias: Tensor | None, activations: Activations
) -> Tensor:
    if a.ndim == 0:
        raise ValueError("a is a scalar; it must have shape [..., k]")
    rows = a if a.ndim == 2 else a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    _kernels().check(rows, b_shuffle, b_scale_sh)
    _formats.require_options(activations)
    if bias is not None:
        _check_beside(a, "bias", bias, (b_shuffle.shape[0],))
    return rows


def _check_out(a: Tensor, b_shuffle: Tensor, out: Tensor) -> None:
    _check_beside(a, "out", out, (*a.shape[:-1], b_shuffle.shape[0]))
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out requires a gradient; it must not, as gemm has none")


def _check_beside(a: Tensor, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    _formats.require_dtype(name, tensor, _BFLOAT16)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {list(shape)}")
    if tensor.device != a.device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {a.device}, as a is")


def _multiply(
    rows: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    out: Tensor | None,
    bias: Tensor | None,
    activations: Activations,
    exact: bool,
) -> Tensor:
    if bias is not None and bias.requires_grad:
        bias = bias.detach()
    if (kernels := _kernels()).runs_kernels(rows):
        return kernels.multiply(
            rows, b_shuffle, b_scale_sh, out, bias=bias, activations=activations, exact=exact
        )
    c = _cpu.multiply(rows, b_shuffle, b_scale_sh, activations)
    if bias is not None:
        c += bias
    return c if out is None else out.copy_(c)


def _may_overlap(out: Tensor, x: Tensor) -> bool:
    """Whether contiguous `out` meets x's storage. Two storages can share memory, as by DLPack."""
    storage, start = x.untyped_storage(), out.data_ptr()
    return start - storage.nbytes() < storage.data_ptr() < start + out.nbytes


def _gemm(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    bias: Tensor | None = None,
    activations: Activations = "mxfp4",
    exact: bool = True,
) -> Tensor:
    # Compiled programs call the op, and not `gemm`.
    c = shortcuts.table.multiply(a, b_shuffle, b_scale_sh, None, bias, activations, exact)
    if c is not None:
        return c
    rows = _checked_rows(a, b_shuffle, b_scale_sh, bias, activations)
    c = _multiply(rows, b_shuffle, b_scale_sh, None, bias, activations, exact)
    return c if rows is a else c.view(*a.shape[:-1], c.shape[1])


def _gemm_out(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    activations: Activations = "mxfp4",
    exact: bool = True,
) -> None:
    rows = _checked_rows(a, b_shuffle, b_scale_sh, bias, activations)
    _check_out(a, b_shuffle, out)
    inputs = (x for x in (a, b_shuffle, b_scale_sh, bias) if x is not None)
    if not out.is_contiguous() or any(_may_overlap(out, x) for x in inputs):
        c = _multiply(rows, b_shuffle, b_scale_sh, None, bias, activations, exact)
        out.copy_(c.view_as(out))
    else:
        c = out if rows is a else out.view(-1, out.shape[-1])
        _multiply(rows, b_shuffle, b_scale_sh, c, bias, activations, exact)
        torch.autograd.graph.increment_version(out)  # torch cannot see a kernel's write


def _fake_gemm(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    bias: Tensor | None = None,
    activations: Activations = "mxfp4",
    exact: bool = True,
) -> Tensor:
    _checked_rows(a, b_shuffle, b_scale_sh, bias, activations)
    return a.new_empty((*a.shape[:-1], b_shuffle.shape[0]))


def _fake_gemm_out(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    activations: Activations = "mxfp4",
    exact: bool = True,
) -> None:
    _checked_rows(a, b_shuffle, b_scale_sh, bias, activations)
    _check_out(a, b_shuffle, out)


_OPERANDS = "Tensor a, Tensor b_shuffle, Tensor b_scale_sh"
# Programs exported before these options existed call the ops without them.
_OPTIONS = 'Tensor? bias=None, str activations="mxfp4", bool exact=True'

# Not `torch.library.custom_op`: its layers of Python take longer than a small product does.
_LIBRARY = torch.library.Library("mxfp4_mm", "DEF")
for _schema, _kernel, _fake in (
    (f"gemm({_OPERANDS}, {_OPTIONS}) -> Tensor", _gemm, _fake_gemm),
    (f"gemm_out({_OPERANDS}, Tensor(a!) out, {_OPTIONS}) -> ()", _gemm_out, _fake_gemm_out),
):
    _name = _LIBRARY.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mxfp4_mm::{_name}", _fake, lib=_LIBRARY)


def _keep_weights(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _backward(ctx: Any, dc: Tensor) -> tuple:
    b_shuffle, b_scale_sh = ctx.saved_tensors
    n, k = len(b_shuffle), 2 * b_shuffle.shape[1]
    scales = _formats.unshuffle_scales(b_scale_sh, n, k)
    weights = _formats.dequantize(_formats.unshuffle_weight(b_shuffle), scales)
    has_bias = ctx.needs_input_grad[3:4] == (True,)
    return dc @ weights, None, None, dc.reshape(-1, n).sum(0) if has_bias else None, None, None


torch.library.register_autograd(
    "mxfp4_mm::gemm", _backward, setup_context=_keep_weights, lib=_LIBRARY
)
_LIBRARY.impl("gemm_out", torch.library.fallthrough_kernel, "Autograd")

_GEMM = torch.ops.mxfp4_mm.gemm.default
_GEMM_OUT = torch.ops.mxfp4_mm.gemm_out.default
