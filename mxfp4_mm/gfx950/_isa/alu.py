"""Makes instructions of plain functions: typed operands, modifiers, SDWA and DPP, written once.

A signature such as "u32 mask <- u32 u32" gives the types of the results and of the sources, in
the order of the operands. "mask" is a bit for each lane, in two scalar registers. "u32@scc" is
an operand that the assembly leaves out, and "f32@0" one that repeats operand 0.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from .._fault import unsupported
from .._machine.selection import LANE, Array
from .._machine.steps import DENORMALS, VECTOR, Unit
from .._machine.waves import Waves, lanes_of, mask_of
from .decoder import Operands, Reader, Run, Writer, decodes
from .formats import to_f16, widened

Function = Callable[..., Any]

TYPES: dict[str, np.dtype] = {
    f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "uif" for bits in (16, 32, 64)
}
_TINY = np.finfo(np.float32).tiny
_UNSIGNED = {2: np.uint16, 4: np.uint32, 8: np.uint64}
_DECORATED = re.compile(r"(-(?=[a-z|])|neg\()?(\||abs\()?(sext\()?([^|()]+)[|)]*")
_FIELDS = {  # SDWA's selections, as (shift, width)
    **{f"BYTE_{index}": (8 * index, 8) for index in range(4)},
    **{"WORD_0": (0, 16), "WORD_1": (16, 16), "DWORD": (0, 32)},
}
_ROW, _IN_ROW = LANE & ~15, LANE & 15
_DPP: dict[str, Callable[[Any], Array]] = {  # the lane that each lane reads, or -1 for none
    "quad_perm": lambda order: (LANE & ~3) + np.array(order)[LANE & 3],
    "row_shl": lambda by: np.where(_IN_ROW + by < 16, LANE + by, -1),
    "row_shr": lambda by: np.where(by <= _IN_ROW, LANE - by, -1),
    "row_ror": lambda by: _ROW + (LANE - by) % 16,
    "wave_shl": lambda _: np.where(LANE < 63, LANE + 1, -1),
    "wave_shr": lambda _: LANE - 1,
    "wave_rol": lambda _: (LANE + 1) % 64,
    "wave_ror": lambda _: (LANE - 1) % 64,
    "row_mirror": lambda _: LANE ^ 15,
    "row_half_mirror": lambda _: LANE ^ 7,
    "row_bcast": lambda lane: _ROW - 1 if lane == 15 else np.where(LANE > 31, 31, -1),
    "row_newbcast": lambda lane: _ROW + lane,
}


def define(opcodes: str, signature: str, function: Function, *, saturates: bool = False) -> None:
    """`saturates` allows `clamp` on an integer result: `function` must then work on int64 too."""
    for opcode in opcodes.split():
        unit = Unit.SCALAR if opcode.startswith("s_") else Unit.VECTOR
        decodes(unit, opcode)(lambda op: operation(op, signature, function, saturates))


def define_dot(opcode: str, signature: str, function: Function) -> None:
    """The checks must be able to tell a dot product's factors from its sum."""

    @decodes(Unit.VECTOR, opcode)
    def _dot(op: Operands) -> Run:
        run = operation(op, signature, function)
        op.step.factors = op.registers(op.texts[1]) | op.registers(op.texts[2])
        return run


def operation(op: Operands, signature: str, function: Function, saturates: bool = False) -> Run:
    results, sources = (side.split() for side in signature.split("<-"))
    explicit = iter(op.expect(sum("@" not in kind for kind in results + sources)))

    def operand(kind: str) -> tuple[str, str]:
        kind, _, implied = kind.partition("@")
        return kind, op.texts[int(implied)] if implied.isdigit() else implied or next(explicit)

    outputs, inputs = list(map(operand, results)), list(map(operand, sources))
    shuffle = _dpp_lanes(op)
    readers = [
        source(op, kind, text, index, shuffle if index == 0 else None)
        for index, (kind, text) in enumerate(inputs)
    ]
    if shuffle is not None:
        op.step.crosses_lanes = op.step.reads >> VECTOR << VECTOR
    if saturates and op.modifier("clamp"):
        function = saturating(function, TYPES[outputs[0][0]])
    # Of the 16-bit instructions, those with three sources keep the other half of their result.
    keeps_half = len(inputs) == 3 or op.step.instruction.opcode in ("v_add_i16", "v_sub_i16")
    writers = [_result(op, kind, text, len(inputs), keeps_half) for kind, text in outputs]
    run = _call(function, readers, writers)
    return run if shuffle is None else _dpp_masked(op, run, shuffle)


