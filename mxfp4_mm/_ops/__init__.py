"""The torch operators: their argument checks, their gradients, and their shapes under compile."""

from mxfp4_mm._backends.call import Gate

from .dense import gemm
from .grouped import grouped_gemm
from .mixture import experts
from .mixture_steps import Projection

__all__ = ["Gate", "Projection", "experts", "gemm", "grouped_gemm"]
