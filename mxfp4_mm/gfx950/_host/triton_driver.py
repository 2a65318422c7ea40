"""A Triton driver that compiles for gfx950 and hands each launch to the emulator."""

from __future__ import annotations

import io
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from unittest import mock

import msgpack
import torch
import triton
import triton.testing
from triton.backends.amd.compiler import HIPBackend
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import TensorWrapper

from .. import _hardware
from .._assembly import read_kernels
from .._dispatch import Dispatch
from .._fault import BuildFailure, KernelFault
from .._kernel import Kernel
from .._span import Span
from . import caches, current, placement, queues
from .hip.kernels import kernel_of, triton_function
from .hip.modules import pack
from .hip.support import device_libraries
from .launch import launch
from .pointers import search
from .torch_device import PROPERTIES

_FLOATS = {"fp16": "<e", "fp32": "<f", "f32": "<f", "fp64": "<d"}


@lru_cache(maxsize=256)
def _read_kernel(key: str, function: str, symbol: str) -> Kernel | None:
    """Triton hands a driver only the binary, but keeps the assembly beside it in its cache.

    That has the source lines. There is none for a kernel that was compiled elsewhere.
    """
    files = get_cache_manager(key).get_group(f"{function[:150]}.json") or {}
    paths = (Path(path) for name, path in files.items() if name.endswith(".amdgcn"))
    return next((read_kernels(path.read_text(encoding="utf-8"))[symbol] for path in paths), None)


class _Launcher:
    """Triton may keep one from one `emulate()` to the next, so it holds no chip."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._kernel = _read_kernel(metadata.hash, source.name, metadata.name)
        self._signature = source.signature
        self._block = (metadata.num_warps * _hardware.LANES, 1, 1)
        self._lds = metadata.shared
        self.launch_cooperative_grid = metadata.launch_cooperative_grid

    def launch(
        self, _: bool, x: int, y: int, z: int, stream: int, function: int, *rest: Any
    ) -> None:
        """The AMD launcher's C function, which entries call to save time on the host."""
        self(x, y, z, stream, function, *rest[1:])  # the first is the profiler's memory

    def __call__(
        self, x: int, y: int, z: int, stream: int | None, function: int, *rest: Any
    ) -> None:
        kernel = self._kernel or kernel_of(function)
        values = rest[4:]  # after two kinds of metadata and two hooks
        leaves = [
            leaf
            for (name, kind), value in zip(self._signature.items(), values, strict=True)
            for leaf in _leaves(name, kind, value)
        ]
        packed, pointers = [], []
        # The slots left over are Triton's scratch pointers, which stay null, and hidden arguments.
        for (name, kind, value), slot in zip(leaves, kernel.arguments, strict=False):
            if kind.startswith("*") and value is not None:
                value, span = _pointer(name, value)
                pointers += [(slot.offset, name, span)] if span else []
            packed.append(_pack(kind, value, slot.size))
        dispatch = Dispatch(
            kernel, (x, y, z), self._block, self._lds, pack(kernel, packed), pointers
        )
        if dispatch.has_valid_grid:
            launch(stream or queues.DEFAULT, replace(dispatch, from_triton=True))
        elif x * y * z:
            raise RuntimeError(f"Triton Error [HIP]: invalid argument: a grid of {x, y, z}")


