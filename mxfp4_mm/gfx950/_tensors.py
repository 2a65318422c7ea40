"""Where CPU tensors lie in memory, so that a kernel's raw pointers can be traced back to them."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager
from dataclasses import dataclass
from unittest import mock

import torch

_data_ptr = torch.Tensor.data_ptr
_PRUNE_EVERY = 256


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


# The tensors whose address was taken: a C++ launcher is given nothing but those addresses.
_taken: dict[int, Span] = {}


def _recorded_data_ptr(tensor: torch.Tensor) -> int:
    address = _data_ptr(tensor)
    if address and tensor.is_cpu:
        if address not in _taken and len(_taken) % _PRUNE_EVERY == 0:
            for start, span in _taken.copy().items():
                if not span.alive:
                    _taken.pop(start, None)
        _taken[address] = Span.of(tensor)
    return address


def recording_pointers() -> AbstractContextManager[object]:
    return mock.patch.object(torch.Tensor, "data_ptr", _recorded_data_ptr)


def find_tensor(address: int) -> Span | None:
    """The living tensor that holds the address and starts nearest to it."""
    holding = [it for it in _taken.copy().values() if it.start <= address < it.end and it.alive]
    return max(holding, key=lambda span: span.start, default=None)
