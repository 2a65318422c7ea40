"""The chip's clock, for kernels that read it. It counts instructions, and measures no time."""

from __future__ import annotations

CYCLES_PER_INSTRUCTION = 4
CYCLES_PER_TICK = 24  # of the real-time counter: 2,400 MHz over 100
_PATIENCE = 256


class Clock:
    """It never runs backwards, whichever wave reads it, in whichever launch."""

    def __init__(self) -> None:
        self.cycles = 0
        self.reads = 0

    def begin_batch(self) -> None:
        self.reads = 0

    def read(self) -> int:
        """Waves that keep reading are waiting for it, so it speeds up, or they would seem stuck."""
        self.reads += 1
        self.cycles += max(0, self.reads - _PATIENCE) ** 2
        return self.cycles
