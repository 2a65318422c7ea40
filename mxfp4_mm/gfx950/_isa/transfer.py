"""What all memory instructions share: how bytes enter and leave registers, and the atomics."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._machine.selection import Array, last_axis_of
from .._machine.waves import Waves
from . import floating
from .alu import Function, then
from .decoder import Operands, Reader, Writer
from .formats import from_bf16, to_bf16

Atomic = tuple[type, Function]
"""The type in memory, and the new value as a function of the old one and the operands."""


def _add_bf16_pairs(old: Array, value: Array) -> Array:
    low = to_bf16(from_bf16(old) + from_bf16(value))
    return low | to_bf16(from_bf16(old >> 16) + from_bf16(value >> 16)) << 16


def _add_f16_pairs(old: Array, value: Array) -> Array:
    return (old.view(np.float16) + value.view(np.float16)).view(np.uint32)


def integer_atomics(unsigned: type, signed: type) -> dict[str, Atomic]:
    return {
        "swap": (unsigned, lambda old, value: value),
        "cmpswap": (unsigned, lambda old, value, expected: np.where(old == expected, value, old)),
        "add": (unsigned, np.add),
        "sub": (unsigned, np.subtract),
        "umin": (unsigned, np.minimum),
        "umax": (unsigned, np.maximum),
        "smin": (signed, np.minimum),
        "smax": (signed, np.maximum),
        "and": (unsigned, np.bitwise_and),
        "or": (unsigned, np.bitwise_or),
        "xor": (unsigned, np.bitwise_xor),
        "inc": (unsigned, lambda old, limit: np.where(old >= limit, 0, old + 1)),
        "dec": (unsigned, lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1)),
    }


FLOAT_ATOMICS: dict[str, Atomic] = {
    "add_f32": (np.float32, np.add),
    "add_f64": (np.float64, np.add),
    "min_f64": (np.float64, floating.minimum),
    "max_f64": (np.float64, floating.maximum),
    "pk_add_f16": (np.uint32, _add_f16_pairs),
    "pk_add_bf16": (np.uint32, _add_bf16_pairs),
}


def loaded(op: Operands, text: str, size: int, signed: bool = False, half: str = "") -> Writer:
    """Writes bytes, [waves, lanes, size], to registers. `half` is "d16", "d16_hi" or nothing."""
    write = op.target(text, -(-size // 4))
    if size >= 4:
        return lambda waves, data: write(waves, data.view(np.uint32).transpose(2, 0, 1))
    dtype = f"{'i' if signed else 'u'}{size}"
    # With ECC, which an MI355X always has, a load to one half of a register zeroes the other.
    kept, shift = (0xFFFF, 16 * half.endswith("hi")) if half else (0xFFFFFFFF, 0)
    return lambda waves, data: write(
        waves, (data.view(dtype)[..., 0].astype(np.uint32) & kept) << shift
    )


def stored(op: Operands, text: str, size: int, half: str = "") -> Reader:
    """Reads registers as bytes, [waves, lanes, size]."""
    read = op.dwords(text, -(-size // 4))
    start = 2 * half.endswith("hi")
    by_lane = then(read, lambda words: last_axis_of(words).view(np.uint8))
    return then(by_lane, lambda data: np.ascontiguousarray(data[..., start : start + size]))


def atomic(
    op: Operands, kind: Atomic, values: Reader, target: str | None, perform: Callable[..., Array]
) -> Callable[[Waves], None]:
    """`perform(waves, function, operands)` updates memory and returns the old values."""
    dtype, function = kind
    write = loaded(op, target, np.dtype(dtype).itemsize) if target else None

    def run(waves: Waves) -> None:
        old = perform(waves, function, values(waves).view(dtype))
        if write:
            write(waves, old[..., None].view(np.uint8))

    return run
