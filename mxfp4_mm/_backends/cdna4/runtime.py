"""HIP's runtime and hipRTC: ROCm's own, or the virtual MI355X's."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import byref, c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any

import torch

from ..compiler import Binary, Compiler
from ..plan import Kernel, Launch
from ..runtime import Runtime, Starter

_OPTIONS = "-O3", "--offload-arch=gfx950", "-mllvm", "-amdgpu-kernarg-preload-count=14"


class Hip(Runtime):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # This is linked with both libraries as torch has them. A second HIP runtime, opened by
        # its name, would know nothing of torch's streams.
        self._use(ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libcaffe2_nvrtc.so")))

    def _use(self, library: ctypes.CDLL) -> None:
        self._library, self._compiler = library, Compiler(library, "hiprtc", _OPTIONS)

    def _binary(self, kernel: Kernel) -> Binary:
        return self._compiler.cached(kernel)

    def load(self, kernel: Kernel) -> c_void_p:
        symbol, code = self._binary(kernel)
        with self.selected():
            self._call("hipModuleLoadData", byref(module := c_void_p()), code)
            self._call("hipModuleGetFunction", byref(function := c_void_p()), module, symbol)
        return function

    def starter(self, function: c_void_p, launch: Launch, parameters: Any) -> Starter:
        sizes, stream = (*launch.grid, launch.threads, 1, 1, launch.shared_bytes), c_void_p()
        start = self._library["hipModuleLaunchKernel"]
        return Starter(functools.partial(start, function, *sizes, stream, parameters, None), stream)

    def check(self, status: int, what: object) -> None:
        if status:
            describe = self._library["hipGetErrorString"]
            describe.restype = c_char_p
            raise RuntimeError(f"{what} failed: {describe(status).decode()}")

    def _call(self, name: str, *arguments: object) -> None:
        self.check(self._library[name](*arguments), name)


class EmulatedHip(Hip):
    """The chip of an `emulate()` block, which torch does not drive, and Triton does."""

    compiles_ahead = False  # that would take the processor from the emulator

    def __init__(self, device: torch.device) -> None:
        import triton

        from mxfp4_mm import gfx950

        self._triton = driver = triton.runtime.driver.active
        self.device, self.index, self.name = device, driver.get_current_device(), "virtual MI355X"
        self.units = driver.utils.get_device_properties(self.index)["multiprocessor_count"]
        self.current_device = driver.get_current_device
        self.current_stream, self.is_capturing = driver.get_current_stream, self._is_capturing
        self.empty = lambda shape, _, dtype: torch.empty(shape, dtype=dtype, device=device)
        self._scratch: dict[int, torch.Tensor] = {}
        self.allocate, self.free = self._allocate, self._scratch.pop
        self._use(gfx950.hip_runtime())

    def _allocate(self, size: int, stream: int) -> int:
        memory = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._scratch[address := memory.data_ptr()] = memory
        return address

    def _binary(self, kernel: Kernel) -> Binary:
        return self._compiler.compile(kernel)[0]  # the emulator's hipRTC has a cache of its own

    def selected(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _is_capturing(self) -> bool:
        stream = c_void_p(self.current_stream(self.index))
        self._call("hipStreamIsCapturing", stream, byref(status := c_int()))
        return bool(status.value)

    def lasting_zeros(self, words: int) -> torch.Tensor:
        return torch.zeros(words, dtype=torch.int32, device=self.device)

    def cold_times(self, calls: Sequence[Callable[[], object]], runs: int = 1) -> list[float]:
        benchmark = self._triton.get_benchmarker()
        return [benchmark(call, quantiles=(0.5, 0.2, 0.8))[0] * 1e3 for call in calls]
