"""The kernels for NVIDIA Hopper (H100, H200)."""

from .plans import candidates, variants
from .runtime import Cuda
from .schedules import schedule

__all__ = ["Cuda", "candidates", "schedule", "variants"]
