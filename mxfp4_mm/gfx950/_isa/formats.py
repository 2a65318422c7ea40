"""The narrow float formats: fp16, bf16, and OCP's FP8, BF8, FP6, BF6, FP4 and E8M0."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._machine.selection import Array, is_small

SCALES = np.append(np.exp2(np.arange(255) - 127.0), np.nan)
"""What each E8M0 byte means."""


def scale_of(bits: Array) -> Array:
    """The scale in a float32's exponent field."""
    return SCALES.take(bits >> 23 & 0xFF)


def from_bf16(bits: Array) -> Array:
    return (bits.astype(np.uint32, copy=False) << 16).view(np.float32)


def to_bf16(value: Array) -> Array:
    bits = value.astype(np.float32, copy=False).view(np.uint32)
    rounded = bits + 0x7FFF + (bits >> 16 & 1) >> 16
    return np.where(nan, bits >> 16 | 0x40, rounded) if (nan := np.isnan(value)).any() else rounded


def widened(value: Array) -> Array:
    """A float16 as float32, in which NumPy is quicker and an overflow of float16 still shows."""
    if value.dtype != np.float16:
        return value
    if not is_small(value):  # NumPy's own conversion is slow
        bits = np.left_shift(value.view(np.int16), 13, dtype=np.int32) & ~0x70000000
        result = bits.view(np.float32) * 2.0 ** (127 - 15)
        if max(-result.min(), result.max()) < 2.0**16:  # no infinity or NaN
            return result
    return value.astype(np.float32)


def to_f16(value: Array, saturate: Array | None = None) -> Array:
    """The bits, as uint32. Where `saturate` is set, no finite value becomes infinite."""
    if saturate is not None:
        value = saturated(value, np.float16, saturate)
    if value.dtype != np.float32 or is_small(value) or np.isnan(value.max()):
        return value.astype(np.float16).view(np.uint16).astype(np.uint32)
    # NumPy is slow here too. Adding 2^13 times the value's power of two leaves 11 of its bits.
    size = np.minimum(abs(value), 2.0**16)
    power = np.maximum(size.view(np.uint32) & 0x7F800000, 127 - 14 << 23) + (13 << 23)
    significand = (size + power.view(np.float32)).view(np.uint32) - power
    return significand + (power - (127 - 1 << 23) >> 13) | value.view(np.uint32) >> 16 & 0x8000


def saturated(value: Array, dtype: type, saturate: Array) -> Array:
    """What the mode FP16_OVFL makes of a result that is still in a wider type than `dtype`."""
    if not saturate.any():
        return value
    limits = np.iinfo(np.int32) if dtype is np.int32 else np.finfo(dtype)
    clipped = value.clip(float(limits.min), float(limits.max))
    return np.where((saturate != 0) & np.isfinite(value), clipped, value)


def split_fields(words: Array, width: int, count: int = 0) -> Array:
    """[registers, ...] as [fields, ...], from the lowest bit on. A field may span two registers."""
    fields = np.empty((count or 32 * len(words) // width, *words.shape[1:]), np.uint32)
    for index, field in enumerate(fields):
        register, bit = divmod(index * width, 32)
        np.right_shift(words[register], bit, out=field)
        if bit + width > 32:
            field |= words[register + 1] << 32 - bit
    fields &= (1 << width) - 1
    return fields


def join_fields(fields: Array, width: int) -> Array:
    """The reverse of `split_fields`."""
    words = np.zeros((-(-len(fields) * width // 32), *fields.shape[1:]), np.uint32)
    for index, field in enumerate(fields):
        register, bit = divmod(index * width, 32)
        words[register] |= field << bit
        if bit + width > 32:
            words[register + 1] |= field >> 32 - bit
    return words


@dataclass(frozen=True)
class Minifloat:
    exponent_bits: int
    mantissa_bits: int
    largest: int
    """The code of the largest finite value."""
    overflow: int
    """The code of anything larger."""
    nan: int

    @property
    def width(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def infinity(self) -> int:
        """Its code, or -1 for none."""
        return self.overflow if self.largest < self.overflow != self.nan else -1

    @cached_property
    def values(self) -> Array:
        """By code."""
        code = np.arange(1 << self.width - 1)
        exponent, mantissa = np.divmod(code, 1 << self.mantissa_bits)
        significand = mantissa / (1 << self.mantissa_bits) + (exponent > 0)
        size = np.ldexp(significand, np.maximum(exponent, 1) - self.bias)
        size[code > self.largest] = np.nan
        size[code == self.infinity] = np.inf
        return np.concatenate([size, -size])

    def encode(
        self, value: Array, saturate: Array | bool = False, noise: Array | None = None
    ) -> Array:
        """The nearest code to each float64, ties to even.

        With `noise` the rounding is stochastic: its 32 bits are a fraction of the step between
        two codes, which is added to the magnitude before that is cut off.
        """
        size = abs(value)
        exponent = np.maximum((size.view(np.int64) >> 52) - 1023, 1 - self.bias)
        steps = size * (1023 + self.mantissa_bits - exponent << 52).view(np.float64)
        steps = np.rint(steps) if noise is None else np.floor(steps + noise / 2**32)
        code = steps + (exponent + self.bias - 1 << self.mantissa_bits)
        overflow = np.where(saturate, self.largest, self.overflow)
        code = np.where(code <= self.largest, code, overflow).astype(np.uint32)
        signed = code | np.signbit(value).astype(np.uint32) << self.width - 1
        return np.where(np.isnan(value), np.uint32(self.nan), signed)


MINIFLOATS = {
    "fp4": Minifloat(2, 1, largest=7, overflow=7, nan=7),
    "fp6": Minifloat(2, 3, largest=0x1F, overflow=0x1F, nan=0x1F),
    "bf6": Minifloat(3, 2, largest=0x1F, overflow=0x1F, nan=0x1F),
    "fp8": Minifloat(4, 3, largest=0x7E, overflow=0x7F, nan=0x7F),
    "bf8": Minifloat(5, 2, largest=0x7B, overflow=0x7C, nan=0x7E),
}
HALVES = {
    "f16": Minifloat(5, 10, largest=0x7BFF, overflow=0x7C00, nan=0x7E00),
    "bf16": Minifloat(8, 7, largest=0x7F7F, overflow=0x7F80, nan=0x7FC0),
}
WIDTHS = {"f64": 64, "f32": 32, "i8": 8} | {
    name: it.width for name, it in (MINIFLOATS | HALVES).items()
}


def values_in(kind: str, words: Array) -> Array:
    """The numbers in some registers, [registers, ...], as [items, ...]."""
    if kind == "f64":
        return (words[1::2].astype(np.uint64) << 32 | words[::2]).view(np.float64)
    if kind == "f32":
        return words.view(np.float32)
    fields = split_fields(words, WIDTHS[kind])
    if kind in MINIFLOATS:
        return MINIFLOATS[kind].values.take(fields)
    if kind == "f16":
        return widened(fields.astype(np.uint16).view(np.float16))
    return fields.astype(np.int8) if kind == "i8" else from_bf16(fields)


def words_of(kind: str, values: Array) -> Array:
    """The reverse of `values_in`, for a float of 16 bits or more. It rounds to nearest-even."""
    if kind in HALVES:
        return join_fields(to_f16(values) if kind == "f16" else to_bf16(values), 16)
    if kind == "f32":
        return values.astype(np.float32).view(np.uint32)
    bits = values.view(np.uint64)
    return np.stack([bits, bits >> 32], axis=1).astype(np.uint32).reshape(-1, *bits.shape[1:])
