"""A schedule made ready for one thread, so that a call only writes its addresses and starts it."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import c_void_p

import torch

from .counters import Counters
from .loader import Loader
from .plan import Address, Argument, Schedule, TensorMap
from .runtime import Runtime, Writer

_FORMATS = {int: "I", float: "f", Address: "P", type(None): "P"}
_UNSET = -1


class Launcher:
    """`names` are those of the tensors whose addresses each call gives, in order."""

    def __init__(
        self,
        runtime: Runtime,
        loader: Loader,
        counters: Counters,
        schedule: Schedule,
        names: Sequence[str],
    ) -> None:
        self._runtime, self._counters, self._schedule = runtime, counters, schedule
        self._slots = [*names, "scratch", "counters", "stream"]
        self._writers: list[list[tuple[Writer, int]]] = [[] for _ in self._slots]
        self._written = self._unset = [_UNSET] * len(self._slots)
        self._scratch = schedule.scratch_bytes and ((schedule.scratch_bytes,), (1,), torch.uint8)
        self._memory: list[object] = []  # that the launches point into
        self._starts: list[Callable[[], int]] = []
        for launch in schedule.launches:
            parameters = (c_void_p * len(launch.arguments))(*map(self._place, launch.arguments))
            start, stream = runtime.starter(loader.function(launch.kernel), launch, parameters)
            self._starts.append(start)
            self._on_change(Address("stream"), _writer_of(stream))

    def __call__(self, addresses: list[int]) -> None:
        """The GPU must be the current one. Uses up the list."""
        runtime = self._runtime
        stream = runtime.current_stream(runtime.index)
        scratch_at = counters_at = 0
        if self._scratch:  # once it is freed, only later work on this stream can be given it
            scratch_at = (_scratch := runtime.empty(*self._scratch)).data_ptr()
        if words := self._schedule.counter_words:
            counters_at = (_counters := self._counters.take(stream, words)).data_ptr()
        addresses += scratch_at, counters_at, stream
        if addresses != self._written:
            written, self._written = self._written, self._unset  # in case of an interrupt
            for address, before, writers in zip(addresses, written, self._writers):  # noqa: B905
                if address != before:
                    for write, offset in writers:
                        write(address + offset)
            self._written = addresses
        for start in self._starts:
            if status := start():
                launch = self._schedule.launches[self._starts.index(start)]
                runtime.check(status, f"launching {launch.kernel}")

    def _place(self, argument: Argument) -> c_void_p:
        if isinstance(argument, TensorMap):
            place, write = self._runtime.tensor_map(argument)
            self._on_change(argument.base, write)
            return place
        fields = argument if type(argument) is tuple else (argument,)
        layout = "".join(_FORMATS[type(field)] for field in fields)
        packed = struct.pack(layout, *(it if isinstance(it, int | float) else 0 for it in fields))
        self._memory.append(memory := ctypes.create_string_buffer(packed, len(packed) + 8))
        for index, field in enumerate(fields):
            if isinstance(field, Address):
                cell = c_void_p.from_buffer(memory, struct.calcsize(layout[:index] + "0P"))
                self._on_change(field, _writer_of(cell))
        return c_void_p(ctypes.addressof(memory))

    def _on_change(self, address: Address, write: Writer) -> None:
        self._writers[self._slots.index(address.tensor)].append((write, address.offset))


def _writer_of(cell: c_void_p) -> Writer:
    return functools.partial(setattr, cell, "value")
