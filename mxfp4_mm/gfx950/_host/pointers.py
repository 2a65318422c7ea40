"""Traces a raw pointer back to the tensor that it came from."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from dataclasses import replace

import torch

from .._span import Span

_PRUNE_EVERY = 256

_known: dict[tuple[int, int], Span] = {}


def note(tensor: torch.Tensor) -> None:
    """Remembers a tensor's bounds for as long as its memory lives."""
    with torch._C.DisableTorchFunction():
        if not tensor.is_cpu or not tensor.data_ptr():
            return
        span = Span.of(tensor)
    if (span.start, span.end) not in _known and len(_known) % _PRUNE_EVERY == 0:
        for bounds, other in _known.copy().items():
            if not other.alive:
                _known.pop(bounds, None)
    _known[span.start, span.end] = span


def find(address: int) -> Span | None:
    """The bounds of the noted tensors that hold the address, or else of those that end at it.

    A pointer does not say which of several views it was taken from, so it may reach them all.
    """
    near = [it for it in _known.copy().values() if it.start <= address <= it.end and it.alive]
    return next(iter(joined([span for span in near if address < span.end] or near)), None)


def joined(spans: Iterable[Span]) -> list[Span]:
    """The spans, with those of one storage that touch or overlap made into one."""
    result: list[Span] = []
    for span in sorted(spans, key=lambda it: (it.start, -it.end)):
        last = result[-1] if result else None
        if last is None or last.end < span.start or last.storage() is not span.storage():
            result.append(span)
        elif last.end < span.end:
            result[-1] = replace(last, end=span.end, size=span.end - last.start)
    return result


def search(address: int) -> Span | None:
    """As `find`, for an address that C++, NumPy or earlier code may have taken unseen."""
    if span := find(address):
        return span
    with torch._C.DisableTorchFunction():
        for candidate in gc.get_objects():
            if type(candidate) in (torch.Tensor, torch.nn.Parameter) and _holds(candidate, address):
                note(candidate)
    return find(address)


def _holds(tensor: torch.Tensor, address: int) -> bool:
    if not tensor.is_cpu or not torch._C._has_storage(tensor):
        return False
    return 0 <= address - tensor.data_ptr() <= tensor.untyped_storage().nbytes()
