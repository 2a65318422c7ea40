"""Scalar, global, buffer and scratch memory instructions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import attrgetter

import numpy as np

from .._fault import unsupported
from .._machine.selection import LANE, Array
from .._machine.steps import Unit
from .._machine.waves import Waves
from .decoder import Operands, Run, decodes
from .transfer import FLOAT_ATOMICS, Atomic, atomic, integer_atomics, loaded, stored

Addressing = Callable[[Waves], tuple[Array, Array]]
"""Each lane's address, and how many bytes it moves: none if inactive, fewer if out of range."""

_DWORDS = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_SWIZZLED, _ADDS_LANE = 1 << 31, 1 << 23  # in a buffer descriptor's second and fourth word
# Triton makes buffer accesses of plain pointers, with this size, and moves masked lanes to 2^31.
_NO_RANGE, _NEGATIVE = 2**31 - 2, 3 << 30


def _lengths(waves: Waves, size: int) -> Array:
    return waves.only_active(np.full((1, 1), size, np.int8))


def _global(op: Operands, texts: list[str], size: int) -> Addressing:
    offset = op.number("offset")
    if texts[1:] in ([], ["off"]):
        base, index = op.qword(texts[0]), op.dword("0")
    else:
        base, index = op.qword(texts[1]), op.dword(texts[0])
    return lambda waves: (base(waves).view(np.int64) + offset + index(waves), _lengths(waves, size))


def _scratch(op: Operands, texts: list[str], size: int) -> Addressing:
    offset = op.number("offset")
    first, second = (op.dword("0" if text == "off" else text) for text in texts)
    return lambda waves: (
        waves.spread((first(waves) + second(waves)).view(np.int32).astype(np.int64) + offset),
        _lengths(waves, size),
    )


def _buffer(op: Operands, texts: list[str], size: int) -> Addressing:
    has_index, has_offset = op.number("idxen"), op.number("offen")
    per_lane = op.dwords(texts[0] if has_index or has_offset else "0", has_index + has_offset)
    descriptor, wave_offset = op.dwords(texts[1], 4), op.dword(texts[2])
    immediate, unit = op.number("offset"), min(size, 4)

    def addressing(waves: Waves) -> tuple[Array, Array]:
        low, high, records, flags = descriptor(waves).astype(np.int64)
        if (high & _SWIZZLED | flags & _ADDS_LANE).any():
            raise unsupported("swizzled buffers, or those that add the lane's number")
        base = (high & 0xFFFF) << 32 | low
        registers, lengths = per_lane(waves), _lengths(waves, size)
        offset = wave_offset(waves).astype(np.int64) + immediate
        offset = offset + registers[-1] if has_offset else waves.spread(offset)
        if has_index:
            offset = offset + registers[0] * (high >> 16 & 0x3FFF)
            lengths = lengths * (registers[0] < records)
        elif offset.max() + size > records.min():
            if has_offset:
                negative = (records == _NO_RANGE) & (registers[-1] >= _NEGATIVE) & (lengths > 0)
                if negative.any():
                    waves.memory.report_dropped(op.step, base, registers[-1].view("i4"), negative)
            # The guide leaves the scalar offset out of this check, but the chip does not.
            lengths = np.minimum(lengths, np.maximum(records - offset & -unit, 0)).astype(np.int8)
        return base + offset, lengths

    return addressing


_ADDRESSING = {"global": _global, "flat": _global, "scratch": _scratch, "buffer": _buffer}
_MEMORY = {
    **dict.fromkeys(("global", "buffer"), attrgetter("memory")),
    **{name: attrgetter(name) for name in ("flat", "scratch")},
}


def _addressing(space: str, op: Operands, texts: list[str], size: int) -> Addressing:
    for cache_policy in ("sc0", "sc1", "nt"):
        op.modifier(cache_policy)
    return _ADDRESSING[space](op, texts, size)


def _data_and_address(space: str, texts: list[str]) -> tuple[str, list[str]]:
    """Buffer instructions name the data first, and the others second."""
    return (texts[0], texts[1:]) if space == "buffer" else (texts[1], [texts[0], *texts[2:]])


def _load(space: str, size: int, signed: bool, half: str, op: Operands) -> Run:
    if op.modifier("lds"):
        return _load_to_lds(space, size, signed, op)
    addressing = _addressing(space, op, op.texts[1:], size)
    write = loaded(op, op.texts[0], size, signed, half)
    op.step.loads = space != "scratch"

    def run(waves: Waves) -> None:
        write(waves, _MEMORY[space](waves).load(waves, op.step, *addressing(waves), size))

    return run


def _load_to_lds(space: str, size: int, signed: bool, op: Operands) -> Run:
    addressing = _addressing(space, op, op.texts, size)
    base = op.dword("m0")
    offsets = op.number("offset") + LANE * (16 if size > 4 else 4)
    op.step.loads = op.step.to_lds = op.step.addresses_by_m0 = True

    def run(waves: Waves) -> None:
        data = waves.memory.load(waves, op.step, *addressing(waves), size)
        if size < 4:
            data = data.view(f"{'i' if signed else 'u'}{size}").astype(np.uint32).view(np.uint8)
        addresses = ((base(waves) & 0x3FFFF) + offsets).astype(np.uint32)
        waves.lds.write(waves, op.step, addresses[:, None], data[:, None])

    return run