def widening(function: Function) -> Function:
    """For a sum or a product, which rounds to the same float16 by way of float32."""
    return lambda *values: function(*map(widened, values))


def saturating(function: Function, dtype: np.dtype) -> Function:
    limits = np.iinfo(dtype)
    return lambda *values: np.clip(
        function(*(value.astype(np.int64) for value in values)), limits.min, limits.max
    )


def _call(function: Function, readers: list[Reader], writers: list[Writer]) -> Run:
    if len(writers) == 1:
        (write,) = writers
        return lambda waves: write(waves, function(*[read(waves) for read in readers]))

    def run(waves: Waves) -> None:
        # A result may be a view of a register that another result overwrites.
        values = [value.copy() for value in function(*[read(waves) for read in readers])]
        for write, value in zip(writers, values, strict=True):
            write(waves, value)

    return run


def then(read: Reader, change: Function) -> Reader:
    return lambda waves: change(read(waves))


def _before(change: Function, write: Writer) -> Writer:
    return lambda waves, value: write(waves, change(value))


def _flushes(op: Operands, kind: str) -> bool:
    return kind == "f32" and op.context.flushes


def flush_denormals(value: Array) -> Array:
    is_tiny = abs(value) < _TINY
    return np.where(is_tiny, value * np.float32(0), value) if is_tiny.any() else value


def flushed(waves: Waves, value: Array) -> Array:
    """For a kernel that starts out flushing float32 denormals."""
    return np.where(waves.scalar[DENORMALS, waves.rows], value, flush_denormals(value))


def source(op: Operands, kind: str, text: str, index: int, shuffle: Array | None = None) -> Reader:
    if kind == "mask":
        op.step.carry = op.registers(text)
        return then(op.dwords(text, 2), lanes_of)
    if not (decorated := _DECORATED.fullmatch(text)):
        raise unsupported(f"the operand {text}")
    negate, absolute, extend, text = decorated.groups()
    dtype = TYPES[kind]
    size = dtype.itemsize
    if size == 8:
        read = op.qword(text)
        if kind == "f64" and text.startswith("0x") and len(text) <= 10:
            read = then(read, lambda bits: bits << 32)  # a literal is a double's upper half
    else:
        read = op.dword(text, size if dtype.kind == "f" else 4, f"SRC{index}")
    if shuffle is not None:
        read = _dpp_source(read, shuffle)
    shift, width = _FIELDS[op.modifier(f"src{index}_sel", "DWORD")]
    if size == 2 and op.flags("op_sel")[index]:
        shift, width = _FIELDS["WORD_1"]
    if extend and width < 32:
        up, down = 32 - shift - width, 32 - width
        read = then(read, lambda bits: ((bits << up).view(np.int32) >> down).view(np.uint32))
    elif width < 32:
        read = then(read, lambda bits: bits >> shift & (1 << width) - 1)
    if size == 2:
        read = then(read, lambda bits: bits.astype(np.uint16))
    sign = 1 << 8 * size - 1
    if absolute:
        read = then(read, lambda bits: bits & sign - 1)
    if negate:
        read = then(read, lambda bits: bits ^ sign)
    if dtype.kind != "u":
        read = then(read, lambda bits: bits.view(dtype))
    return (lambda waves: flushed(waves, read(waves))) if _flushes(op, kind) else read


