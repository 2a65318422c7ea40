"""The chip as host code sees it: Triton's driver, the HIP runtime and torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol

from ._dispatch import Dispatch
from ._fault import BuildFailure, KernelFault
from ._span import Span
from ._timing import Mark


class Device(Protocol):
    def submit(self, dispatch: Dispatch) -> None:
        """Runs a kernel to its end. A fault is raised, and is for the caller to record."""

    def submit_operation(self, name: str, bytes_read: int, bytes_written: int) -> None:
        """Notes work that the chip would launch but the CPU has done, such as torch's own."""

    def record(self, fault: KernelFault | BuildFailure) -> None:
        """Adds to `chip.faults`, unless that very object is there. Raising is up to the caller."""

    def warn(self, warning: KernelFault) -> None:
        """Adds to `chip.warnings`, unless one like it is there."""

    def protected(self) -> Mapping[str, Span]:
        """The living tensors that nothing may write, by name."""

    def benchmark(self, call: Callable[[], object]) -> float:
        """The milliseconds that a tuner should see. Without estimates all calls tie, unrun."""

    def mark(self) -> Mark:
        """The point that the chip's work has reached."""

    def milliseconds_between(self, start: Mark, end: Mark) -> float:
        """What a pair of events should read. Without estimates it is the same for every pair."""
