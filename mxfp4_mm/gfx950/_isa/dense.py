"""Hands a dense matrix product to `csrc/dense.cpp`, which is several times faster than NumPy."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__

from .._fault import NotEmulated, Violation
from .._machine.selection import Array
from .._native import load_library
from .formats import HALVES, MINIFLOATS, SCALES, WIDTHS

_SOURCE = Path(__file__).with_name("csrc") / "dense.cpp"
_FORMATS = {"i8": (8, 0, 0, 0, 0), "f32": (32, 23, 127, 0, 0)} | {
    name: (it.width, it.mantissa_bits, it.bias, it.largest, it.infinity)
    for name, it in (MINIFLOATS | HALVES).items()
}
_HOST_FLAGS = {"AVX2": "-mavx2", "FMA3": "-mfma", "AVX512F": "-mavx512f"}


class Factor(NamedTuple):
    """Arrays are uint32, as [registers, waves, lanes], and a wave's lanes lie side by side."""

    kind: str
    codes: Array
    halves: int = 1
    """The parts of k, in each of which a lane has a stretch."""
    scales: Array | None = None
    """Each group of lanes has the scale bytes of 32 consecutive k."""


def dense_product(
    size: int, factors: list[Factor], addend: Array, result: Array, saturates: Array
) -> None:
    """The addend may have one register or one wave, which then stands for all."""
    kind, codes, _, _ = factors[0]
    fields = [result.shape[1], size, 32 * len(codes) // WIDTHS[kind], kind == "i8"]
    for kind, codes, halves, scales in factors:
        fields += *_registers(codes), *_FORMATS[kind], halves
        fields += (0, 0, 0) if scales is None else _registers(scales)
    fields += *_registers(addend), *_registers(result), *_registers(saturates[None])
    _function()(struct.pack(f"{len(fields) + 1}q", *fields, SCALES.ctypes.data))


def _registers(array: Array) -> tuple[int, int, int]:
    (registers, waves, lanes), steps = array.shape, array.strides
    assert array.itemsize == 4 and (lanes == 1 or steps[2] == 4)
    return array.ctypes.data, steps[0] // 4 * (registers > 1), steps[1] // 4 * (waves > 1)


@cache
def _function() -> Callable[[bytes], None]:
    # Each product is exact in float64, so fusing it with the sum changes no result.
    flags = ["-fno-builtin", "-fno-strict-aliasing", "-Wno-psabi"]
    flags += [flag for feature, flag in _HOST_FLAGS.items() if __cpu_features__.get(feature)]
    try:
        library = load_library("dense", {_SOURCE.name: _SOURCE.read_text(encoding="utf-8")}, flags)
    except (OSError, RuntimeError) as error:  # no fault of the kernel's
        raise Violation(NotEmulated.kind, f"the matrix unit cannot be built: {error}") from error
    library.dense_product.restype = None
    return library.dense_product
