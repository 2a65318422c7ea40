"""Turns an instruction into a function on waves, noting the registers that it reads and writes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._addresses import LDS_APERTURE, SCRATCH_APERTURE
from .._fault import Violation, unsupported
from .._instruction import Instruction
from .._machine.selection import Array
from .._machine.steps import EXEC, M0, SATURATE, SCC, VCC, VECTOR, Step, Unit
from .._machine.waves import Waves

Run = Callable[[Waves], Any]
Reader = Callable[[Waves], Array]
Writer = Callable[[Waves, Array], None]

_NAMED = {
    **{"vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (M0, 1)},
    **{"exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1)},
    **{"scc": (SCC, 1), "src_scc": (SCC, 1)},
    "fp16_ovfl": (SATURATE, 1),  # no assembly names it, but instructions read it
}
_ZERO_TESTS = {f"{prefix}{name}z": name for prefix in ("", "src_") for name in ("vcc", "exec")}
_REGISTER = re.compile(r"([sva])(?:(\d+)|\[(\d+)(?::(\d+))?\])")
_RELOCATION = re.compile(r"([\w.$]+)(?:(@gotpc)|@)rel32@(lo|hi)([+-]\d+)")
_FAR_LABEL = re.compile(r"\(([\w.$]+)-\.Lpost_getpc\d+\)(&|>>)\d+")
_APERTURES = {
    f"src_{name}_{end}": upper << 32 | lower
    for name, upper in (("shared", LDS_APERTURE), ("private", SCRATCH_APERTURE))
    for end, lower in (("base", 0), ("limit", 0xFFFFFFFF))
}
# The descriptor's modes, the opcodes that obey them, and the values that are implemented.
_MODES = {
    "float_round_mode_32": (("_f32",), (0,)),
    "float_round_mode_16_64": (("_f16", "_f64"), (0,)),
    "float_denorm_mode_32": (("_f32",), (0, 3)),
    "float_denorm_mode_16_64": (("_f16", "_f64"), (3,)),
}


@dataclass(frozen=True)
class Context:
    """What an instruction's meaning depends on, besides its text."""

    descriptor: Mapping[str, int]
    symbols: Mapping[str, int] | None
    """None in linked code."""
    next_address: int
    indexed: str = ""
    """The operands that `s_set_gpr_idx_on` is shifting by M0."""

    @property
    def flushes(self) -> bool:
        """Whether the kernel starts out taking float32 denormals for zero."""
        return self.descriptor["float_denorm_mode_32"] != 3

    def require_known_modes(self, opcode: str) -> None:
        """Compilers set no others, and a result in the wrong mode would be silently wrong."""
        for name, (suffixes, known) in _MODES.items():
            if self.descriptor[name] not in known and any(it in opcode for it in suffixes):
                raise unsupported(f"{opcode} under .amdhsa_{name} {self.descriptor[name]}")


