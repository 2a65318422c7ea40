"""torch's operations on the GPU, as its dispatcher hands them over from below autograd.

The CPU computes them. This mode says where their results lie, lets graphs capture them, tells the
chip of their bytes, and gives an operator its kernel for "cuda".
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from . import current, queues
from .placement import (
    Place,
    any_on_gpu,
    dispatched_as,
    poison,
    put,
    shares_memory,
    tensors_in,
    unseen,
)

_LACKED_BY_THE_CPU = re.compile(r"not implemented for '|from the 'CPU' backend")
# On 16-bit floats, the CPU rounds these operations' inner sums, which a GPU keeps in float32.
_SUMMED_NARROWLY = re.compile(
    r"torch\.(_log_softmax|nll_loss(2d)?_forward|native_(layer|group)_norm(_backward)?)"
)
_FOR_CUDA = re.compile(r"aten/.*/(Autograd)?CUDA")
_READING_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_TORCHS_KERNELS = frozenset(torch.library._impls)

landings: ContextVar[tuple[Place | None, Place]] = ContextVar("landing", default=(None, Place.HOST))


@contextmanager
def landing(asked: Place | None, usual: Place) -> Iterator[None]:
    """Results go where they were asked for, else beside their inputs, else to the usual place."""
    token = landings.set((asked, usual))
    try:
        yield
    finally:
        landings.reset(token)


def programs_own(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> OpOverload | None:
    """The operator that is called, if it was made with `torch.library`."""
    packet = func.overloadpacket if isinstance(func, OpOverload) else func
    if not isinstance(packet, OpOverloadPacket):
        return None
    if (name := packet._qualified_op_name).startswith(("aten::", "prim")):
        return None
    if func is packet:
        func = getattr(packet, torch._C._jit_resolve_packet(name, *args, **kwargs) or "default")
    return func if func.name() in torch.library._defs or name in torch.library._defs else None


def any_replaced() -> bool:
    """Whether the program has given one of torch's own operators a kernel for "cuda"."""
    return any(map(_FOR_CUDA.fullmatch, torch.library._impls - _TORCHS_KERNELS))


class Operations(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, named_cuda: Callable[[], AbstractContextManager[object]]) -> None:
        super().__init__()
        self._named_cuda = named_cuda

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and Dynamo is slow to import

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with dispatched_as(False):
            return self._compute(func, types, args, kwargs or {})

    def _compute(self, func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_traced = torch._C._len_torch_dispatch_stack()  # as by fake tensors
        if is_traced or not isinstance(func, OpOverload) or not current.is_visible():
            return func(*args, **kwargs)
        for subclass in (
            it for it in types if it.__torch_dispatch__ is not Tensor.__torch_dispatch__
        ):
            with self, self._named_cuda():  # it goes first, and its own operations come back here
                return subclass.__torch_dispatch__(func, types, args, kwargs)
        if key := _programs_kernel(func, args, kwargs):
            if func.namespace == "aten" and "device" in kwargs:
                kwargs["device"] = torch.device("cuda", 0)
            with self, self._named_cuda(), landing(None, Place.HOST):
                return func.redispatch(DispatchKeySet(key), *args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        given = dict(zip((it.name for it in func._schema.arguments), args, strict=False)) | kwargs
        writes = [it for it in func._schema.arguments if it.alias_info and it.alias_info.is_write]
        written = tensors_in(*(given.get(it.name) for it in writes))
        return run(f"torch.{func.overloadpacket.__name__}", func, args, kwargs, written)


def _programs_kernel(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> DispatchKey | None:
    """The key under which the program has its own kernel for this call, if it has one."""
    values = [*args, *kwargs.values()]
    inputs = tensors_in(*values)
    if programs_own(func, args, kwargs):
        kinds = {it.type for it in values if isinstance(it, torch.device)}
        if "cuda" in kinds or any_on_gpu(*inputs):
            return DispatchKey.CUDA
        is_meta = "meta" in kinds or any(it.is_meta for it in inputs)
        return DispatchKey.Meta if is_meta else DispatchKey.CPU
    name = f"{func.name().replace('::', '/')}/CUDA"
    if name not in torch.library._impls or name in _TORCHS_KERNELS:
        return None
    stays = _place(inputs) is Place.GPU and (any_on_gpu(*inputs) or not inputs)
    return DispatchKey.CUDA if stays else None


def _place(inputs: Sequence[Tensor]) -> Place:
    asked, usual = landings.get()
    return asked or (Place.GPU if any_on_gpu(*inputs) else Place.HOST if inputs else usual)


def run(
    name: str,
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    written: Sequence[Tensor],
) -> Any:
    """Computes what the chip would do in one launch."""
    inputs = tensors_in(*args, *kwargs.values())
    on_gpu, place = any_on_gpu(*inputs), _place(inputs)

    def call() -> tuple[Any, list[Tensor]]:
        try:
            with unseen():
                widens = on_gpu and not written and _SUMMED_NARROWLY.fullmatch(name)
                result = _in_float32(func, args, kwargs) if widens else func(*args, **kwargs)
        except NotImplementedError as error:
            if on_gpu and _LACKED_BY_THE_CPU.search(str(error)):
                why = str(error).partition(". ")[0]
                raise current.not_emulated(f"{name} runs on the CPU here: {why}") from None
            raise
        return result, [it for it in tensors_in(result) if not shares_memory(it, inputs)]

    def note(outputs: Sequence[Tensor]) -> None:
        shape_only = name.endswith("_like") or name.startswith("torch.new_")
        read = [] if shape_only else [it for it in inputs if not any(it is w for w in written)]
        if size := _bytes(outputs):
            current.device().submit_operation(name, _bytes(read), size)

    def replay(kept: Sequence[Tensor]) -> None:
        with torch.inference_mode():  # the tensors may have been made in it
            for old, new in zip(kept, call()[1], strict=False):
                old.copy_(new)
        note(written or kept)

    if on_gpu and name.startswith("torch._scaled_mm"):
        raise current.not_emulated(f"{name} runs hipBLASLt, which is outside the emulator's scope")
    launches = (on_gpu or place is Place.GPU) and "empty" not in name
    graph = queues.capturing(stream := queues.selected.stream)
    if graph and launches:
        reads_back = name != "torch.index" and _READING_BACK & {*getattr(func, "tags", ())}
        if reads_back or place is not Place.GPU:
            raise RuntimeError(f"{name}: operation not permitted when stream is capturing")
        if written:
            queues.enqueue(stream, lambda: replay([]))
            returns = len(func._schema.returns) if isinstance(func, OpOverload) else 0
            return tuple(written) if returns > 1 else written[0] if returns else None
    result, made = call()
    for tensor in made:
        put(tensor, place)
    if graph and place is Place.GPU:
        graph.pool += made
        for tensor in made:  # a capture computes nothing
            poison(tensor)
        if made and launches:
            queues.enqueue(stream, lambda: replay(made))
    elif launches:
        note(written or made)
    return result


def _in_float32(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (dtype := args[0].dtype).itemsize != 2:
        return func(*args, **kwargs)
    wide = (it.float() if isinstance(it, Tensor) and it.dtype is dtype else it for it in args)
    result = func(*wide, **kwargs)
    if func.overloadpacket.__name__.endswith("_norm"):  # the statistics stay wide, as on a GPU
        return result[0].to(dtype), *result[1:]
    return tree_map_only(Tensor, lambda it: it.to(dtype), result)


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
