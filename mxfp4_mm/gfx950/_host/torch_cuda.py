"""`torch.cuda` on a machine whose one GPU is the emulated chip.

We answer in place of torch's C++, so its own Python does the rest. Only its classes need ours.
"""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, NoReturn
from unittest import mock

import torch

from . import current, queues
from .torch_device import PROPERTIES, require_the_gpu

_ACTIVITIES = {torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA}
_HIP_VERSION = "7.1.25424"  # the runner's, and that of the headers in Triton 3.6


class _Incomplete:
    """What torch's own class has and its stand-in has not is a limit of ours."""

    _REAL: ClassVar[Any]

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(self._REAL, name):
            raise AttributeError(f"{self._REAL.__name__!r} object has no attribute {name!r}")
        _lack(f"torch.cuda.{self._REAL.__name__}.{name}")


class _Finished(_Incomplete):
    """Work runs as soon as it is queued, so there is never any to wait for."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        current.raise_deferred()


class Stream(_Finished):
    _REAL: ClassVar[Any] = torch.cuda.Stream
    device = torch.device("cuda", 0)
    device_index, device_type = 0, 1
    # These are plain Python in torch too.
    __hash__, __repr__, _as_parameter_ = _REAL.__hash__, _REAL.__repr__, _REAL._as_parameter_
    record_event, wait_event, wait_stream = _REAL.record_event, _REAL.wait_event, _REAL.wait_stream

    def __init__(self, device: object = None, priority: int = 0, **_: object) -> None:
        self.priority = priority
        self.cuda_stream = queues.new_handle()
        self._outer: list[int] = []

    def __enter__(self) -> Stream:
        self._outer.append(queues.selected.stream)
        _select(self.cuda_stream)
        return self

    def __exit__(self, *_: object) -> None:
        queues.selected.stream = self._outer.pop()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.cuda_stream == other.cuda_stream

    @property
    def stream_id(self) -> int:
        return self.cuda_stream

    def is_capturing(self) -> bool:
        return bool(queues.capturing(self.cuda_stream))


class ExternalStream(Stream):
    def __init__(self, stream_ptr: int, device: object = None) -> None:
        super().__init__()
        self.cuda_stream = stream_ptr


class Event(_Finished):
    _REAL = torch.cuda.Event

    def __init__(self, enable_timing: bool = False, *_: object, **__: object) -> None:
        self._timed, self._event = enable_timing, queues.Event()

    def record(self, stream: Stream | None = None) -> None:
        self._event.record((stream or _current_stream()).cuda_stream)

    def wait(self, stream: Stream | None = None) -> None:
        self._event.hold_back((stream or _current_stream()).cuda_stream)

    def elapsed_time(self, end_event: Event) -> float:
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        return self._event.milliseconds_until(end_event._event)


class CUDAGraph(_Incomplete):
    _REAL = torch.cuda.CUDAGraph

    def __init__(self, keep_graph: bool = False) -> None:
        self._graph: queues.Graph | None = None

    def capture_begin(self, pool: object = None, capture_error_mode: str = "", **_: object) -> None:
        self._graph = queues.Graph()
        self._graph.begin(queues.selected.stream)

    def capture_end(self) -> None:
        graph = self._captured()
        graph.end()
        if not graph.work:
            warnings.warn("The CUDA Graph is empty: was its work on another stream?", stacklevel=2)

    def instantiate(self) -> None:
        self._captured()

    def replay(self) -> None:
        self._captured().replay(queues.selected.stream)

    def reset(self) -> None:
        self._graph = None

    def pool(self) -> tuple[int, int]:
        return 0, id(self)

    def _captured(self) -> queues.Graph:
        if self._graph is None:
            raise RuntimeError("the CUDAGraph has captured nothing")
        return self._graph


class _Generator(torch.Generator):
    """Every device gets the CPU's generator, so a seed gives other numbers than on a GPU."""

    def __new__(cls, device: object = "cpu") -> _Generator:
        return super().__new__(cls)


def _current_stream(device: object = None) -> Stream:
    return ExternalStream(queues.selected.stream)


def _select(stream_id: int, **_: int) -> None:
    queues.selected.stream = stream_id


def _lack(what: str) -> NoReturn:
    raise current.not_emulated(f"the emulator lacks {what}: see docs/virtual-mi355x.md")


def _missing(*_: object, **__: object) -> NoReturn:
    _lack("this part of torch.cuda")


