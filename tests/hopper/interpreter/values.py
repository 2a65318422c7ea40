"""A register is a uint64 for each lane of a warp. These give it its type."""

import re

import numpy as np

LANE = np.arange(32)
EVERY = np.ones(32, bool)
UNWRITTEN = np.full(32, 0xDEADBEEFDEADBEEF, np.uint64)


def bits(kind):
    return 1 if kind == "pred" else int(re.search(r"\d+", kind)[0]) * (1 + kind.endswith("x2"))


def typed(register, kind):
    if kind == "f32":
        return register.astype(np.uint32).view(np.float32)
    spare = 64 - bits(kind)
    return (register << spare).view(np.int64 if kind[0] == "s" else np.uint64) >> spare


def untyped(values, kind):
    if kind == "f32":
        return values.astype(np.float32).view(np.uint32).astype(np.uint64)
    return values.astype(np.uint64) & 2 ** bits(kind) - 1


def halves(register):
    """Of a pair of bf16 values, the low one first."""
    return typed(register << 16, "f32"), typed(register & 0xFFFF0000, "f32")


def pair(low, high):
    def rounded(x):
        word = untyped(x, "f32")
        return np.where(np.isnan(x), 0x7FFF, word + 0x7FFF + (word >> 16 & 1) >> 16)

    return rounded(low) | rounded(high) << 16