def _leaves(name: str, kind: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(kind, tuple):
        for index, (item_kind, item) in enumerate(zip(kind, value, strict=True)):
            yield from _leaves(f"{name}[{index}]", item_kind, item)
    elif kind.startswith("tensordesc"):
        # This chip has no descriptors, so Triton passes their parts, the sizes twice.
        sizes = [*value.shape, *value.strides]
        yield name, "*", value.base
        yield from ((name, "i64", it) for it in (*sizes, value.padding == "nan", *sizes))
    elif kind != "constexpr":
        yield name, kind, value


def _pointer(name: str, value: Any) -> tuple[int, Span | None]:
    """Triton takes an address, or anything that has `data_ptr`."""
    tensor = value.base if isinstance(value, TensorWrapper) else value
    if not isinstance(tensor, torch.Tensor):
        address = value.data_ptr() if hasattr(value, "data_ptr") else value
        return address, search(address) if address else None
    with torch._C.DisableTorchFunction():
        if not tensor.is_cpu:
            raise ValueError(f"{name} is on {tensor.device}, but the emulator takes CPU tensors")
        span = Span.of(tensor)
    if span.size and not placement.reachable(span):
        raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")
    return span.start, span


def _pack(kind: str, value: Any, size: int) -> bytes:
    if kind == "bf16":
        return struct.pack("<f", value)[2:]
    if kind in _FLOATS:
        return struct.pack(_FLOATS[kind], value)
    return (int(value or 0) % 256**size).to_bytes(size, "little")


def _benchmark(
    fn: Callable[[], Any],
    *_: Any,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
    **__: Any,
) -> Any:
    milliseconds = current.device().benchmark(fn)
    return triton.testing._summarize_statistics([milliseconds], quantiles, return_mode)


class _Driver(DriverBase):
    launcher_cls = _Launcher
    utils = property(lambda self: self)

    def get_device_properties(self, device: int) -> dict[str, Any]:
        return {
            "arch": PROPERTIES.gcnArchName,
            "multiprocessor_count": PROPERTIES.multi_processor_count,
            "max_shared_mem": PROPERTIES.shared_memory_per_block,
            "max_num_regs": PROPERTIES.regs_per_multiprocessor,
            "max_threads_per_sm": PROPERTIES.max_threads_per_multi_processor,
            "sm_clock_rate": PROPERTIES.clock_rate,
            "mem_clock_rate": PROPERTIES.memory_clock_rate,
            "mem_bus_width": PROPERTIES.memory_bus_width,
            "warpSize": PROPERTIES.warp_size,
        }

    def load_binary(self, name: str, binary: bytes, lds: int, device: int) -> tuple[Any, ...]:
        def fact(key: bytes) -> int:
            """From the binary's metadata, without the cost of reading its code."""
            return msgpack.Unpacker(io.BytesIO(binary.partition(key)[2])).unpack()

        registers, spills = fact(b".vgpr_count"), fact(b".private_segment_fixed_size") // 4
        # No module handle: Triton would ask whichever driver is active later to unload it.
        return None, triton_function(binary, name), registers, spills, _hardware.MAX_THREADS

    @classmethod
    def is_active(cls) -> bool:
        return False

    def map_python_to_cpp_type(self, ty: str) -> str:
        raise current.not_emulated("the emulator builds no C++ launchers for Triton")

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("hip", "gfx950", _hardware.LANES)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda:0" if current.is_visible() else "cpu")

    def get_current_device(self) -> int:
        """Triton keeps compiled kernels by this, and ours must stay apart from a real GPU's."""
        return -1 if current.has_real_gpu() else 0

    def get_current_stream(self, device: int) -> int:
        return queues.selected.stream

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        """An estimate starts from cold caches anyway."""
        return torch.empty(0, dtype=torch.int32, device=self.get_active_torch_device())

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.zero_()

    def get_benchmarker(self) -> Callable[..., Any]:
        return _benchmark


_real_compile, _real_options = triton.JITFunction._do_compile, HIPBackend.parse_options


def _compile(function: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        with caches.writing(caches.KERNELS):
            return _real_compile(function, *args, **kwargs)
    except (CompileTimeAssertionFailure, KernelFault, MemoryError):
        raise  # a static assertion is how a kernel tells the autotuner to skip a configuration
    except Exception as error:
        failure = BuildFailure(f"Triton could not compile {function.__name__}: {error}")
        failure.__cause__ = error.__cause__
        current.recorded(failure)
        raise


def _options(backend: Any, options: dict[str, Any]) -> Any:
    # Triton links a library if an undefined function's name contains the library's.
    libraries = {"printf": str(device_libraries()[0]), **dict(options.get("extern_libs") or {})}
    return _real_options(backend, {**options, "extern_libs": libraries})


# Programs keep what they have tuned by the driver, so each block has its own.
_drivers: weakref.WeakKeyDictionary[current.Block, _Driver] = weakref.WeakKeyDictionary()


def _active_driver(config: Any) -> Any:
    block = current.block()
    return _drivers.setdefault(block, _Driver()) if block else vars(config)["_active"]


@current.process_wide
def driver() -> Iterator[None]:
    active = property(_active_driver, lambda config, real: vars(config).update(_active=real))
    with (
        mock.patch.object(type(triton.runtime.driver), "_active", active, create=True),
        current.replacing(triton.testing, do_bench=_benchmark, do_bench_cudagraph=_benchmark),
        current.replacing(triton.JITFunction, _do_compile=_compile),
        current.replacing(HIPBackend, parse_options=_options),
    ):
        yield
