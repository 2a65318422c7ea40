"""A wave's hardware registers: its mode, where it runs, and the clocks."""

from __future__ import annotations

import numpy as np

from .._fault import unsupported
from .._machine.clock import CYCLES_PER_TICK
from .._machine.selection import Array
from .._machine.steps import DENORMALS, DIE, HW_ID, SATURATE, Unit
from .._machine.waves import Waves
from .decoder import Operands, Run, decodes

_NUMBERED = {1: "MODE", 4: "HW_ID", 20: "XCC_ID"}
_PLACES = {"HW_ID": HW_ID, "XCC_ID": DIE}


def _field(text: str) -> tuple[str, int, int]:
    """The register's name, and the field's first bit and width."""
    if not text.startswith("hwreg("):
        code = int(text, 0)
        return _NUMBERED.get(code & 63, text), code >> 6 & 31, (code >> 11 & 31) + 1
    name, *numbers = (it.strip() for it in text.removeprefix("hwreg(").rstrip(")").split(","))
    first, width = [int(it, 0) for it in numbers] or (0, 32)
    name = name.removeprefix("HW_REG_").removeprefix("WAVE_")
    return _NUMBERED.get(int(name), name) if name.isdigit() else name, first, width


@decodes(Unit.SCALAR, "s_setreg_imm32_b32")
def _set_mode(op: Operands) -> Run:
    field, text = op.expect(2)
    value, op.step.uses_mode = int(text, 0), True
    match _field(field):
        case "MODE", 23, 1:
            register, value = SATURATE, value & 1
        # A kernel that flushes denormals keeps them for the length of a division.
        case "MODE", 4, 2 if op.context.flushes and value in (0, 3):
            register = DENORMALS
        case _:
            raise unsupported(f"setting {field} to {text}")

    def run(waves: Waves) -> None:
        waves.scalar[register, waves.rows] = value

    return run


@decodes(Unit.SCALAR, "s_getreg_b32")
def _get_register(op: Operands) -> Run:
    target, field = op.expect(2)
    name, first, width = _field(field)
    if name not in _NUMBERED.values():
        raise unsupported(f"reading {field}")
    write, op.step.uses_mode = op.target(target), name == "MODE"
    fields = {"float_round_mode_32": 0, "float_round_mode_16_64": 2, "float_denorm_mode_16_64": 6}
    fields |= {"dx10_clamp": 8, "ieee_mode": 9}
    fixed = sum(op.context.descriptor[it] << bit for it, bit in fields.items())

    def whole(waves: Waves) -> Array:
        if name in _PLACES:
            return waves.scalar[_PLACES[name], waves.rows]
        denormals, saturate = (waves.scalar[it, waves.rows] for it in (DENORMALS, SATURATE))
        return fixed | denormals << 4 | saturate << 23

    return lambda waves: write(waves, whole(waves) >> first & (1 << width) - 1)


@decodes(Unit.SCALAR_MEMORY, "s_memtime", "s_memrealtime")
def _read_clock(op: Operands) -> Run:
    write, op.step.reads_clock = op.target(op.expect(1)[0], 2), True
    period = CYCLES_PER_TICK if "real" in op.step.instruction.opcode else 1

    def run(waves: Waves) -> None:
        now = np.array([waves.clock.read() // period % 2**64], np.uint64)
        write(waves, now.view(np.uint32).reshape(2, 1, 1))

    return run


@decodes(Unit.SCALAR, "s_sleep")
def _sleep(op: Operands) -> Run:
    cycles = 64 * (int(op.expect(1)[0], 0) & 127)

    def run(waves: Waves) -> None:
        waves.clock.cycles += cycles

    return run
