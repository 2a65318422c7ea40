"""Makes torch treat the CPU as the emulated GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._hardware import (
    COMPUTE_UNITS,
    LANES,
    LDS_BYTES,
    MAX_THREADS,
    POISON,
    SIMDS_PER_CU,
    VECTOR_REGISTERS,
)
from . import current, queues

ALLOCATORS = (
    *(torch.empty, torch.empty_like, torch.empty_strided),
    *(torch.Tensor.new_empty, torch.Tensor.new_empty_strided),
)
PROPERTIES = SimpleNamespace(
    name="AMD Instinct MI355X (emulated)",
    gcnArchName="gfx950",
    major=9,
    minor=5,
    multi_processor_count=COMPUTE_UNITS,
    warp_size=LANES,
    max_threads_per_block=MAX_THREADS,
    max_threads_per_multi_processor=2 * MAX_THREADS,
    shared_memory_per_block=LDS_BYTES,
    shared_memory_per_multiprocessor=LDS_BYTES,
    shared_memory_per_block_optin=LDS_BYTES,
    regs_per_multiprocessor=VECTOR_REGISTERS * LANES * SIMDS_PER_CU,
    L2_cache_size=4 << 20,
    total_memory=288 << 30,
)


class _CpuAsGpu(TorchFunctionMode):
    """Sends tensors meant for "cuda" to the CPU, and poisons the uninitialised ones."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to:
            args = [_on_cpu(argument) for argument in args]
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _on_cpu(kwargs["device"])}
        result = func(*args, **kwargs)
        if func in ALLOCATORS and type(result) is torch.Tensor and result.is_cpu:
            poison(result)
        return result


def poison(tensor: torch.Tensor) -> None:
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).fill_(POISON)


def _on_cpu(device: Any) -> Any:
    names_gpu = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if names_gpu else device


@current.process_wide
def _answering() -> Iterator[None]:
    answers: dict[str, Any] = {"synchronize": lambda device=None: queues.synchronize()}
    if not current.has_real_gpu():  # or else torch itself relies on the true answers
        answers |= {"current_device": lambda: 0, "get_device_properties": lambda *_: PROPERTIES}
    with current.replacing(torch.cuda, **answers):
        yield


@contextmanager
def cpu_as_gpu() -> Iterator[None]:
    with _answering(), _CpuAsGpu():
        yield
