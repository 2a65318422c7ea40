"""A schedule made ready for one thread, so that a call only writes its addresses and starts it."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import c_char_p

from .counters import Counters
from .loader import Loader
from .plan import Address, Argument, Schedule, TensorMap
from .runtime import Runtime

_FORMATS = {int: "I", float: "f", Address: "P", type(None): "P"}
_UNSET = -1
_write_pointer = struct.Struct("P").pack_into

Writer = Callable[[int], object]  # puts an address where a launch will read it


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
        self._scratch_bytes, self._counter_words = schedule.scratch_bytes, schedule.counter_words
        self._memory: list[object] = []  # that the launches point into
        self._starts: list[Callable[[], int]] = []
        for launch in schedule.launches:
            parameters = (c_char_p * len(launch.arguments))()  # each points to an argument's bytes
            for index, argument in enumerate(launch.arguments):
                self._place(argument, functools.partial(parameters.__setitem__, index))
            start, stream = runtime.starter(loader.function(launch.kernel), launch, parameters)
            self._starts.append(start)
            self._on_change(Address("stream"), functools.partial(setattr, stream, "value"))

    def start(self, addresses: list[int]) -> None:
        """The GPU must be the current one. Uses up the list."""
        runtime = self._runtime
        stream = runtime.current_stream(runtime.index)
        counters = self._counters.take(stream, self._counter_words) if self._counter_words else None
        scratch = self._scratch_bytes and runtime.allocate(self._scratch_bytes, stream)
        try:
            addresses += scratch, 0 if counters is None else counters.data_ptr(), stream
            if addresses != self._written:
                self._write(addresses)
            for start in self._starts:
                if status := start():
                    launch = self._schedule.launches[self._starts.index(start)]
                    runtime.check(status, f"launching {launch.kernel}")
        finally:
            if scratch:  # only later work on this stream can be given it
                runtime.free(scratch)

    def _write(self, addresses: list[int]) -> None:
        written, self._written = self._written, self._unset  # in case of an interrupt
        for address, before, writers in zip(addresses, written, self._writers):  # noqa: B905
            if address != before:
                for write, offset in writers:
                    write(address + offset)
        self._written = addresses

    def _place(self, argument: Argument, point_to: Callable[[bytes | int], None]) -> None:
        if isinstance(argument, TensorMap):
            map_at = self._runtime.tensor_maps(argument.sizes, argument.pitches, argument.box)
            return self._on_change(argument.base, lambda address: point_to(map_at(address)))
        fields = argument if type(argument) is tuple else (argument,)
        layout = "".join(_FORMATS[type(field)] for field in fields)
        packed = struct.pack(layout, *(it if isinstance(it, int | float) else 0 for it in fields))
        self._memory.append(memory := ctypes.create_string_buffer(packed, len(packed) + 8))
        for index, field in enumerate(fields):
            if isinstance(field, Address):
                place = struct.calcsize(layout[:index] + "0P")
                self._on_change(field, functools.partial(_write_pointer, memory, place))
        point_to(ctypes.addressof(memory))

    def _on_change(self, address: Address, write: Writer) -> None:
        self._writers[self._slots.index(address.tensor)].append((write, address.offset))
