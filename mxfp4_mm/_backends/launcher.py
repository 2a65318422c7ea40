"""A schedule made ready for one thread, so that a call only writes its addresses and starts it."""

import ctypes
import struct
from collections.abc import Callable, Sequence

from .counters import Counters
from .loader import Loader
from .plan import Address, Argument, Schedule, TensorMap
from .runtime import TENSOR_MAP_BYTES, Runtime

_FORMATS = {int: "I", float: "f", Address: "P", type(None): "P"}
_POINTER_BYTES = struct.calcsize("P")
_MOST_KNOWN = 256  # a model's layers of one shape take turns, with the same addresses in each step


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
        self._runtime, self._counters, self._launches = runtime, counters, schedule.launches
        self._scratch_bytes, self._counter_words = schedule.scratch_bytes, schedule.counter_words
        self._slots = [*names, "scratch", "counters"]
        self._written: list[int] | None = None
        self._known: dict[tuple[int, ...], bytes] = {}  # the arguments for earlier addresses
        # For each address in the arguments: its place there, its tensor's slot, and its offset.
        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[tuple[slice, int, int, Callable[[int], bytes]]] = []
        memory = bytearray()
        places = [[self._append(memory, it) for it in own.arguments] for own in self._launches]
        self._bytes, self._words = memoryview(memory), memoryview(memory).cast("P")
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        starters = (
            runtime.starter(
                loader.function(launch.kernel),
                launch,
                (ctypes.c_void_p * len(own))(*(start + place for place in own)),
            )
            for launch, own in zip(self._launches, places, strict=True)
        )
        self._starts, self._streams = zip(*starters, strict=True)

    def start(self, addresses: list[int]) -> None:
        """The GPU must be the current one. Uses up the list."""
        runtime, words = self._runtime, self._counter_words
        stream = runtime.current_stream(runtime.index)
        scratch = self._scratch_bytes and runtime.allocate(self._scratch_bytes, stream)
        try:
            addresses += scratch, words and self._counters.take(stream, words), stream
            if addresses != self._written:
                self._write(addresses)
            for start in self._starts:
                if status := start():
                    launch = self._launches[self._starts.index(start)]
                    runtime.check(status, f"launching {launch.kernel}")
        finally:
            if scratch:  # only later work on this stream can be given it
                runtime.free(scratch)

    def _write(self, addresses: list[int]) -> None:
        self._written = None  # in case of an interrupt
        self._bytes[:] = self._known.get(key := tuple(addresses)) or self._arguments_for(key)
        for stream in self._streams:
            stream.value = addresses[-1]
        self._written = addresses

    def _arguments_for(self, addresses: tuple[int, ...]) -> bytes:
        for word, slot, offset in self._pointers:
            self._words[word] = addresses[slot] + offset
        for place, slot, offset, map_at in self._maps:
            self._bytes[place] = map_at(addresses[slot] + offset)
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        return self._known.setdefault(addresses, self._bytes.tobytes())

    def _append(self, memory: bytearray, argument: Argument) -> int:
        """Returns where the argument's bytes start."""
        start = len(memory)
        if isinstance(argument, TensorMap):
            map_at = self._runtime.tensor_maps(argument.sizes, argument.pitches, argument.box)
            place = slice(start, start + TENSOR_MAP_BYTES)
            self._maps.append((place, *self._source(argument.base), map_at))
            memory += bytes(TENSOR_MAP_BYTES)
            return start
        fields = argument if type(argument) is tuple else (argument,)
        layout = "".join(_FORMATS[type(field)] for field in fields)
        for index, field in enumerate(fields):
            if isinstance(field, Address):
                word = (start + struct.calcsize(layout[:index] + "0P")) // _POINTER_BYTES
                self._pointers.append((word, *self._source(field)))
        numbers = (it if isinstance(it, int | float) else 0 for it in fields)
        memory += struct.pack(layout + "x0P", *numbers)  # even an empty struct has a byte
        return start

    def _source(self, address: Address) -> tuple[int, int]:
        return self._slots.index(address.tensor), address.offset
