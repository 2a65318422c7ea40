"""The entry point: `emulate()` and the chip that it yields."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import torch

from . import _host
from ._batch import SoftLimit
from ._dispatch import Dispatch
from ._executor import Execution, Settings
from ._fault import BuildFailure, KernelFault
from ._launch import Launch
from ._span import Span
from ._timing import Estimate, History, Mark, Operation, Recorder, Stopwatch, Work

_NEEDS_EXECUTION = "an estimate replays what kernels did, but with execute=False none is run"
DEFAULT_LIMIT = SoftLimit(250_000)
_executing = threading.Lock()  # chips share loaded kernels and their variables


class Chip:
    """The virtual MI355X of one `emulate()` block. Its three lists may be cleared."""

    def __init__(self, execute: bool, instruction_limit: int, keep_going: bool = False) -> None:
        self._history = History()
        self.faults: list[KernelFault | BuildFailure] = []
        """Every fault, `NotEmulated` and failed build, even if the program caught it."""
        self.warnings: list[KernelFault] = []
        """What is suspect but stopped nothing, once for each kind and instruction."""
        self._execute = execute
        self._instruction_limit = instruction_limit
        self._keep_going = keep_going
        self._protected: dict[str, Span] = {}
        self._queue = threading.Lock()

    @property
    def busy(self) -> bool:
        """Whether a kernel is executing now, as another thread may want to know."""
        return self._queue.locked()

    @property
    def launches(self) -> list[Launch]:
        """A record of each launch that finished, oldest first."""
        return self._history

    @launches.setter
    def launches(self, launches: Iterable[Launch]) -> None:
        self._history = self._history.keeping(launches)

    def estimate(self) -> Estimate:
        """The time of the launches so far, as one call under the leaderboard's cold timer.

        `launches.clear()` starts afresh.
        """
        if not self._execute:
            raise ValueError(_NEEDS_EXECUTION)
        return Estimate(self._history.work())

    def protect(self, **tensors: torch.Tensor) -> None:
        """Names tensors, in faults and counts, and makes a kernel's write to them a fault.

        That lasts until the name is given to another tensor, or the tensor's memory is freed.
        """
        self._protected |= {name: Span.of(tensor) for name, tensor in tensors.items()}


class HostSide:
    """The side of a chip that host code uses. `Device` says what each method does."""

    def __init__(self, chip: Chip, estimates: bool) -> None:
        self._chip = chip
        self._estimates = estimates
        self._stopwatch = Stopwatch()
        self._settings = Settings(chip._instruction_limit, chip._keep_going, self.warn)

    def submit(self, dispatch: Dispatch) -> None:
        chip = self._chip
        with _executing, chip._queue:
            if not chip._execute:
                chip.launches.append(dispatch.static_facts())
                return
            recorder = Recorder(dispatch)
            try:
                launch = Execution(dispatch, self.protected(), self._settings, [recorder]).run()
            except MemoryError as error:
                raise _host.current.not_emulated(
                    f"this machine lacks the memory to emulate {dispatch.kernel.name}"
                ) from error
            self._add(recorder.trace(), launch)

    def submit_operation(self, name: str, bytes_read: int, bytes_written: int) -> None:
        self._add(Operation(name, bytes_read, bytes_written))

    def _add(self, work: Work, launch: Launch | None = None) -> None:
        self._stopwatch.add(work)
        if not self._stopwatch.benchmarking:
            self._chip._history.add(work, launch)

    def record(self, fault: KernelFault | BuildFailure) -> None:
        if fault not in self._chip.faults:
            self._chip.faults.append(fault)

    def warn(self, warning: KernelFault) -> None:
        if _identity(warning) not in map(_identity, self._chip.warnings):
            self._chip.warnings.append(warning)

    def protected(self) -> Mapping[str, Span]:
        return {name: span for name, span in self._chip._protected.items() if span.alive}

    def benchmark(self, call: Callable[[], object]) -> float:
        return self._stopwatch.benchmark(call).microseconds / 1000 if self._estimates else 1.0

    def mark(self) -> Mark:
        return self._stopwatch.now

    def milliseconds_between(self, start: Mark, end: Mark) -> float:
        return self._stopwatch.between(start, end).microseconds / 1000 if self._estimates else 1.0


class _OpenBlocks(threading.local):
    chip: Chip | None = None


_innermost = _OpenBlocks()


def current_chip(device: torch.device | None = None) -> Chip | None:
    """The chip of this thread's innermost `emulate()` block, or None outside one.

    With a device, it is the chip that takes that device's tensors. Under `visible_gpu()` those are
    the ones on "cuda", from any thread that the block has started, and never the CPU's.
    """
    block = _host.current.block()
    if device is not None and block and block.visible:
        return cast(HostSide, block.device)._chip if device.type == "cuda" else None
    return _innermost.chip if device is None or device.type == "cpu" else None


def _identity(warning: KernelFault) -> tuple[str | None, ...]:
    return warning.kind, warning.kernel, warning.instruction or str(warning), warning.source


@contextmanager
def emulate(
    *,
    execute: bool = True,
    instruction_limit: int = DEFAULT_LIMIT,
    keep_going: bool = False,
    estimate: bool = False,
) -> Iterator[Chip]:
    """Within the block, Triton and `load_inline` kernels are built for gfx950 and run on the CPU.

    A kernel that misbehaves raises `KernelFault` from its launch, as does a wave that executes
    more than `instruction_limit` instructions. The default limit spares a loop that keeps reaching
    new memory. With `execute=False` kernels are only built.
    With `keep_going=True`, faults that the chip would survive are added to `chip.warnings` instead.
    With `estimate=True`, tuners run their candidates and see estimated times; otherwise all tie.
    """
    if estimate and not execute:
        raise ValueError(_NEEDS_EXECUTION)
    chip = Chip(execute, instruction_limit, keep_going)
    with opened(chip, HostSide(chip, estimate)):
        yield chip


@contextmanager
def opened(chip: Chip, side: HostSide) -> Iterator[None]:
    outer, _innermost.chip = _innermost.chip, chip
    try:
        with _host.attached(side):
            yield
    finally:
        _innermost.chip = outer
