"""Packed math: two 16-bit items in a register, or two float32 in a pair, and the mixed FMA."""

from __future__ import annotations

from functools import partial

import numpy as np

from .._machine.selection import Array
from .._machine.steps import Unit
from .._machine.waves import Waves
from . import bits, floating
from .alu import TYPES, Function, clamp, field_writer, flushed, saturating, source, then, widening
from .decoder import Operands, Reader, Run, decodes
from .formats import to_f16


def _items(op: Operands, text: str, kind: str) -> tuple[Reader, Reader]:
    """Readers of an operand's low and high item, as unsigned bits."""
    if kind != "f32":
        read = op.dword(text, 2 if kind == "f16" else 4)
        low = then(read, lambda both: both.astype(np.uint16))
        return low, then(read, lambda both: (both >> 16).astype(np.uint16))
    if "." in text:  # a float literal fills only the low item
        return op.dword(text), op.dword("0")
    pair = op.dwords(text, 2)
    return then(pair, lambda both: both[0]), then(pair, lambda both: both[1])


def _packed(kind: str, arity: int, function: Function, op: Operands) -> Run:
    dtype = TYPES[kind]
    unsigned, sign = f"u{dtype.itemsize}", 1 << 8 * dtype.itemsize - 1
    target, *texts = op.expect(1 + arity)
    items = [_items(op, text, kind) for text in texts]

    def inputs(select: list[int], negate: list[int]) -> list[Reader]:
        chosen = [item[choice] for item, choice in zip(items, select, strict=False)]
        return [
            then(read, lambda bits: bits ^ sign) if negated else read
            for read, negated in zip(chosen, negate, strict=False)
        ]

    halves = (
        inputs(op.flags("op_sel"), op.flags("neg_lo")),
        inputs(op.flags("op_sel_hi", 1), op.flags("neg_hi")),
    )
    if op.modifier("clamp"):
        exact = function
        function = (lambda *v: clamp(exact(*v))) if dtype.kind == "f" else saturating(exact, dtype)
    write, saturate = op.target(target, 2 if kind == "f32" else 1), op.dword("fp16_ovfl")

    def result(waves: Waves, readers: list[Reader]) -> Array:
        values = [read(waves).view(dtype) for read in readers]
        if kind == "f16":
            return to_f16(function(*values), saturate(waves))
        if kind == "f32" and op.context.flushes:
            return flushed(waves, function(*[flushed(waves, it) for it in values])).view(unsigned)
        return function(*values).astype(dtype, copy=False).view(unsigned)

    def run(waves: Waves) -> None:
        low, high = (result(waves, readers) for readers in halves)
        if kind == "f32":
            write(waves, np.array([waves.spread(low), waves.spread(high)]))
        else:
            write(waves, high.astype(np.uint32) << 16 | low)

    return run


def _define(name: str, kind: str, arity: int, function: Function) -> None:
    decodes(Unit.VECTOR, f"v_pk_{name}")(partial(_packed, kind, arity, function))


for t in ("u16", "i16"):
    _define(f"add_{t}", t, 2, np.add)
    _define(f"sub_{t}", t, 2, np.subtract)
    _define(f"max_{t}", t, 2, np.maximum)
    _define(f"min_{t}", t, 2, np.minimum)
    _define(f"mad_{t}", t, 3, lambda a, b, c: a * b + c)
_define("mul_lo_u16", "u16", 2, np.multiply)
_define("lshlrev_b16", "u16", 2, lambda by, a: a << bits.amount(by, a))
_define("lshrrev_b16", "u16", 2, lambda by, a: a >> bits.amount(by, a))
_define("ashrrev_i16", "i16", 2, lambda by, a: a >> bits.amount(by, a))

for t in ("f16", "f32"):
    _define(f"add_{t}", t, 2, widening(np.add))
    _define(f"mul_{t}", t, 2, widening(np.multiply))
    _define(f"fma_{t}", t, 3, floating.MULTIPLY_ADDS[t])
_define("max_f16", "f16", 2, floating.maximum)
_define("min_f16", "f16", 2, floating.minimum)
_define("maximum3_f16", "f16", 3, floating.of_three(floating.nan_maximum))
_define("minimum3_f16", "f16", 3, floating.of_three(floating.nan_minimum))


@decodes(Unit.VECTOR, "v_pk_mov_b32")
def _move(op: Operands) -> Run:
    target, *texts = op.expect(3)
    op.modifier("op_sel_hi")
    select = op.flags("op_sel")
    readers = [_items(op, text, "f32")[select[index]] for index, text in enumerate(texts)]
    write = op.target(target, 2)
    return lambda waves: write(waves, np.array([waves.spread(read(waves)) for read in readers]))


@decodes(Unit.VECTOR, "v_fma_mix_f32", "v_fma_mixlo_f16", "v_fma_mixhi_f16")
def _mixed_multiply_add(op: Operands) -> Run:
    opcode = op.step.instruction.opcode
    target, *texts = op.expect(4)
    is_half = op.flags("op_sel_hi")
    op.modifier("op_sel")  # `source` reads it for the halves
    readers = [source(op, "f16" if is_half[i] else "f32", text, i) for i, text in enumerate(texts)]
    size = 4 if opcode.endswith("f32") else 2
    write = op.target(target) if size == 4 else field_writer(op, target, 16 * ("hi" in opcode), 16)
    clamps, saturate = op.modifier("clamp"), op.dword("fp16_ovfl")

    def run(waves: Waves) -> None:
        values = [read(waves) for read in readers]
        value = (floating.single_multiply_add if size == 4 else floating.odd_multiply_add)(*values)
        value = clamp(value) if clamps else value
        if size == 2:
            write(waves, to_f16(value, saturate(waves)))
        else:
            write(waves, (flushed(waves, value) if op.context.flushes else value).view(np.uint32))

    return run
