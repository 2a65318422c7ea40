"""What each process of a run does: open a chip for the rest of its life, and keep the journal."""

from __future__ import annotations

import atexit
import functools
import sys
from contextlib import ExitStack

from .._chip import DEFAULT_LIMIT, Chip, HostSide, opened
from .._fault import BuildFailure, KernelFault, NotEmulated
from .._host.visible_gpu import visible_gpu
from .._launch import Launch
from .._timing import Estimate, Work
from .journal import Journal
from .torch_limits import record_if_limit

_WHERE = ("kernel", "workgroup", "wave", "lane", "instruction", "source", "tensor")
_FACTS = ("kernel", "instructions", "vector_registers", "lds_bytes", "spills")


class _Journalled(HostSide):
    """The chip keeps no launches, since a suite of tests makes them without end."""

    def __init__(self, chip: Chip, journal: Journal) -> None:
        super().__init__(chip, estimates=True)  # so that timers call what they time
        self._journal = journal

    def _add(self, work: Work, launch: Launch | None = None) -> None:
        self._stopwatch.add(work)
        if launch:
            estimate = Estimate([work]).kernel_microseconds if self._journal.estimate else None
            facts = {name: getattr(launch, name) for name in _FACTS}
            timed = self._stopwatch.benchmarking
            self._journal.write("launch", timed=timed, estimated_us=estimate, **facts)

    def record(self, fault: KernelFault | BuildFailure) -> None:
        if fault not in self._chip.faults:
            self._chip.faults[:] = [fault]  # its traceback holds the program's tensors
            self._write("limit" if isinstance(fault, NotEmulated) else "fault", fault)

    def warn(self, warning: KernelFault) -> None:
        super().warn(warning)
        if warning in self._chip.warnings:
            self._write("warning", warning)

    def _write(self, event: str, fault: KernelFault | BuildFailure) -> None:
        where = {name: getattr(fault, name, None) for name in _WHERE}
        self._journal.write(event, kind=fault.kind, message=str(fault), **where)


@functools.cache
def join(journal: Journal) -> None:
    chip, until_exit = Chip(True, DEFAULT_LIMIT, journal.keep_going), ExitStack()
    until_exit.enter_context(opened(chip, _Journalled(chip, journal)))
    note_once = functools.cache(lambda: journal.write("uncompiled"))
    until_exit.enter_context(visible_gpu(on_eager=note_once))
    until_exit.callback(lambda: record_if_limit(getattr(sys, "last_value", None)))
    atexit.register(until_exit.close)
