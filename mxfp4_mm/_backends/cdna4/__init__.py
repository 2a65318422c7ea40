"""The kernels for AMD's gfx950 (MI350X, MI355X)."""

from .plans import candidates, variants
from .runtime import EmulatedHip, Hip
from .schedules import schedule

__all__ = ["EmulatedHip", "Hip", "candidates", "schedule", "variants"]
