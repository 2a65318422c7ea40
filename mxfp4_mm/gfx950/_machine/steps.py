"""Decoded code: what an instruction does, and the facts about it that observers may rely on."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._instruction import Instruction

# Registers share one numbering: the scalar ones as the hardware encodes them, then the vector ones.
VCC, M0, EXEC, VECTOR = 106, 124, 126, 128
# Other state stands in places that no kernel uses: two fields of MODE (FP16_OVFL, and FP_DENORM
# for float32), where on its die the wave runs, that die, and the condition code.
SATURATE, DENORMALS, HW_ID, DIE, SCC = 120, 121, 122, 123, 125


class Unit(enum.Enum):
    CONTROL = enum.auto()
    SCALAR = enum.auto()
    VECTOR = enum.auto()
    MATRIX = enum.auto()
    SCALAR_MEMORY = enum.auto()
    VECTOR_MEMORY = enum.auto()
    LDS = enum.auto()


@dataclass(eq=False, slots=True)
class Step:
    """A decoded instruction. A set of registers is an integer with a bit for each."""

    instruction: Instruction
    index: int
    """Its place among the program's instructions."""
    unit: Unit
    run: Callable[[Any], Any] = lambda waves: None
    reads: int = 0
    writes: int = 0

    # What the checks need to know beyond that.
    jumps: bool = False  # to an address in registers
    loads: bool = False
    to_lds: bool = False
    wait_states: int = 1
    waits_for: tuple[int | None, int | None] = (None, None)  # vmcnt, lgkmcnt
    passes: int = 0  # of a matrix instruction
    accumulator: int = 0  # the registers that a matrix instruction adds to
    factors: int = 0  # its other inputs, and those that a dot product multiplies
    carry: int = 0  # read as a lane mask
    lane_select: int = 0
    tested_for_zero: int = 0  # read as VCCZ or EXECZ
    crosses_lanes: int = 0  # read by a DPP instruction or a lane swap
    addresses_by_m0: bool = False
    reads_clock: bool = False
    uses_mode: bool = False  # sets or gets the register MODE
    stored: int = 0  # data that a wide store goes on reading after it issues
    stored_for: int = 0  # wait states
    moves_result: bool = False  # by SDWA, or to a byte or half other than the lowest


@dataclass(eq=False)
class Block:
    """Instructions that run straight through, under one EXEC mask."""

    steps: list[Step]
    start: int
    end: int
    """The index of the instruction after the last."""
    target: int | None
    """Where the last one branches to."""
    signals: bool
    """Whether a wave might tell another workgroup of itself here, or listen for one."""
    may_spin: bool
    """Whether the branch closes a loop in which a wave might be waiting for another workgroup."""
