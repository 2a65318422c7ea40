"""The HIP runtime's functions for streams, events and captured graphs."""

from __future__ import annotations

import ctypes

from .. import queues
from .abi import Handles, HipError, Status, Word, export, write

_events, _graphs = Handles(), Handles()


@export("hipStreamCreateWithFlags", "hipStreamCreateWithPriority")
def hipStreamCreate(stream_at: Word) -> None:
    write(stream_at, queues.new_handle())


@export()
def emulator_current_stream() -> int:
    """For `at::cuda::getCurrentCUDAStream`."""
    return queues.selected.stream


@export("hipEventCreateWithFlags")
def hipEventCreate(event_at: Word) -> None:
    write(event_at, _events.add(queues.Event()))


@export()
def hipEventDestroy(event: Word) -> None:
    if _events.pop(event, None) is None:
        raise HipError(Status.INVALID_HANDLE)


@export()
def hipEventRecord(event: Word, stream: Word) -> None:
    _events[event].record(stream)


@export()
def hipStreamWaitEvent(stream: Word, event: Word) -> None:
    _events[event].hold_back(stream)


@export()
def hipEventElapsedTime(milliseconds_at: Word, start: Word, end: Word) -> None:
    try:
        write(milliseconds_at, _events[start].milliseconds_until(_events[end]), ctypes.c_float)
    except ValueError:
        raise HipError(Status.INVALID_HANDLE) from None


@export()
def hipStreamBeginCapture(stream: Word) -> None:
    if stream == queues.DEFAULT or queues.capturing(stream):
        raise HipError(Status.CAPTURE_UNSUPPORTED)
    queues.Graph().begin(stream)


@export()
def hipStreamIsCapturing(stream: Word, status_at: Word) -> None:
    write(status_at, queues.capturing(stream) is not None, ctypes.c_int)


@export()
def hipStreamEndCapture(stream: Word, graph_at: Word) -> None:
    if (graph := queues.capturing(stream)) is None:
        raise HipError(Status.INVALID_VALUE)
    graph.end()
    write(graph_at, _graphs.add(graph))


@export("hipGraphInstantiateWithFlags")
def hipGraphInstantiate(executable_at: Word, graph: Word) -> None:
    write(executable_at, _graphs.add(_graphs[graph]))


@export()
def hipGraphLaunch(executable: Word, stream: Word) -> None:
    _graphs[executable].replay(stream)


@export("hipGraphExecDestroy")
def hipGraphDestroy(graph: Word) -> None:
    if _graphs.pop(graph, None) is None:
        raise HipError(Status.INVALID_VALUE)