def _note_wide_data(space: str, op: Operands, text: str, texts: list[str], size: int) -> None:
    if size > 8:
        op.step.stored, op.step.stored_for = op.registers(text), 2
        if space == "buffer" and op.registers(texts[2]):
            # With an offset in an SGPR the guide asks for none, but llvm-project 197267 measured
            # one. The first register was safe there, and one of AMD's kernels overwrites it.
            op.step.stored, op.step.stored_for = op.step.stored & op.step.stored - 1, 1


def _store(space: str, size: int, half: str, op: Operands) -> Run:
    text, texts = _data_and_address(space, op.texts)
    addressing, data = _addressing(space, op, texts, size), stored(op, text, size, half)
    _note_wide_data(space, op, text, texts, size)

    def run(waves: Waves) -> None:
        _MEMORY[space](waves).store(waves, op.step, *addressing(waves), data(waves))

    return run


def _atomic(space: str, kind: Atomic, compares: bool, op: Operands) -> Run:
    size = np.dtype(kind[0]).itemsize
    returns = op.step.loads = bool(op.modifier("sc0"))
    text, texts = _data_and_address(space, op.texts[returns and space != "buffer" :])
    target = op.texts[0] if returns else None
    if returns and compares and space == "buffer":  # the old value replaces the new one alone
        first = int(text[2:].split(":")[0])
        target = f"{text[0]}[{first}:{first + size // 4 - 1}]"
    addressing = _addressing(space, op, texts, size)
    _note_wide_data(space, op, text, texts, size * (1 + compares))
    return atomic(
        op,
        kind,
        stored(op, text, size * (1 + compares)),
        target,
        lambda waves, *rest: _MEMORY[space](waves).update(
            waves, op.step, *addressing(waves), *rest
        ),
    )


@decodes(Unit.VECTOR_MEMORY, "buffer_wbl2", "buffer_inv")
def _cache_control(op: Operands) -> Run:
    op.modifier("sc0"), op.modifier("sc1")
    return lambda waves: waves.control_caches(op.step)


_SCALAR_WIDTHS = ("dword", *(f"dwordx{n}" for n in (2, 4, 8, 16)))


@decodes(Unit.SCALAR_MEMORY, *(f"s_load_{width}" for width in _SCALAR_WIDTHS))
@decodes(Unit.SCALAR_MEMORY, *(f"s_buffer_load_{width}" for width in _SCALAR_WIDTHS))
def _scalar_load(op: Operands) -> Run:
    target, base_text, offset_text = op.expect(3)
    opcode = op.step.instruction.opcode
    size, is_buffer = 4 * int(opcode.partition("x")[2] or 1), "buffer" in opcode
    source = op.dwords(base_text, 4 if is_buffer else 2)
    read_offset, immediate = op.dword(offset_text), op.number("offset")
    signed = np.uint32 if op.registers(offset_text) else np.int32
    write = loaded(op, target, size)
    op.modifier("glc")

    def run(waves: Waves) -> None:
        low, high, *rest = source(waves).astype(np.int64)
        offset = read_offset(waves).view(signed).astype(np.int64) + immediate
        lengths = np.full(low.shape, size, np.int8)
        if is_buffer:
            if (high >> 16).any():
                raise unsupported("scalar loads from a buffer with a stride")
            lengths = np.clip(rest[0] - (offset & ~3) & ~3, 0, size).astype(np.int8)
        address = (high << 32 | low) + offset & ~3
        write(waves, waves.memory.load(waves, op.step, address, lengths, size))

    return run


atomics = {
    **integer_atomics(np.uint32, np.int32),
    **{f"{name}_x2": kind for name, kind in integer_atomics(np.uint64, np.int64).items()},
    **FLOAT_ATOMICS,
}
for space in _ADDRESSING:
    forms = {}
    for name, size in _DWORDS.items():
        forms[f"load_{name}"] = partial(_load, space, size, False, "")
        forms[f"store_{name}"] = partial(_store, space, size, "")
    for name, size in (("byte", 1), ("short", 2)):
        forms[f"store_{name}"] = partial(_store, space, size, "")
        forms[f"store_{name}_d16_hi"] = partial(_store, space, size, "d16_hi")
        for sign in "us":
            forms[f"load_{sign}{name}"] = partial(_load, space, size, sign == "s", "")
            if space == "global":
                forms[f"load_lds_{sign}{name}"] = partial(_load_to_lds, space, size, sign == "s")
    for name, size in (("ubyte", 1), ("sbyte", 1), ("short", 2)):
        for half in ("d16", "d16_hi"):
            forms[f"load_{name}_{half}"] = partial(_load, space, size, name == "sbyte", half)
    if space == "global":
        for name in ("dword", "dwordx3", "dwordx4"):
            forms[f"load_lds_{name}"] = partial(_load_to_lds, space, _DWORDS[name], False)
    if space != "scratch":
        for name, kind in atomics.items():
            forms[f"atomic_{name}"] = partial(_atomic, space, kind, "cmpswap" in name)
    for name, decoder in forms.items():
        decodes(Unit.VECTOR_MEMORY, f"{space}_{name}")(decoder)
