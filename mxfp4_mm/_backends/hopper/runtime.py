"""CUDA's driver and NVRTC."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

import torch
from cuda.pathfinder import load_nvidia_dynamic_lib

from ..compiler import Compiler
from ..plan import Kernel, Launch
from ..runtime import TENSOR_MAP_BYTES, Runtime, Starter

# From cuda.h.
_RELAXED_CAPTURE = 2
_MOST_THREADS, _MOST_DYNAMIC_SHARED = 0, 8  # attributes of a function
_STATIC_SHARED, _SHARED_OPT_IN = 1, 97  # of a function, and of a device
_CLUSTER, _DEPENDENT_LAUNCH = 4, 6  # attributes of a launch
_UINT32, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES = 2, 3, 2  # of a tensor map
_SWIZZLED_WORDS = 32
_MOST_SHAPES, _MOST_MAPS = 128, 1024  # that are remembered; the maps, of each shape


class _Attribute(ctypes.Structure):
    _fields_ = [("id", c_uint64), ("value", c_uint * 16)]


class _Configuration(ctypes.Structure):
    _fields_ = [
        *(("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint)),
        *(("stream", c_void_p), ("attributes", ctypes.POINTER(_Attribute)), ("count", c_uint)),
    ]


@functools.cache
def nvrtc(*options: str) -> Compiler:
    """The one that torch has loaded, or else installed."""
    library = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    return Compiler(library, "nvrtc", ["--gpu-architecture=sm_90a", "-default-device", *options])


class Cuda(Runtime):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._compiler, self._driver = nvrtc(), ctypes.CDLL("libcuda.so.1")
        self._encoders = functools.lru_cache(_MOST_SHAPES)(self._encoder)
        self._context, self._most_shared = c_void_p(), c_int()
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), self.index)
        self._call("cuDeviceGetAttribute", byref(self._most_shared), _SHARED_OPT_IN, self.index)

    @contextmanager
    def selected(self) -> Iterator[None]:
        """It also spares other threads' captures, which an allocation on this one would end."""
        mode = c_int(_RELAXED_CAPTURE)
        self._call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            with torch.cuda.device(self.device):
                self._call("cuCtxSetCurrent", self._context)  # a new thread has none
                yield
        finally:
            self._call("cuThreadExchangeStreamCaptureMode", byref(mode))

    def load(self, kernel: Kernel) -> c_void_p:
        symbol, code = self._compiler.cached(kernel)
        with self.selected():
            self._call("cuModuleLoadData", byref(module := c_void_p()), code)
            self._call("cuModuleGetFunction", byref(function := c_void_p()), module, symbol)
            room = self._most_shared.value - self._attribute(function, _STATIC_SHARED)
            self._call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED, room)
        return function

    def starter(self, function: c_void_p, launch: Launch, parameters: Any) -> Starter:
        """Every kernel may start before the one ahead of it ends, and waits for that itself."""
        cluster = _Attribute(_CLUSTER, (1, 1, launch.grid[2]))
        attributes = (_Attribute * 2)(_Attribute(_DEPENDENT_LAUNCH, (1,)), cluster)
        block = launch.threads or self._attribute(function, _MOST_THREADS), 1, 1
        count = 1 + (launch.grid[2] > 1)
        sizes = _Configuration(launch.grid, block, launch.shared_bytes, None, attributes, count)
        start = functools.partial(
            self._driver.cuLaunchKernelEx, byref(sizes), function, parameters, None
        )
        return Starter(start, c_void_p.from_buffer(sizes, _Configuration.stream.offset))

    def tensor_maps(
        self, sizes: tuple[int, ...], pitches: tuple[int, ...], box: tuple[int, ...]
    ) -> Callable[[int], bytes]:
        return self._encoders(sizes, pitches, box)

    def _encoder(
        self, sizes: tuple[int, ...], pitches: tuple[int, ...], box: tuple[int, ...]
    ) -> Callable[[int], bytes]:
        """A box that is 128 bytes wide is swizzled."""
        shape = (c_uint64 * 3)(*sizes), (c_uint64 * 2)(*pitches), (c_uint * 3)(*box)
        swizzle = _SWIZZLE_128_BYTES * (box[0] == _SWIZZLED_WORDS)
        settings = *shape, (c_uint * 3)(1, 1, 1), 0, swizzle, _PROMOTE_128_BYTES, 0

        @functools.lru_cache(_MOST_MAPS)  # weights stay, and torch's allocator repeats itself
        def encode(address: int) -> bytes:
            memory = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
            start = -ctypes.addressof(memory) % TENSOR_MAP_BYTES
            place = byref(memory, start)
            self._call("cuTensorMapEncodeTiled", place, _UINT32, 3, c_void_p(address), *settings)
            return memory.raw[start : start + TENSOR_MAP_BYTES]

        return encode

    def check(self, status: int, what: object) -> None:
        if status:
            self._driver.cuGetErrorString(status, byref(text := c_char_p()))
            raise RuntimeError(f"{what} failed: {(text.value or b'unknown error').decode()}")

    def _attribute(self, function: c_void_p, which: int) -> int:
        self._call("cuFuncGetAttribute", byref(value := c_int()), which, function)
        return value.value

    def _call(self, name: str, *arguments: object) -> None:
        self.check(getattr(self._driver, name)(*arguments), name)
