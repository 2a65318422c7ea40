"""Streams, events and graph capture, as torch, Triton and the HIP runtime share them.

Work runs as soon as it is queued, so a stream is only a number, unless a graph is capturing it.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable

import torch

from .._timing import Mark
from . import current
from .placement import unseen

Work = Callable[[], object]

DEFAULT = 0

_handles = itertools.count(0x100, 0x10)
_captures: dict[int, Graph] = {}  # by stream


class _Selection(threading.local):
    stream = DEFAULT


selected = _Selection()
"""The stream on which this thread's torch operations and Triton kernels run."""


def new_handle() -> int:
    """A number that C++ can hold as a pointer, and that is no tensor's address."""
    return next(_handles)


def capturing(stream: int) -> Graph | None:
    return _captures.get(stream)


def enqueue(stream: int, work: Work) -> None:
    if graph := capturing(stream):
        graph.work.append(work)
    else:
        with unseen():
            work()


class Graph:
    def __init__(self) -> None:
        self.work: list[Work] = []
        self.pool: list[torch.Tensor] = []
        """What was allocated during the capture, which lives as long as the graph."""

    def begin(self, stream: int) -> None:
        if stream == DEFAULT:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        _captures[stream] = self

    def end(self) -> None:
        for stream in [stream for stream, graph in _captures.items() if graph is self]:
            del _captures[stream]

    def replay(self, stream: int) -> None:
        for work in self.work:
            enqueue(stream, work)


class Event:
    def __init__(self) -> None:
        self._mark: Mark | None = None
        self._graph: Graph | None = None

    def record(self, stream: int) -> None:
        self._mark, self._graph = current.device().mark(), capturing(stream)

    def hold_back(self, stream: int) -> None:
        """A stream that waits for an event of a capture joins that capture."""
        if self._graph and self._graph in _captures.values():
            _captures[stream] = self._graph

    def milliseconds_until(self, end: Event) -> float:
        if self._mark is None or end._mark is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return current.device().milliseconds_between(self._mark, end._mark)
