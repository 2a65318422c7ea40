"""`torch.cuda` on a machine whose one GPU is the emulated chip."""

from __future__ import annotations

import ctypes
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, NoReturn
from unittest import mock

import torch

from . import current, placement, queues
from .torch_device import PROPERTIES

_ACTIVITIES = {torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA}
_HIP_VERSION = "7.1.25424"  # the runner's, and that of the headers in Triton 3.6


class _Incomplete:
    """What torch's own class has and its stand-in has not is a limit of ours."""

    _REAL: ClassVar[type]

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(self._REAL, name):
            raise AttributeError(f"{self._REAL.__name__!r} object has no attribute {name!r}")
        _lack(f"torch.cuda.{self._REAL.__name__}.{name}")


class Stream(_Incomplete):
    _REAL = torch.cuda.Stream
    device = torch.device("cuda", 0)
    device_index = 0

    def __init__(self, device: object = None, priority: int = 0, **_: object) -> None:
        self.priority = priority
        self.cuda_stream = queues.new_handle()
        self._outer: list[int] = []

    def __enter__(self) -> Stream:
        self._outer.append(queues.selected.stream)
        _select(self)
        return self

    def __exit__(self, *_: object) -> None:
        queues.selected.stream = self._outer.pop()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.cuda_stream == other.cuda_stream

    def __hash__(self) -> int:
        return self.cuda_stream

    @property
    def stream_id(self) -> int:
        return self.cuda_stream

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.cuda_stream)

    def is_capturing(self) -> bool:
        return bool(queues.capturing(self.cuda_stream))

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        queues.synchronize()


class ExternalStream(Stream):
    def __init__(self, stream_ptr: int, device: object = None) -> None:
        super().__init__()
        self.cuda_stream = stream_ptr


class Event(_Incomplete):
    _REAL = torch.cuda.Event

    def __init__(self, enable_timing: bool = False, *_: object, **__: object) -> None:
        self._timed, self._event = enable_timing, queues.Event()

    def record(self, stream: Stream | None = None) -> None:
        self._event.record((stream or _current_stream()).cuda_stream)

    def wait(self, stream: Stream | None = None) -> None:
        self._event.hold_back((stream or _current_stream()).cuda_stream)

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        queues.synchronize()

    def elapsed_time(self, end_event: Event) -> float:
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        return self._event.milliseconds_until(end_event._event)


class CUDAGraph(_Incomplete):
    _REAL = torch.cuda.CUDAGraph

    def __init__(self, keep_graph: bool = False) -> None:
        self._graph: queues.Graph | None = None

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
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


@contextmanager
def _graph(
    cuda_graph: CUDAGraph, pool: object = None, stream: Stream | None = None, **_: object
) -> Iterator[None]:
    with stream or Stream():
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()


def _current_stream(device: object = None) -> Stream:
    return ExternalStream(queues.selected.stream)


def _select(stream: Stream) -> None:
    queues.selected.stream = stream.cuda_stream


def _set_device(device: int | str | torch.device | None) -> None:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index > 0:
        raise RuntimeError("HIP error: invalid device ordinal")


class _Device(nullcontext[None]):
    """A class, because torch asks whether its arguments are instances of it."""

    def __init__(self, device: int | str | torch.device | None) -> None:
        _set_device(device)
        super().__init__()


def _lack(what: str) -> NoReturn:
    raise current.not_emulated(f"the emulator lacks {what}: see docs/virtual-mi355x.md")


def _missing(*_: object, **__: object) -> NoReturn:
    _lack("this part of torch.cuda")


def _missing_native(name: str) -> NoReturn:
    """torch's own modules ask for these names to learn how it was built, and do without them."""
    asker = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
    if name.startswith("_cuda_") and asker not in ("torch", "triton"):
        _lack(f"torch._C.{name}")
    raise AttributeError(f"module 'torch._C' has no attribute {name!r}")


def _answer(value: object) -> Any:
    return lambda *_, **__: value


