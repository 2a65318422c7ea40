"""The `emulate()` block that serves a thread, and how failures reach its chip and the program.

Libraries and compiled kernels outlive a block, so they hold no chip and look it up here.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from unittest import mock

import torch

from .._device import Device
from .._fault import BuildFailure, KernelFault, NotEmulated

_Failure = TypeVar("_Failure", KernelFault, NotEmulated, BuildFailure)
_Patch = Callable[[], AbstractContextManager[None]]

has_real_gpu = functools.cache(torch.cuda.is_available)


@dataclass(eq=False)
class Block:
    device: Device
    visible: bool = False
    """Whether the chip is a GPU named "cuda", with memory apart from the host's."""
    on_eager: Callable[[], object] = lambda: None
    on_error: Callable[[BaseException], object] = lambda error: None
    """Is given what `defer` is, for a program that never returns to Python."""


class _Thread(threading.local):
    block: Block | None = None
    """Its innermost block, or else that of the thread that started it."""
    deferred: BaseException | None = None


thread = _Thread()
_open: list[Block] = []


@contextmanager
def using(chip: Device) -> Iterator[None]:
    has_real_gpu()  # asked before `visible_gpu()` changes the answer
    outer = thread.block
    inner = replace(outer, device=chip) if outer and outer in _open else Block(chip)
    _open.append(inner)
    thread.block = inner
    try:
        yield
        raise_deferred()
    finally:
        thread.block, thread.deferred = outer, None
        _open.remove(inner)


def block() -> Block | None:
    """A thread with no block of its own uses the newest, unless a real GPU can serve it."""
    if thread.block in _open:
        return thread.block
    return None if has_real_gpu() else next(iter(_open[-1:]), None)


def is_visible() -> bool:
    return (found := block()) is not None and found.visible


def device() -> Device:
    if (found := block() or next(iter(_open[-1:]), None)) is None:  # as for a thread of C++
        raise RuntimeError("this was built for the emulator and runs only in emulate()")
    return found.device


def process_wide(patch: Callable[[], Iterator[None]]) -> _Patch:
    """As `contextmanager`, for blocks that overlap: the first one in enters, the last one exits."""
    lock, entered, users = threading.Lock(), ExitStack(), 0

    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                entered.enter_context(contextmanager(patch)())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    entered.close()

    return shared


def replacing(owner: object, **functions: Callable[..., Any]) -> AbstractContextManager[object]:
    """Replaces functions of another library, but not for a thread that uses a real GPU."""

    def either(ours: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (ours if block() else real)(*args, **kwargs)

    replacements: dict[str, Any] = {
        name: either(ours, getattr(owner, name)) for name, ours in functions.items()
    }
    return mock.patch.multiple(owner, **replacements)


def recorded(failure: _Failure) -> _Failure:
    """Puts a failure on the chip's record before the caller raises it."""
    if found := block():
        found.device.record(failure)
    return failure


def not_emulated(message: str) -> NotEmulated:
    """A `NotEmulated` to raise. It is in `chip.faults` already, in case the program catches it."""
    return recorded(NotEmulated(message))


def defer(error: BaseException) -> None:
    """Keeps an exception that cannot unwind through C++ until Python has control again."""
    for open_block in _open:
        open_block.on_error(error)
    thread.deferred = thread.deferred or error


def has_deferred() -> bool:
    return thread.deferred is not None


def raise_deferred() -> None:
    error, thread.deferred = thread.deferred, None
    if error:
        raise error
