"""Loaded device code: its kernels and variables, and launching a kernel on raw arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from ... import _hardware
from ..._assembly import read_kernels
from ..._code_object import read_code_object
from ..._dispatch import Dispatch
from ..._fault import BuildFailure, NotEmulated
from ..._kernel import Argument, Kernel
from ..._span import Span
from .. import current, placement, pointers
from ..launch import launch
from .abi import HipError, Status

Sizes = tuple[int, int, int]

BINARY_MAGIC = (b"\x7fELF", b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")
OTHER_CHIPS = "built only for"
"""With their names, this stands in place of a listing that is of no use on gfx950."""
_LISTING = b".amdgcn_target"
_POINTER = 8
_ADDRESSES = range(1 << 16, 1 << 47)  # of a Linux process
_FARTHEST = 1 << 32  # from its tensor, for a pointer outside it


class Module:
    """Reads its code only when asked for a kernel: a library registers all that it holds."""

    def __init__(self, read: Callable[[], bytes]) -> None:
        self._read = read

    @functools.cached_property
    def kernels(self) -> dict[str, Kernel]:
        code = self._read()
        if code.startswith(OTHER_CHIPS.encode()):
            why = code.rstrip(b"\0").decode()
            advice = "name gfx950 in --offload-arch or PYTORCH_ROCM_ARCH"
            raise current.recorded(BuildFailure(f"the kernel was {why}: {advice}"))
        if _LISTING in code and not code.startswith(BINARY_MAGIC):  # as our compilers write it
            return read_kernels(code.rstrip(b"\0").decode())
        try:
            return read_code_object(code)
        except NotEmulated as limit:
            raise current.recorded(limit) from None

    def variable(self, symbol: str) -> torch.Tensor:
        for kernel in self.kernels.values():
            if (variable := kernel.variable(symbol)) is not None:
                pointers.note(placement.put(variable, placement.Place.GPU))
                return variable
        raise HipError(Status.INVALID_SYMBOL)


def explicit_arguments(kernel: Kernel) -> list[Argument]:
    return [slot for slot in kernel.arguments if not slot.kind.startswith("hidden")]


def pack(kernel: Kernel, values: Sequence[bytes]) -> bytes:
    packed = bytearray(kernel.metadata["kernarg_segment_size"])
    for (offset, size, _), value in zip(explicit_arguments(kernel), values, strict=False):
        packed[offset : offset + size] = value
    return bytes(packed)


def run(kernel: Kernel, grid: Sizes, block: Sizes, lds: int, stream: int, packed: bytes) -> None:
    """`packed` holds the kernel's explicit arguments, each at its offset."""
    packed = packed.ljust(kernel.metadata["kernarg_segment_size"], b"\0")
    dispatch = Dispatch(kernel, grid, block, lds, packed, list(_pointers(kernel, packed)))
    if not dispatch.has_valid_grid or not 0 < math.prod(block) <= _hardware.MAX_THREADS:
        raise HipError(Status.INVALID_CONFIGURATION)
    if math.prod(block) > kernel.metadata["max_flat_workgroup_size"]:
        raise HipError(Status.LAUNCH_FAILURE)
    if dispatch.lds_bytes > _hardware.LDS_BYTES:
        raise HipError(Status.INVALID_VALUE)
    launch(stream, dispatch)


def _pointers(kernel: Kernel, packed: bytes) -> Iterator[tuple[int, str, Span]]:
    """Any aligned word may be a pointer: a struct's fields are not described.

    Each tensor has addresses of its own on the chip, so pointers that a kernel may compare get
    the same one: those into views that touch, and one that lies outside all (`x + n + 1`).
    """
    declared = {slot.offset for slot in kernel.arguments if slot.kind == "global_buffer"}
    words = {
        at: address
        for at in range(0, len(packed) - _POINTER + 1, _POINTER)
        if (address := int.from_bytes(packed[at : at + _POINTER], "little")) in _ADDRESSES
    }
    found = {at: pointers.find(address) for at, address in words.items()}
    found |= {at: pointers.search(words[at]) for at in declared & found.keys() if not found[at]}
    tensors = pointers.joined(filter(None, found.values()))
    for at, address in words.items():
        distances = {span: max(span.start - address, address - span.end, 0) for span in tensors}
        nearest = min(distances, key=distances.__getitem__, default=None)
        if nearest and (found[at] or (at in declared and distances[nearest] < _FARTHEST)):
            yield at, _argument_name(kernel, at), nearest


def _argument_name(kernel: Kernel, at: int) -> str:
    for index, (offset, size, _) in enumerate(kernel.arguments):
        if offset <= at < offset + size:
            return f"argument {index}" + (f" + {at - offset}" if size > _POINTER else "")
    return f"the argument at byte {at}"
