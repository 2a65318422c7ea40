"""`gemm`'s way past Python, the checks and torch's dispatcher, which outlast a small product.

Once arguments of some shapes, dtypes and options have gone the long way, their launch is kept.
Nothing of their values or addresses is. Whatever is unusual still goes the long way.
"""

import ctypes
import threading
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from typing import Any, Protocol

import torch
from torch import Tensor

from .plans import FLAGS, Chip, Plan, headers, sources


class Table(Protocol):
    """The kept launches, as csrc/shortcuts.cpp defines them."""

    def keep(
        self, a: Tensor, b: Tensor, scales: Tensor, activations: str, exact: bool,
        launcher: int | None, call: bytes, scratch_bytes: int, /,
    ) -> None: ...  # fmt: skip

    def multiply(
        self, a: Any, b: Any, scales: Any, out: Any, bias: Any, activations: Any, exact: Any, /
    ) -> Tensor | None:
        """The product, or None if this call must go the long way."""

    def forget(self) -> None: ...


class _EmptyTable:
    def keep(self, *arguments: object) -> None: ...

    def multiply(self, *arguments: object) -> None: ...

    def forget(self) -> None: ...


table: Table = _EmptyTable()  # until the first product on Hopper builds the real one
_building = threading.Lock()


def keep(
    chip: Chip, plan: Plan, a: Tensor, b: Tensor, scales: Tensor, activations: str, exact: bool
) -> None:
    """Call it once the long way has accepted these arguments, with a [m, k]."""
    global table
    with _building:
        if isinstance(table, _EmptyTable):
            flags = (*FLAGS, "--x=c++")  # nvcc hands all of it to the host's compiler
            library = chip.library("sm90_shortcuts", sources()["shortcuts.cpp"], flags, headers({}))
            table = table_in(library._name, torch._C._cuda_getCurrentRawStream)
    if not a.is_contiguous():  # the table would refuse it, and such calls come here every time
        return
    (m, k), n = a.shape, b.shape[0]
    launcher = ctypes.cast(plan.function(chip), ctypes.c_void_p).value
    call = plan.call(chip, m, n, k, k * a.itemsize)
    table.keep(a, b, scales, activations, exact, launcher, call, plan.scratch_bytes(m, n, k))


def table_in(path: str, find_stream: Callable[[int], int]) -> Table:
    loader = ExtensionFileLoader("shortcuts", path)
    loader.exec_module(module := module_from_spec(ModuleSpec(loader.name, loader, origin=path)))
    module.find_streams_with(find_stream)
    return module
