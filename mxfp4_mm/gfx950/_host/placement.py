"""Which CPU memory counts as the GPU's, while `visible_gpu()` tells the two apart."""

from __future__ import annotations

import enum

import torch

from .._span import Span
from .current import is_visible


class Place(enum.Enum):
    HOST = enum.auto()
    PINNED = enum.auto()  # host memory that kernels can reach
    GPU = enum.auto()


# Views share a storage, and torch keeps a storage's Python object for as long as its memory.
_ATTRIBUTE = "_emulated_place"


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def place_of(tensor: torch.Tensor) -> Place:
    return getattr(storage_of(tensor), _ATTRIBUTE, Place.HOST)


def put(tensor: torch.Tensor, place: Place) -> torch.Tensor:
    if (storage := storage_of(tensor)) is not None:
        setattr(storage, _ATTRIBUTE, place)
    return tensor


def reachable(span: Span) -> bool:
    """Whether a kernel can address this memory."""
    return not is_visible() or getattr(span.storage(), _ATTRIBUTE, Place.HOST) is not Place.HOST
