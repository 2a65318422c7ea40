"""Makes the emulated chip look like a real GPU to torch's users."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorConverter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from . import autocast, current, torch_cuda
from .cuda_tensors import named_cuda
from .hip import commands, extensions
from .operations import Operations

_real_start, _real_fake_of = threading.Thread.start, FakeTensorConverter.from_real_tensor


@contextmanager
def visible_gpu(*, on_eager: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Within this block, inside `emulate()`, the process has a ROCm GPU named "cuda".

    Tensors on it say so and do not mix with the host's, `torch.cuda` has its streams, events and
    graphs, and `hipcc` and `libamdhip64.so` are there. `torch.compile` compiles nothing:
    `on_eager` is called whenever a function that was given to it runs.
    """
    block = current.block()
    if block is None:
        raise RuntimeError("visible_gpu() works only inside emulate()")
    before = block.visible, block.on_eager
    block.visible, block.on_eager = True, on_eager
    try:
        with (
            _dispatching(),
            autocast.kernels(),
            torch_cuda.available(),
            commands.installed(),
            extensions.as_on_rocm(),
            _nothing_compiled(),
        ):
            yield
    finally:
        block.visible, block.on_eager = before


@contextmanager
def _dispatching() -> Iterator[None]:
    is_on = any(isinstance(mode, Operations) for mode in _get_current_dispatch_mode_stack())
    mode = nullcontext() if is_on else Operations(named_cuda)
    with mode, torch._C._IncludeDispatchKeyGuard(autocast.KEY):
        yield


@current.process_wide
def threads_inherit() -> Iterator[None]:
    """A thread uses the chip of the thread that started it, and gets torch's modes from it."""

    def start(thread: threading.Thread) -> None:
        run, block, visible = thread.run, current.thread.block, current.is_visible()

        def run_on_the_chip() -> None:
            current.thread.block = block
            with named_cuda(), _dispatching() if visible else nullcontext():
                run()

        thread.run = run_on_the_chip  # type: ignore[method-assign]
        _real_start(thread)

    with mock.patch.object(threading.Thread, "start", start):
        yield


@current.process_wide
def _nothing_compiled() -> Iterator[None]:
    def fake_of(*args: Any, **kwargs: Any) -> Any:
        """A fake tensor that is really on "cuda" would abort the process in its backward pass."""
        with torch._C.DisableTorchFunction():
            return _real_fake_of(*args, **kwargs)

    # TorchScript calls torch's operations from C++, where no tensor says "cuda".
    jit = torch.jit._state._enabled
    scripted, jit.enabled = jit.enabled, False
    try:
        with (
            mock.patch.object(FakeTensorConverter, "from_real_tensor", fake_of),
            mock.patch.object(torch, "compile", _uncompiled),
        ):
            yield
    finally:
        jit.enabled = scripted


def _uncompiled(model: Callable[..., Any] | None = None, **_: Any) -> Any:
    if model is None:
        return _uncompiled

    def note(*_: object) -> None:
        if block := current.block():
            block.on_eager()

    @functools.wraps(model, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        note()
        return model(*args, **kwargs)

    if isinstance(model, torch.nn.Module):
        model.register_forward_pre_hook(note)
    return model if isinstance(model, torch.nn.Module | type) else run
