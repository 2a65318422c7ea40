"""A virtual MI355X: builds gfx950 machine code, then runs, checks and counts it on the CPU."""

from ._chip import Chip, emulate
from ._fault import KernelFault
from ._launch import Launch, Traffic

__all__ = ["Chip", "KernelFault", "Launch", "Traffic", "emulate"]
