"""Runs the PTX of Hopper's bf16 kernels on the CPU, so that a machine with no GPU tests them too.

It finds wrong results, stray and misaligned accesses, deadlocks, races in shared memory, and many a
missing wait for a copy. It checks neither fences nor the order of accesses to global memory, and it
never sees what ptxas makes of the PTX.
"""

from . import arithmetic, collectives, copies, memory
from .machine import run

__all__ = ["arithmetic", "collectives", "copies", "memory", "run"]