def _asker() -> str:
    return str(sys._getframe(2).f_globals.get("__name__"))


def _lazy_init() -> None:
    """torch's C++ calls this too, before it would use a real GPU."""
    if not _asker().startswith("torch.cuda"):
        _missing()


def _missing_native(name: str) -> NoReturn:
    """torch's other modules ask for these names to learn how it was built, and do without them."""
    if name.startswith("_cuda_") and not re.match(r"triton\b|torch\b(?!\.cuda)", _asker()):
        _lack(f"torch._C.{name}")
    raise AttributeError(f"module 'torch._C' has no attribute {name!r}")


def _answer(value: object) -> Any:
    return lambda *_, **__: value


_MEMORY = _answer((PROPERTIES.total_memory, PROPERTIES.total_memory))
_REPLACEMENTS = {
    "_initialized": True,
    "_cached_device_count": 1,
    "default_generators": (torch.default_generator,),
    "_lazy_init": _lazy_init,
    "_exchange_device": require_the_gpu,
    "_maybe_exchange_device": lambda index: require_the_gpu(index),  # Dynamo refuses one for both
    "_get_device_properties": _answer(PROPERTIES),
    "mem_get_info": _MEMORY,
    "Stream": Stream,
    "ExternalStream": ExternalStream,
    "current_stream": _current_stream,
    "default_stream": lambda device=None: ExternalStream(queues.DEFAULT),
    "Event": Event,
    "CUDAGraph": CUDAGraph,
    "graph_pool_handle": lambda: (0, queues.new_handle()),
    "is_current_stream_capturing": lambda: _current_stream().is_capturing(),
    "make_graphed_callables": _missing,
}
_NO_EFFECT = """
    _cuda_emptyCache _cuda_ipc_collect _cuda_resetPeakMemoryStats _cuda_resetAccumulatedMemoryStats
    _cuda_setMemoryFraction _cuda_set_sync_debug_mode _cuda_sleep _cuda_clearCublasWorkspaces
    _cuda_tunableop_enable _set_blas_preferred_backend _host_emptyCache
"""
_NATIVE = {
    **dict.fromkeys(_NO_EFFECT.split(), _answer(None)),
    "_set_sdp_use_math": _answer(None),  # it stands in for the kernels that only GPUs have
    "_cuda_getDeviceCount": _answer(1),
    "_cuda_getArchFlags": _answer(PROPERTIES.gcnArchName),
    "_cuda_getDevice": _answer(0),
    "_cuda_setDevice": require_the_gpu,
    "_cuda_getCurrentRawStream": lambda device: queues.selected.stream,
    "_cuda_setStream": _select,
    "_cuda_synchronize": current.raise_deferred,
    "_cuda_memoryStats": _answer({}),  # the emulator keeps no pool of memory
    "_accelerator_isAllocatorInitialized": _answer(False),
    "_accelerator_getAccelerator": _answer(torch.device("cuda")),
    "_get_accelerator": _answer(torch.device("cuda")),
    "_accelerator_getDeviceIndex": _answer(0),
    "_accelerator_setDeviceIndex": require_the_gpu,
    "_accelerator_exchangeDevice": require_the_gpu,
    "_accelerator_maybeExchangeDevice": require_the_gpu,
    "_accelerator_getMemoryInfo": _MEMORY,
    "_accelerator_getStream": _current_stream,
    "_accelerator_setStream": lambda stream: _select(stream.cuda_stream),
    "_accelerator_synchronizeDevice": lambda device: current.raise_deferred(),
    "__getattr__": _missing_native,
}


@current.process_wide
def available() -> Iterator[None]:
    with (
        mock.patch.multiple(torch._C, create=True, **_NATIVE),
        mock.patch.multiple(torch.cuda, create=True, **_REPLACEMENTS),
        mock.patch.multiple(torch.cuda.graphs, CUDAGraph=CUDAGraph),
        mock.patch.multiple(torch.cuda.streams, Stream=Stream, Event=Event),
        mock.patch.object(torch.cuda.nvtx, "_nvtx", mock.Mock()),  # marks for a profiler
        # The profiler then records the host alone, and does not fall back on CUDA's events.
        mock.patch.object(torch.autograd.profiler, "_supported_activities", _answer(_ACTIVITIES)),
        mock.patch.multiple(torch.version, hip=_HIP_VERSION, cuda=None),
        mock.patch.object(torch, "Generator", _Generator),
    ):
        yield