class Operands:
    """An instruction's operands and modifiers. Any modifier that is not asked for is an error."""

    def __init__(self, step: Step, context: Context) -> None:
        self.step, self.context = step, context
        self.texts = step.instruction.operands
        self.unread = dict(step.instruction.modifiers)

    def expect(self, count: int) -> list[str]:
        if len(self.texts) != count:
            raise unsupported(f"{self.step.instruction.opcode} with {len(self.texts)} operands")
        return self.texts

    def modifier(self, name: str, default: str = "") -> str:
        self.unread.pop(name, None)
        return self.step.instruction.modifiers.get(name, default)

    def number(self, name: str, default: int = 0) -> int:
        return int(self.modifier(name, str(default)), 0)

    def flags(self, name: str, default: int = 0) -> list[int]:
        """A list such as `op_sel:[0,1]`, padded to four items."""
        given = [int(item) for item in re.findall(r"\d", self.modifier(name))]
        return given + [default] * (4 - len(given))

    def locate(self, text: str) -> tuple[int, int] | None:
        """The first register and how many, or None for a constant."""
        if text in _NAMED:
            return _NAMED[text]
        if not (match := _REGISTER.fullmatch(text)):
            return None
        first = int(match[2] or match[3])
        count = int(match[4] or first) - first + 1
        if match[1] == "s":
            return first, count
        descriptor = self.context.descriptor
        first += descriptor["accum_offset"] * (match[1] == "a")
        if first + count > descriptor["next_free_vgpr"]:
            raise Violation("out of bounds", f"{text} is not among the kernel's registers")
        return VECTOR + first, count

    def registers(self, text: str) -> int:
        first, count = self.locate(text) or (0, 0)
        return ((1 << count) - 1) << first

    def constant(self, text: str, size: int) -> int:
        """The bits of a literal, in an operand of `size` bytes."""
        if reference := _RELOCATION.fullmatch(text):
            # s_getpc_b64 gives 0. The addends allow for where these literals stand after it.
            symbol, table, half, addend = reference.groups("")
            high = half == "hi"
            address = self._address(symbol + table) + int(addend) - (4 + 8 * high)
            return (address >> 32 * high) & 0xFFFFFFFF
        if reference := _FAR_LABEL.fullmatch(text):
            return (self._address(reference[1]) >> 32 * (reference[2] == ">>")) & 0xFFFFFFFF
        if text in _APERTURES:
            return _APERTURES[text] % 256 ** max(size, 4)
        if re.fullmatch(r"-?(0x[\da-fA-F]+|0b[01]+|0|[1-9]\d*)", text):
            return int(text, 0) % 256 ** max(size, 4)
        if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text):
            return int(np.array(float(text), f"f{size}").view(f"u{size}"))
        raise unsupported(f"the operand {text}")

    def _address(self, symbol: str) -> int:
        if symbol not in (symbols := self.context.symbols or {}):
            raise unsupported(
                f"{symbol.partition('@')[0]}, which the kernel's file does not define"
            )
        return symbols[symbol]

    def dword(self, text: str, size: int = 4, role: str = "") -> Reader:
        """Reads one register, or a literal meant for an operand of `size` bytes."""
        if mask := _ZERO_TESTS.get(text):
            self.step.tested_for_zero |= self.registers(mask)
            read = self.qword(mask)
            return lambda waves: (read(waves) == 0).astype(np.uint32)
        if not (place := self.locate(text)):
            value = np.array([[self.constant(text, size)]], np.uint32)
            return lambda waves: value
        index = place[0]
        self.step.reads |= 1 << index
        if index < VECTOR:
            return lambda waves: waves.scalar[index, waves.rows]
        index -= VECTOR
        if role and role in self.context.indexed:
            return lambda waves: waves.vector[_shifted(waves, index), waves.indices]
        return lambda waves: waves.vector[index, waves.rows]

    def dwords(self, text: str, count: int) -> Reader:
        """Reads consecutive registers, as [count, waves, lanes]."""
        if not (place := self.locate(text)):
            bits = self.constant(text, 8)
            value = np.array([bits & 0xFFFFFFFF, bits >> 32], np.uint32).reshape(2, 1, 1)
            return lambda waves: value
        first, span = self._span(text, place, count)
        self.step.reads |= self.registers(text)
        if first < VECTOR:
            return lambda waves: waves.scalar[span, waves.rows]
        return lambda waves: waves.vector[span, waves.rows]

    def qword(self, text: str) -> Reader:
        read = self.dwords(text, 2)

        def joined(waves: Waves) -> Array:
            halves = read(waves)
            return halves[1].astype(np.uint64) << 32 | halves[0]

        return joined

    def target(self, text: str, count: int = 1, every_lane: bool = False) -> Writer:
        """Writes [count, waves, lanes], or anything that broadcasts to that."""
        if not (place := self.locate(text)):
            raise unsupported(f"the destination {text}")
        first, span = self._span(text, place, count)
        self.step.writes |= self.registers(text)

        def scalar(waves: Waves, value: Array) -> None:
            waves.scalar[span, waves.rows] = value

        def vector(waves: Waves, value: Array) -> None:
            if waves.active is None or every_lane:
                waves.vector[span, waves.rows] = value
            else:
                registers = waves.vector[span, waves.rows]
                np.copyto(registers, value, "unsafe", where=waves.active)
                waves.vector[span, waves.rows] = registers  # free, unless they are a copy

        def indexed(waves: Waves, value: Array) -> None:
            at = _shifted(waves, span.start), waves.indices
            active = True if waves.active is None else waves.active
            waves.vector[at] = np.where(active, value, waves.vector[at])

        if first < VECTOR:
            return scalar
        return indexed if "DST" in self.context.indexed else vector

    def in_place(self, text: str, count: int) -> Reader:
        """Room for a vector result: the registers themselves if possible, which saves a copy."""
        first, span = self._span(text, self.locate(text) or (0, 0), count)
        if first < VECTOR:
            raise unsupported(f"the destination {text}")
        return lambda waves: waves.vector[span, waves.rows]

    def _span(self, text: str, place: tuple[int, int], count: int) -> tuple[int, slice]:
        first = place[0]
        if place[1] != count:
            raise unsupported(f"{text} where {count} registers belong")
        if first >= VECTOR and count > 1 and self.context.indexed:
            raise unsupported("register indexing of operands wider than 32 bits")
        start = first - VECTOR if first >= VECTOR else first
        return first, slice(start, start + count)


def _shifted(waves: Waves, index: int) -> Array:
    shifted = index + (waves.scalar[M0, waves.rows, 0] & 0xFF)
    if shifted.max() >= len(waves.vector):
        why = "the indexed register is not among the kernel's"
        raise Violation("out of bounds", why, int(shifted.argmax()))
    return shifted


Decoder = Callable[[Operands], Run]
TABLE: dict[str, tuple[Unit, Decoder]] = {}


def decodes(unit: Unit, *opcodes: str) -> Callable[[Decoder], Decoder]:
    def enter(decoder: Decoder) -> Decoder:
        TABLE.update(dict.fromkeys(opcodes, (unit, decoder)))
        return decoder

    return enter


def decode(instruction: Instruction, index: int, context: Context) -> Step:
    try:
        if instruction.opcode not in TABLE:
            raise unsupported(f"the opcode {instruction.opcode}")
        unit, decoder = TABLE[instruction.opcode]
        if unit is Unit.VECTOR:
            context.require_known_modes(instruction.opcode)
        elif context.indexed:
            context = replace(context, indexed="")
        step = Step(instruction, index, unit)
        operands = Operands(step, context)
        step.run = decoder(operands)
        if operands.unread:
            raise unsupported(f"{instruction.opcode} with {', '.join(operands.unread)}")
    except Violation as violation:
        violation.instruction = instruction
        raise
    return step
