"""The HIP runtime's functions for memory, with the checks that a kernel's accesses get."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import psutil
import torch

from ..._fault import KernelFault
from ..._hardware import POISON
from .. import current, placement, pointers, queues
from ..placement import Place
from . import kernels
from .abi import HipError, Status, Word, export, write

# Whether each of hipMemcpy's kinds says that (destination, source) are on the device.
_ON_DEVICE = {1: (True, False), 2: (False, True), 3: (True, True)}

_allocations: dict[int, torch.Tensor] = {}


def _allocate(pointer_at: int, size: int, place: Place) -> None:
    if size > psutil.virtual_memory().available:
        raise current.not_emulated(f"this machine lacks the memory to allocate {size:,} bytes")
    tensor = placement.put(torch.full((size,), POISON, dtype=torch.uint8, device="cpu"), place)
    pointers.note(tensor)
    _allocations[tensor.data_ptr()] = tensor
    write(pointer_at, tensor.data_ptr())


@export("hipMallocAsync", "hipMallocManaged", "hipExtMallocWithFlags")
def hipMalloc(pointer_at: Word, size: Word) -> None:
    _allocate(pointer_at, size, Place.GPU)


@export("hipHostAlloc", "hipMallocHost")
def hipHostMalloc(pointer_at: Word, size: Word) -> None:
    _allocate(pointer_at, size, Place.PINNED)


@export("hipFreeAsync", "hipHostFree", "hipFreeHost")
def hipFree(pointer: Word) -> None:
    if pointer and _allocations.pop(pointer, None) is None:
        raise HipError(Status.INVALID_VALUE)


def _check(call: str, address: int, count: int, writes: bool, on_device: bool) -> None:
    access = f"{call} {'writes' if writes else 'reads'} {count:,} bytes"
    span = (pointers.search if on_device else pointers.find)(address)
    if span is None or (on_device and not placement.reachable(span)):
        if on_device or not address:
            raise _fault("out of bounds", f"{access} at {address:#x}, in no tensor on the GPU")
        return
    protected = current.device().protected()
    name = next((name for name, it in protected.items() if it.start <= address < it.end), None)
    if address + count > span.end:
        where = f"at offset {address - span.start:,} of {name or 'a tensor'}"
        why = f"{access} {where}, which spans {span.end - span.start:,} bytes"
        raise _fault("out of bounds", why, name)
    for name, other in protected.items():
        if writes and address < other.end and other.start < address + count:
            why = f"{access} at offset {address - other.start:,} of {name}"
            raise _fault("write to an input", why, name)


def _fault(kind: str, why: str, tensor: str | None = None) -> KernelFault:
    return current.recorded(KernelFault(f"{kind}: {why}", kind=kind, tensor=tensor))


def _queue(stream: int, count: int, work: Callable[[], None]) -> None:
    if count and not current.has_deferred():
        queues.enqueue(stream, work)


def _fill(to: int, item: bytes, items: int, stream: int) -> None:
    count = len(item) * items

    def work() -> None:
        _check("hipMemset", to, count, writes=True, on_device=True)
        ctypes.memmove(to, item * items, count)
        current.device().submit_operation("hipMemset", 0, count)

    _queue(stream, count, work)


@export("hipMemsetD8Async", blocking="hipMemset hipMemsetD8")
def hipMemsetAsync(to: Word, byte: int, count: Word, stream: Word) -> None:
    _fill(to, bytes([byte & 0xFF]), count, stream)


@export(blocking="hipMemsetD16")
def hipMemsetD16Async(to: Word, value: int, count: Word, stream: Word) -> None:
    _fill(to, bytes(ctypes.c_int16(value)), count, stream)


@export(blocking="hipMemsetD32")
def hipMemsetD32Async(to: Word, value: int, count: Word, stream: Word) -> None:
    _fill(to, bytes(ctypes.c_int32(value)), count, stream)


@export("hipMemcpyWithStream", blocking="hipMemcpy")
def hipMemcpyAsync(to: Word, source: Word, count: Word, kind: int, stream: Word) -> None:
    to_device, from_device = _ON_DEVICE.get(kind, (False, False))

    def work() -> None:
        _check("hipMemcpy", source, count, writes=False, on_device=from_device)
        _check("hipMemcpy", to, count, writes=True, on_device=to_device)
        ctypes.memmove(to, source, count)
        current.device().submit_operation("hipMemcpy", count, count)

    _queue(stream, count, work)


@export()
def hipGetSymbolAddress(address_at: Word, symbol: Word) -> None:
    write(address_at, kernels.variable(symbol).data_ptr())


@export()
def hipGetSymbolSize(size_at: Word, symbol: Word) -> None:
    write(size_at, len(kernels.variable(symbol)))


def _in_variable(symbol: int, count: int, offset: int) -> int:
    variable = kernels.variable(symbol)
    if offset + count > len(variable):
        raise HipError(Status.INVALID_VALUE)
    return variable.data_ptr() + offset


@export(blocking="hipMemcpyToSymbol")
def hipMemcpyToSymbolAsync(
    symbol: Word, source: Word, count: Word, offset: Word, kind: int, stream: Word
) -> None:
    hipMemcpyAsync(_in_variable(symbol, count, offset), source, count, kind, stream)


@export(blocking="hipMemcpyFromSymbol")
def hipMemcpyFromSymbolAsync(
    to: Word, symbol: Word, count: Word, offset: Word, kind: int, stream: Word
) -> None:
    hipMemcpyAsync(to, _in_variable(symbol, count, offset), count, kind, stream)
