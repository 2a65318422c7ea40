"""The short way for a call like an earlier one: past the checks, the choice and the dispatcher.

Those outlast a small product. What is kept says nothing of the tensors' values.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from .launcher import Launcher
from .runtime import Runtime

ALIGNMENT = 16  # bytes, of what the kernels load and store
_MOST_KEPT = 1 << 12  # a server sees a new key with each new m

Tensors = Sequence[Any]  # each a Tensor or None, and the last is where the result goes
_Repeat = Callable[[list[Tensor]], Tensor | None]


class _Table(threading.local):
    def __init__(self) -> None:
        self.repeats: dict[Hashable, list[_Repeat]] = {}


class Repeats:
    def __init__(self) -> None:
        self._table = _Table()

    def forget(self) -> None:
        self._table = _Table()

    def run(self, options: Hashable, tensors: Tensors) -> Tensor | None:
        """The result, or None if the call must go the long way."""
        try:
            repeats = self._table.repeats[_key(options, tensors)]
        except (KeyError, TypeError, AttributeError, RuntimeError):  # the long way names the cause
            return None
        given = [x for x in tensors if x is not None]
        for repeat in repeats:
            if (result := repeat(given)) is not None:
                return result
        return None

    def keep(
        self, options: Hashable, tensors: Tensors, c: Tensor, runtime: Runtime, launch: Launcher
    ) -> None:
        """`launch` has just made `c` of these very tensors."""
        given = [x for x in tensors if x is not None]
        # As in compiled code, this compares types, devices, shapes, strides and dispatch keys.
        is_alike = TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        layout, has_out = (tuple(c.shape), c.stride(), c.dtype), tensors[-1] is not None
        current_device, index, empty = runtime.current_device, runtime.index, runtime.empty

        def repeat(given: list[Tensor]) -> Tensor | None:
            if not is_alike(*given) or current_device() != index:
                return None
            addresses = [x.data_ptr() for x in given]
            if gcd(ALIGNMENT, *addresses) != ALIGNMENT:
                return None
            if not has_out:
                addresses.append((c := empty(*layout)).data_ptr())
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
        key = _key(options, tensors)
        table[key] = [repeat, *table.get(key, ())[:15]]


def _key(options: Hashable, tensors: Tensors) -> Hashable:
    shapes = tensors[0].shape, tensors[1].shape
    return options, shapes, torch.is_grad_enabled(), *map(type, tensors)


def may_overlap(out: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Whether contiguous `out` meets an input's storage. Two storages can share memory."""
    start, size = out.data_ptr(), out.nbytes
    storages = (x.untyped_storage() for x in inputs)
    return any(start - it.nbytes() < it.data_ptr() < start + size for it in storages)
