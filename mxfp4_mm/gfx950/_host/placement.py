"""Which CPU memory counts as the GPU's, while `visible_gpu()` tells the two apart."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from .._hardware import POISON
from .._span import Span
from .current import is_visible


class Place(enum.Enum):
    HOST = enum.auto()
    PINNED = enum.auto()  # host memory that kernels can reach
    GPU = enum.auto()


# Views share a storage, and torch keeps a storage's Python object for as long as its memory.
_ATTRIBUTE = "_emulated_place"
_CUDA = DispatchKeySet(DispatchKey.CUDA).raw_repr()
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


@contextmanager
def unseen() -> Iterator[None]:
    """The emulator's own use of torch is not the program's."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), dispatched_as(False):
        yield


def dispatched_as(cuda: bool) -> AbstractContextManager[object]:
    """With `cuda`, the dispatcher chooses kernels as it would for tensors that are really there."""
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    included = DispatchKeySet.from_raw_repr(keys | _CUDA if cuda else keys & ~_CUDA)
    return torch._C._ForceDispatchKeyGuard(included, torch._C._dispatch_tls_local_exclude_set())


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """A sparse tensor, or one that `vmap` or `grad` has wrapped, has that of its values."""
    with torch._C.DisableTorchFunction():
        tensor = torch.func.debug_unwrap(tensor)
        if tensor.layout in _SPARSE:
            with unseen(), torch.no_grad():
                tensor = tensor._values() if tensor.is_sparse else tensor.values()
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


def _saved_location(storage: object) -> str | None:
    return "cuda:0" if getattr(storage, _ATTRIBUTE, None) is Place.GPU else None


def _restored(storage: Any, location: str) -> Any:
    if not (location.startswith("cuda") and is_visible()):
        return None
    setattr(storage, _ATTRIBUTE, Place.GPU)
    return storage


# For `torch.save` and `torch.load`, ahead of torch's own rule for the CPU.
torch.serialization.register_package(9, _saved_location, _restored)


def any_on_gpu(*values: object) -> bool:
    return any(place_of(it) is Place.GPU for it in tensors_in(*values))


def tensors_in(*values: object) -> list[torch.Tensor]:
    items = (
        it for value in values for it in (value if isinstance(value, list | tuple) else [value])
    )
    return [item for item in items if isinstance(item, torch.Tensor)]


def shares_memory(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    storage = storage_of(tensor)
    return any(storage_of(other) is storage for other in others)


def poison(tensor: torch.Tensor) -> None:
    with unseen():
        torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(POISON)