def _result(op: Operands, kind: str, text: str, sources: int, keeps_half: bool) -> Writer:
    if kind == "mask":
        write_mask = op.target(text, 2)
        return lambda waves, lanes: write_mask(waves, mask_of(waves.only_active(lanes)))
    dtype = TYPES[kind]
    size = dtype.itemsize
    if size == 8:
        write = _before(lambda bits: np.array([bits, bits >> 32], np.uint32), op.target(text, 2))
    else:
        write = op.target(text)
        shift, width = _FIELDS[op.modifier("dst_sel", "DWORD")]
        unused = op.modifier("dst_unused", "UNUSED_PRESERVE")
        if size == 2 and keeps_half:
            shift, width = 16 * op.flags("op_sel")[sources], 16
        if width < 32:
            write = field_writer(op, text, shift, width, unused)
            op.step.moves_result |= op.modifier("dst_sel", "DWORD") != "DWORD"
    if kind == "f16":
        write = _rounding_to_f16(write, op.dword("fp16_ovfl"))
    elif kind != "u32":
        write = _before(lambda value: value.astype(dtype, copy=False).view(_UNSIGNED[size]), write)
    if _flushes(op, kind):
        write = _flushing(write)
    if dtype.kind == "f":
        if op.modifier("clamp"):
            write = _before(clamp, write)
        if (factor := op.number("mul", 1) / op.number("div", 1)) != 1:
            write = _before(lambda value: widened(value) * factor, write)
    return write


def _rounding_to_f16(write: Writer, saturate: Reader) -> Writer:
    return lambda waves, value: write(waves, to_f16(value, saturate(waves)))


def _flushing(write: Writer) -> Writer:
    return lambda waves, value: write(waves, flushed(waves, value))


def clamp(value: Array) -> Array:
    return np.where(value > 0, np.minimum(value, 1), 0).astype(value.dtype)


def field_writer(
    op: Operands, text: str, shift: int, width: int, unused: str = "UNUSED_PRESERVE"
) -> Writer:
    """Writes a byte or half of a register."""
    op.step.moves_result = shift > 0
    write, field = op.target(text), (1 << width) - 1
    if unused == "UNUSED_SEXT":
        return _before(
            lambda bits: (bits.astype(np.int32) << 32 - width >> 32 - width) << shift,
            _before(lambda bits: bits.view(np.uint32), write),
        )
    if unused == "UNUSED_PAD":
        return _before(lambda bits: (bits.astype(np.uint32) & field) << shift, write)
    old, kept = op.dword(text), 0xFFFFFFFF ^ field << shift
    return lambda waves, bits: write(
        waves, old(waves) & kept | (bits.astype(np.uint32, copy=False) & field) << shift
    )


def _dpp_lanes(op: Operands) -> Array | None:
    for name in _DPP.keys() & op.unread.keys():
        return _DPP[name](op.flags(name) if name == "quad_perm" else op.number(name))
    return None


def _dpp_valid(waves: Waves, shuffle: Array) -> Array:
    return shuffle >= 0 if waves.active is None else (shuffle >= 0) & waves.active[:, shuffle]


def _dpp_source(read: Reader, shuffle: Array) -> Reader:
    return lambda waves: waves.spread(read(waves)).take(shuffle, 1) * _dpp_valid(waves, shuffle)


def _dpp_masked(op: Operands, run: Run, shuffle: Array) -> Run:
    """Undoes the write in the lanes that DPP's masks, or the lack of a source, switch off."""
    rows, banks = op.number("row_mask", 15), op.number("bank_mask", 15)
    enabled = (rows >> (LANE >> 4) & banks >> (LANE >> 2 & 3) & 1).astype(bool)
    zero_fills = bool(op.modifier("bound_ctrl"))  # older assemblers spell it bound_ctrl:0
    reads = op.step.reads
    old, write = op.dword(op.texts[0]), op.target(op.texts[0])
    op.step.reads = reads

    def masked(waves: Waves) -> None:
        written = enabled if zero_fills else enabled & _dpp_valid(waves, shuffle)
        if written.all():
            run(waves)
        else:
            before = old(waves).copy()
            run(waves)
            write(waves, np.where(written, old(waves), before))

    return masked