_NO_EFFECT = (
    *("init", "empty_cache", "ipc_collect", "reset_peak_memory_stats", "_sleep"),
    *("set_per_process_memory_fraction", "set_sync_debug_mode"),
)
# The emulator keeps no pool of memory, so it has no statistics of one.
_MEMORY_IN_USE = ("memory_allocated", "memory_reserved", "max_memory_allocated")
_REPLACEMENTS = {
    **dict.fromkeys(_NO_EFFECT, _answer(None)),
    **dict.fromkeys(_MEMORY_IN_USE, _answer(0)),
    "is_available": _answer(True),
    "is_initialized": _answer(True),
    "initial_seed": torch.initial_seed,
    "is_bf16_supported": _answer(True),
    "device_count": _answer(1),
    "current_device": _answer(0),
    "set_device": _set_device,
    "device": _Device,
    "device_of": _answer(nullcontext()),
    "get_arch_list": lambda: [PROPERTIES.gcnArchName],
    "get_device_name": _answer(PROPERTIES.name),
    "get_device_properties": _answer(PROPERTIES),
    "get_device_capability": _answer((PROPERTIES.major, PROPERTIES.minor)),
    "mem_get_info": _answer((PROPERTIES.total_memory, PROPERTIES.total_memory)),
    "manual_seed": lambda seed: torch.default_generator.manual_seed(seed),
    "manual_seed_all": lambda seed: torch.default_generator.manual_seed(seed),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "Stream": Stream,
    "ExternalStream": ExternalStream,
    "stream": lambda stream: stream or nullcontext(),
    "set_stream": _select,
    "current_stream": _current_stream,
    "default_stream": lambda device=None: ExternalStream(queues.DEFAULT),
    "Event": Event,
    "CUDAGraph": CUDAGraph,
    "graph": _graph,
    "graph_pool_handle": lambda: (0, queues.new_handle()),
    "is_current_stream_capturing": lambda: _current_stream().is_capturing(),
    "make_graphed_callables": _missing,
    "caching_allocator_alloc": _missing,
    "_lazy_init": _missing,  # which all that is not listed here calls first
}


# torch.accelerator's names for the same functions.
_ACCELERATOR = {
    **{name: it for name, it in _REPLACEMENTS.items() if name in torch.accelerator.__all__},
    "current_accelerator": _answer(torch.device("cuda")),
    "current_device_index": _answer(0),
    "set_device_index": _set_device,
    "device_index": _Device,
    "synchronize": lambda device=None: queues.synchronize(),
}


# What programs call in torch._C, to save time on the host.
_NATIVE = {
    "_cuda_getCurrentRawStream": lambda device: queues.selected.stream,
    "_cuda_getDevice": _answer(0),
    "_cuda_synchronize": queues.synchronize,
    "_cuda_clearCublasWorkspaces": _answer(None),
    "_cuda_tunableop_enable": _answer(None),
    "_set_blas_preferred_backend": _answer(None),
    "_set_sdp_use_math": _answer(None),  # it stands in for the kernels that only GPUs have
    "__getattr__": _missing_native,
}
# Those of torch.cuda.memory, which has its own reference to `_lazy_init`.
_MEMORY = {name: it for name, it in _REPLACEMENTS.items() if hasattr(torch.cuda.memory, name)}


@current.process_wide
def available() -> Iterator[None]:
    locations = [
        (0, placement.saved_location, placement.restored),
        *torch.serialization._package_registry,
    ]
    with (
        mock.patch.object(torch.serialization, "_package_registry", locations),
        # The profiler then records the host alone, and does not fall back on CUDA's events.
        mock.patch.object(torch.autograd.profiler, "_supported_activities", _answer(_ACTIVITIES)),
        mock.patch.multiple(torch.cuda, **_REPLACEMENTS),
        mock.patch.multiple(torch.accelerator, **_ACCELERATOR),
        mock.patch.multiple(torch.cuda.graphs, CUDAGraph=CUDAGraph, graph=_graph),
        mock.patch.multiple(torch.cuda.streams, Stream=Stream, Event=Event),
        mock.patch.object(torch.cuda.nvtx, "_nvtx", mock.Mock()),  # marks for a profiler
        mock.patch.multiple(torch.version, hip=_HIP_VERSION, cuda=None),
        mock.patch.object(torch, "Generator", _Generator),
        mock.patch.multiple(torch.cuda.memory, **_MEMORY),
        mock.patch.multiple(torch._C, create=True, **_NATIVE),
    ):
        yield
