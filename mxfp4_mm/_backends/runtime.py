"""What the library needs of a GPU's driver. Each back end has one of these."""

import random
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from ctypes import c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .plan import Kernel, Launch

TENSOR_MAP_BYTES = 128
_FILL_VALUES = 1 << 27  # as fp32, twice the largest cache


class Starter(NamedTuple):
    start: Callable[[], int]  # returns the driver's status
    stream: c_void_p  # a cell that each start reads


class Runtime(ABC):
    """Its methods are for a GPU that torch drives."""

    compiles_ahead = True

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.device, self.index = device, device.index
        self.name: str = properties.name
        self.units: int = properties.multi_processor_count
        # Each call runs these, and their public forms take several times as long.
        self.current_device: Callable[[], int] = torch._C._cuda_getDevice
        self.current_stream: Callable[[int], int] = torch._C._cuda_getCurrentRawStream
        self.is_capturing: Callable[[], bool] = torch._C._cuda_isCurrentStreamCapturing
        guards: Any = torch._C._dynamo.guards
        self.empty: Callable[..., Tensor] = guards._empty_strided_cuda
        self.allocate: Callable[[int, int], int] = torch._C._cuda_cudaCachingAllocator_raw_alloc
        self.free: Callable[[int], object] = torch._C._cuda_cudaCachingAllocator_raw_delete

    def selected(self) -> AbstractContextManager[object]:
        """Within the block, this thread's driver calls go to this GPU."""
        return torch.cuda.device(self.device)

    def lasting_zeros(self, words: int) -> Tensor:
        """From another thread, as this one's memory may be a graph's, which must not outlast it."""
        stream = torch.cuda.current_stream(self.device)

        def zeros() -> Tensor:
            with self.selected(), torch.cuda.stream(stream):
                return torch.zeros(words, dtype=torch.int32, device=self.device)

        with ThreadPoolExecutor(1) as other:
            return other.submit(zeros).result()

    @abstractmethod
    def load(self, kernel: Kernel) -> c_void_p:
        """Compiles a kernel, or finds it on disk, and gives the function on this GPU."""

    @abstractmethod
    def starter(self, function: c_void_p, launch: Launch, parameters: Any) -> Starter:
        """`parameters` is an array of pointers to the arguments."""

    @abstractmethod
    def check(self, status: int, what: object) -> None:
        """Raises unless a driver call succeeded."""

    def tensor_maps(
        self, sizes: tuple[int, ...], pitches: tuple[int, ...], box: tuple[int, ...]
    ) -> Callable[[int], bytes]:
        """What gives a `TensorMap` of this shape for an address."""
        raise NotImplementedError(f"{self.name} has no tensor maps")

    def cold_times(self, calls: Sequence[Callable[[], object]], runs: int = 15) -> list[float]:
        """Median microseconds with cold caches. Filling those also hides the host's time."""
        fill = torch.empty(_FILL_VALUES, device=self.device)
        generator, shuffler = torch.Generator(self.device), random.Random(0)
        events: list[list[tuple[Any, Any]]] = [[] for _ in calls]
        for _ in range(runs):
            for index in shuffler.sample(range(len(calls)), len(calls)):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                fill.normal_(generator=generator)
                start.record(), calls[index](), end.record()
                events[index].append((start, end))
        torch.cuda.current_stream().synchronize()
        return [statistics.median(a.elapsed_time(b) for a, b in own) * 1e3 for own in events]
