"""The instruction set, one module a family, after AMD's CDNA4 ISA guide."""

# Importing a family enters its opcodes in the decoder's table.
from . import (  # noqa: F401
    control,
    convert,
    cross_lane,
    floating,
    integer,
    lds,
    matrix,
    memory,
    narrow,
    packed,
    scalar,
    status,
)
from .decoder import Context, decode

__all__ = ["Context", "decode"]
