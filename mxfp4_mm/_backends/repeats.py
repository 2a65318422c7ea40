"""The short way for a call like an earlier one: past the checks, the choice and the dispatcher.

Those outlast a small product. What is kept says nothing of the tensors' values.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from math import gcd
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from .runtime import Runtime

ALIGNMENT = 16  # bytes, of what the kernels load and store
_MOST_KEPT = 1024  # keys; a server has a new one with each new m
_MOST_ALIKE = 16  # calls with one key

Tensors = Sequence[Any]  # each a Tensor or None, and the last is where the result goes
Start = Callable[[list[int]], None]  # takes their addresses
_Repeat = Callable[[Tensors], Tensor | None]
_numel = Tensor.numel


class _Table(threading.local):
    def __init__(self) -> None:
        self.repeats: dict[Hashable, list[_Repeat]] = {}
        self.seen: set[int] = set()  # hashes of keys


class Repeats:
    def __init__(self) -> None:
        self._table = _Table()

    def forget(self) -> None:
        self._table = _Table()

    def run(self, options: Hashable, tensors: Tensors) -> Tensor | None:
        """The result, or None if the call must go the long way."""
        try:
            repeats = self._table.repeats[options, _numel(tensors[0]), _numel(tensors[1])]
        except (KeyError, TypeError):  # the long way names what is wrong
            return None
        for repeat in repeats:
            if (result := repeat(tensors)) is not None:
                return result
        return None

    def keep(
        self, options: Hashable, tensors: Tensors, c: Tensor, runtime: Runtime, launch: Start
    ) -> None:
        """`launch` has just made `c` of these very tensors.

        It is kept from a key's second call on. Keeping every m that comes by once would soon make
        Python collect all its garbage, which stalls a server for a tenth of a second.
        """
        key, seen = (options, _numel(tensors[0]), _numel(tensors[1])), self._table.seen
        if hash(key) not in seen:
            if len(seen) >= _MOST_KEPT:
                seen.clear()
            return seen.add(hash(key))
        absent = [index for index, x in enumerate(tensors) if x is None]
        present = itemgetter(*(index for index, x in enumerate(tensors) if x is not None))
        # As in compiled code, this compares types, devices, shapes, strides and dispatch keys. The
        # last also tell of a transform or a tracer.
        static = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
        is_alike = TensorGuards(*present(tensors), **static).check
        is_tracked = any(x.requires_grad for x in present(tensors))
        shape, strides, dtype, has_out = (*c.shape,), c.stride(), c.dtype, tensors[-1] is not None
        current_device, device, empty = runtime.current_device, runtime.index, runtime.empty
        data_ptr = Tensor.data_ptr

        def repeat(tensors: Tensors) -> Tensor | None:
            for index in absent:
                if tensors[index] is not None:
                    return None
            if not is_alike(*(given := present(tensors))) or current_device() != device:
                return None
            addresses = [*map(data_ptr, given)]
            if gcd(ALIGNMENT, *addresses) != ALIGNMENT or (is_tracked and torch.is_grad_enabled()):
                return None
            if not has_out:
                addresses.append(data_ptr(c := empty(shape, strides, dtype)))
            elif may_overlap(c := given[-1], given[:-1]):
                return None
            try:
                launch(addresses)
            except torch.OutOfMemoryError:
                return None
            if has_out:
                torch.autograd.graph.increment_version(c)  # torch cannot see a kernel's write
            return c

        if len(table := self._table.repeats) >= _MOST_KEPT:
            table.clear()
        table[key] = [repeat, *table.get(key, [])[: _MOST_ALIKE - 1]]


def may_overlap(out: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Whether contiguous `out` meets an input's storage. Two storages can share memory."""
    start, size = out.data_ptr(), out.nbytes
    storages = (x.untyped_storage() for x in inputs)
    return any(start - it.nbytes() < it.data_ptr() < start + size for it in storages)
