"""Tensors on "cuda" as Python sees them: CPU tensors that answer, move and refuse as a GPU's do.

A build of torch without ROCm cannot run autograd on a tensor that is really on "cuda". So this
mode translates the name, and operations.py keeps track of the place below autograd.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from . import current, operations, pointers
from .placement import (
    Place,
    any_on_gpu,
    dispatched_as,
    place_of,
    poison,
    put,
    shares_memory,
    tensors_in,
)
from .torch_device import require_the_gpu

_ALLOCATORS = (
    *(torch.empty, torch.empty_like, torch.empty_strided),
    *(Tensor.new_empty, Tensor.new_empty_strided),
)
_ANSWERS_ON_GPU: dict[Any, object] = {
    Tensor.device.__get__: torch.device("cuda", 0),
    Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
    Tensor.get_device: 0,
    Tensor.record_stream: None,
}
_MOVES = {Tensor.cuda: Place.GPU, Tensor.cpu: Place.HOST, Tensor.pin_memory: Place.PINNED}
_CONVERSIONS = (Tensor.to, Tensor.type, Tensor.type_as, torch.as_tensor, torch.asarray)
# The names of the functions that take tensors on both sides.
_MIXING = {
    *("copy_", "__getitem__", "__setitem__", "index_put", "index_put_", "new_tensor", "__set__"),
    *("view_as", "expand_as", "reshape_as", "is_same_size", "_has_compatible_shallow_copy_type"),
    *("backward", "grad", "ctc_loss", "tensor_split"),
}


class _CudaTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if torch.compiler.is_compiling() or (block := current.block()) is None:
            return func(*args, **kwargs)
        if func is Tensor.data_ptr:
            pointers.note(args[0])  # which spares a launch the search for it
        is_watched = types or torch._C._len_torch_dispatch_stack() > block.visible  # as by opcheck
        if not is_watched and (operator := operations.programs_own(func, args, kwargs)):
            # torch would run the operator's Python code with this mode switched off.
            with self, dispatched_as(any_on_gpu(*args, *kwargs.values())):
                return torch._C._dispatch_call_boxed(operator._handle, *args, **kwargs)
        if block.visible and (answer := _answer(func, args, kwargs)) is not NotImplemented:
            return answer
        if block.visible and torch._C._is_torch_function_enabled() and any(map(_intercepts, types)):
            return NotImplemented  # torch then calls the subclass, with this mode still on
        func, args, destination = _for_the_cpu(func, list(args), kwargs)
        if block.visible:
            result = _placed(func, args, kwargs, destination)
        else:
            result = func(*args, **kwargs)
        if func in _ALLOCATORS and type(result) is Tensor and result.is_cpu:
            poison(result)
        return result


def _intercepts(subclass: type[Tensor]) -> bool:
    owner = next(it for it in subclass.__mro__ if "__torch_function__" in vars(it))
    return owner is not Tensor and inspect.ismethod(subclass.__torch_function__)


def named_cuda() -> AbstractContextManager[object]:
    """Within the block, this thread can ask for tensors on "cuda"."""
    is_on = any(isinstance(mode, _CudaTensors) for mode in _get_current_function_mode_stack())
    return nullcontext() if is_on else _CudaTensors()


@current.process_wide
def beyond_the_mode() -> Iterator[None]:
    """torch switches it off in what autograd calls back, and never shows it a new wrapper."""
    real_push = torch._C._autograd._push_saved_tensors_default_hooks
    real_wrapper = Tensor._make_wrapper_subclass

    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        _, _, place = _for_the_cpu(real_wrapper, [], kwargs)
        made = real_wrapper(*args, **kwargs)
        return put(made, place) if place and current.is_visible() else made

    def with_gpu(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with named_cuda():
                return function(*args, **kwargs)

        return call

    def push(*hooks: Callable[..., Any]) -> None:
        real_push(*map(with_gpu, hooks))

    run = with_gpu(torch.autograd._engine_run_backward)
    with (
        current.replacing(torch.autograd, _engine_run_backward=run),
        current.replacing(torch._C._autograd, _push_saved_tensors_default_hooks=push),
        current.replacing(Tensor, _make_wrapper_subclass=wrapper),
    ):
        yield


def _answer(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func is torch.device and args and type(args[0]) is int:
        return torch.device("cuda", args[0])
    if func is Tensor.is_pinned:
        return place_of(args[0]) is Place.PINNED
    if not (args and isinstance(args[0], Tensor) and place_of(args[0]) is Place.GPU):
        return NotImplemented
    if func in (Tensor.numpy, Tensor.__array__):
        if not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use .cpu()")
        return func(args[0].clone(), **kwargs)
    if func is Tensor.__repr__:
        return f"{func(*args, **kwargs)[:-1]}, device='cuda:0')"
    if func is Tensor.type and len(args) == 1 and not kwargs:
        return func(args[0]).replace("torch.", "torch.cuda.")
    return _ANSWERS_ON_GPU.get(func, NotImplemented)


def _for_the_cpu(
    func: Any, args: list[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], list[Any], Place | None]:
    """The call rewritten, `kwargs` in place, and where it asks for its result."""
    if func in _MOVES:
        _place_named(args[1] if args[1:] else kwargs.get("device"))  # refuses a second GPU
        kwargs.clear()
        return Tensor.to, [args[0], "cpu"], _MOVES[func]
    destination = None
    if func in (Tensor.to, Tensor.type_as) and len(args) > 1:
        if isinstance(args[1], Tensor):
            destination = place_of(args[1])
        elif destination := _place_named(args[1]):
            args[1] = "cpu"
    if func is Tensor.type and len(args) > 1 and "torch.cuda." in str(args[1]):
        name = args[1] if isinstance(args[1], str) else f"torch.{args[1].__name__}"
        destination, args[1] = Place.GPU, name.replace("cuda.", "")
    device = kwargs.get("device")
    if device is None and func in torch.utils._device._device_constructors():
        device = torch.utils._device.CURRENT_DEVICE
    if named := _place_named(device):
        destination, kwargs["device"] = named, "cpu"
    return func, args, Place.PINNED if kwargs.pop("pin_memory", False) else destination


def _place_named(device: Any) -> Place | None:
    kind, _, index = (f"cuda:{device}" if type(device) is int else str(device)).partition(":")
    if kind == "cuda" and current.is_visible():
        require_the_gpu(int(index or 0))
    return {"cuda": Place.GPU, "cpu": Place.HOST}.get(kind)


def _placed(func: Any, args: list[Any], kwargs: dict[str, Any], destination: Place | None) -> Any:
    inputs, name = tensors_in(*args, *kwargs.values()), getattr(func, "__name__", "")
    source = Place.GPU if any_on_gpu(*inputs) else Place.HOST
    if func is torch.tensor and args and not isinstance(args[0], Tensor):
        destination = destination or Place.HOST  # wherever the numbers in its list lie
    if source is Place.GPU and destination is None and _mixes_wrongly(name, inputs):
        raise RuntimeError(
            f"{name}: Expected all tensors to be on the same device, "
            "but found at least two devices, cuda:0 and cpu!"
        )
    if func in _CONVERSIONS and destination:
        with dispatched_as(False):
            result = func(*args, **kwargs)
        if (place_of(result), destination) in ((destination,) * 2, (Place.PINNED, Place.HOST)):
            return result
        return _Move.apply(result, destination)
    with operations.landing(destination, source):
        if getattr(func, "is_one_launch", False):
            return operations.run(name, func, args, kwargs, tensors_in(kwargs["out"]))
        with dispatched_as(
            source is Place.GPU and name not in _MIXING and operations.any_replaced()
        ):
            result = func(*args, **kwargs)
    if name != "__get__":  # some functions, such as `torch.tensor`, allocate unseen
        for tensor in tensors_in(result):
            if not shares_memory(tensor, inputs) and name != "grad":
                put(tensor, destination or source)
    return result


def _mixes_wrongly(name: str, inputs: Sequence[Tensor]) -> bool:
    if name.partition(".")[0] in _MIXING:
        inputs = inputs[:1] if name == "__getitem__" else []
    others = (it for it in inputs if place_of(it) is not Place.GPU)
    return any(it.ndim and it.numel() and not it.is_meta for it in others)


class _Move(torch.autograd.Function):
    """A copy between host and GPU, whose gradient goes the other way."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, destination: Place) -> Tensor:
        context.source = place_of(tensor)
        with torch._C.DisableTorchFunction(), operations.landing(destination, destination):
            return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        operations.landings.set((None, context.source))  # for the zeros of the nodes that follow
        return _Move.apply(gradient, context.source), None
