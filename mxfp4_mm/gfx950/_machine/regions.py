"""Stretches of memory, and how items are moved in and out of them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .._span import Span
from .selection import Array, is_small


class Bytes:
    """Memory that moves items of any size at any alignment."""

    def __init__(self, data: Array) -> None:
        self.data = data

    @classmethod
    def of(cls, span: Span) -> Bytes:
        host = (ctypes.c_uint8 * (span.end - span.start)).from_address(span.start or 1)
        return cls(np.ctypeslib.as_array(host))

    def _items(self, dtype: np.dtype) -> Array:
        return np.ndarray(len(self.data) - dtype.itemsize + 1, dtype, self.data, strides=(1,))

    def _aligned_items(self, offsets: Array, size: int) -> Array | None:
        """Items that do not overlap, which NumPy moves several times faster, if those will do."""
        if is_small(offsets) or size & size - 1 or np.bitwise_or.reduce(offsets, None) % size:
            return None
        items = self.data[: len(self.data) // size * size].view(item_type(size))
        return items if items.flags.aligned else None

    def gather(self, offsets: Array, size: int) -> Array:
        if (items := self._aligned_items(offsets, size)) is not None:
            return items.take(offsets >> size.bit_length() - 1)[..., None].view(np.uint8)
        return self._items(item_type(size))[offsets][..., None].view(np.uint8)

    def scatter(self, offsets: Array, data: Array) -> None:
        size = data.shape[-1]
        values = np.ascontiguousarray(data).view(item_type(size))[..., 0]
        if (items := self._aligned_items(offsets, size)) is not None:
            items[offsets >> size.bit_length() - 1] = values
        else:
            self._items(values.dtype)[offsets] = values

    def update(self, offsets: Array, function: Callable[..., Array], operands: Array) -> Array:
        """Applies `function` lane by lane, in rounds within which no two lanes share an address."""
        items, old = self._items(operands.dtype), np.empty(len(offsets), operands.dtype)
        by_address = offsets.argsort(kind="stable")
        ordered = offsets[by_address]
        turn = np.arange(len(ordered)) - ordered.searchsorted(ordered)
        by_turn = by_address[turn.argsort(kind="stable")]
        for lanes in np.split(by_turn, np.bincount(turn).cumsum()[:-1]):
            old[lanes] = items[offsets[lanes]]
            items[offsets[lanes]] = function(old[lanes], *operands[lanes].T)
        return old


def item_type(size: int) -> np.dtype:
    """NumPy copies numbers faster than it does bytes, and leaves their bits alone."""
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else "c16" if size == 16 else f"V{size}")


@dataclass(eq=False)
class Region:
    """A stretch of global memory."""

    name: str
    start: int
    """Its address on the chip."""
    content: Bytes
    span: Span | None = None
    """Where it lies on the host, if kernels may write it."""
    tensor_size: int | None = None
    """None for what is not one of the program's tensors."""
    read_only: list[tuple[str, int, int]] = field(default_factory=list)
    """Protected tensors, as offsets from `start`."""
    is_runtimes: bool = False
    """Such as the buffer for printing, to which waves append in any order."""

    @property
    def end(self) -> int:
        return self.start + len(self.content.data)
