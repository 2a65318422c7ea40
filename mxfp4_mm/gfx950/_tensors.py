"""Where CPU tensors lie in memory, so that a kernel's raw pointers can be traced back to them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

_data_ptr = torch.Tensor.data_ptr
_PRUNE_AT = 256


@dataclass(frozen=True)
class Span:
    """The addresses from a tensor's first byte to its last."""

    start: int
    end: int
    size: int
    """Bytes in the tensor's elements: fewer than `end - start` if its strides leave gaps."""
    storage_offset: int
    storage: weakref.ref[torch.UntypedStorage]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Span:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        length = (last + 1) * tensor.element_size() if tensor.numel() else 0
        start = _data_ptr(tensor)
        size = min(length, tensor.numel() * tensor.element_size())
        offset = int(tensor.storage_offset()) * tensor.element_size()
        return cls(start, start + length, size, offset, weakref.ref(tensor.untyped_storage()))

    @property
    def alive(self) -> bool:
        storage = self.storage()
        return storage is not None and storage.data_ptr() + self.storage_offset == self.start

    def overlaps(self, other: Span) -> bool:
        return self.start < other.end and other.start < self.end


class Pointers:
    """The tensors whose address was taken. A C++ launcher is given nothing but those addresses."""

    def __init__(self) -> None:
        self._spans: dict[int, Span] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        def data_ptr(tensor: torch.Tensor) -> int:
            address = _data_ptr(tensor)
            if address and tensor.is_cpu:
                if len(self._spans) % _PRUNE_AT == 0:
                    self._spans = {
                        at: span for at, span in self._spans.copy().items() if span.alive
                    }
                self._spans[address] = Span.of(tensor)
            return address

        with mock.patch.object(torch.Tensor, "data_ptr", data_ptr):
            yield

    def find(self, address: int) -> Span | None:
        """The living tensor that holds the address and starts nearest to it."""
        spans = self._spans.copy().values()
        holding = [span for span in spans if span.start <= address < span.end and span.alive]
        return max(holding, key=lambda span: span.start, default=None)
