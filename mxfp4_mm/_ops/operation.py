"""What every operator shares: its way down to a back end, and its registration with torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from mxfp4_mm import _backends
from mxfp4_mm._backends import real_repeats
from mxfp4_mm._backends.call import Call
from mxfp4_mm._backends.repeats import Tensors

from .checks import require_beside

# Not `torch.library.custom_op`: its layers of Python take longer than a small product does.
LIBRARY = torch.library.Library("mxfp4_mm", "DEF")


@dataclass(frozen=True, eq=False)
class Operation:
    """Both functions take the input tensors and then the options."""

    names: tuple[str, ...]  # of the tensors, as schedules know them; the last is the output
    describe: Callable[..., tuple[Call, Sequence[int]]]  # checks, and gives the result's shape too
    without_kernel: Callable[..., Tensor]

    def eagerly(self, tensors: Tensors, options: tuple[Any, ...]) -> Tensor | None:
        """The result, or None if a mode, a tracer, autograd or the like must see the torch op."""
        if (
            is_dynamo_compiling()
            or _is_torch_function_mode_enabled()
            or _len_torch_dispatch_stack()
            or _profiler_enabled()
            or forward_ad._current_level >= 0
        ):
            return None
        if (result := real_repeats.run((self, options), tensors)) is not None:
            return result
        is_watched = _are_functorch_transforms_active() or _is_tracing()
        if is_watched or needs_gradient(*tensors) or tensors[0] is None:
            return None
        return self._in_full(tensors, options) if all(map(_is_plain, tensors)) else None

    def run(self, tensors: Tensors, options: tuple[Any, ...]) -> Tensor:
        gpu = _backends.gpu_of(tensors[0].device)
        if gpu and (result := gpu.repeats.run((self, options), tensors)) is not None:
            return result
        return self._in_full(tensors, options)

    def fake(self, tensors: Tensors, options: tuple[Any, ...]) -> Tensor:
        return tensors[0].new_empty(self._checked(tensors, options)[1])

    def _in_full(self, tensors: Tensors, options: tuple[Any, ...]) -> Tensor:
        *inputs, out = tensors
        gpu = _backends.gpu_of(inputs[0].device)
        call, shape = self._checked(tensors, options)
        if gpu and (plan := gpu.plan(call)):
            may_repeat = all(x is None or type(x) in _PLAIN for x in tensors)
            key = (self, options) if may_repeat else None
            return gpu.run(call, plan, self.names, tensors, shape, key)
        result = self.without_kernel(*inputs, *options)
        return result if out is None else out.copy_(result)

    def _checked(self, tensors: Tensors, options: tuple[Any, ...]) -> tuple[Call, Sequence[int]]:
        *inputs, out = tensors
        call, shape = self.describe(*inputs, *options)
        if out is not None:
            require_beside(inputs[0], "out", out, shape)
        return call, shape


def define(
    schema: str,
    operation: Operation,
    arrange: Callable[..., tuple[Tensors, tuple[Any, ...]]],
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> Any:
    """Returns the torch op. `arrange` sorts its arguments into tensors and options.

    If there is a second result, `arrange` makes room for it, as the tensor before the output.
    """
    results = schema.rpartition("->")[2].count("Tensor")

    def implementation(method: Callable[..., Tensor]) -> Callable[..., object]:
        def call(*arguments: Any) -> object:
            tensors, options = arrange(*arguments)
            result = method(tensors, options)
            if results == 2:
                return result, tensors[-2]
            return result if results else None

        return call

    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, implementation(operation.run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"mxfp4_mm::{name}", implementation(operation.fake), lib=LIBRARY)
    if backward:
        op = f"mxfp4_mm::{name}"
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=LIBRARY)
    else:
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.mxfp4_mm, name).default


def needs_gradient(*tensors: object) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in tensors
    )


_PLAIN = Tensor, torch.nn.Parameter


def _is_plain(x: Any) -> bool:
    """Whether a kernel can take the tensor's memory for its values."""
    is_strided = type(x) in _PLAIN and x.layout == torch.strided and not x.is_nested
    return x is None or (is_strided and x.is_cuda and not x.is_neg())
