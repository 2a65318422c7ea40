"""Finds dependencies that the chip leaves to software: sections 4.5 and 7.6 of the ISA guide.

What the guide asks for is a fault. What only LLVM's hazard recogniser asks for is a warning.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .._fault import Severity, Violation
from .._isa.floating import TRANSCENDENTAL
from .._machine.steps import EXEC, M0, VECTOR, Step, Unit

_SCALARS = (1 << VECTOR) - 1
_MEMORY = (Unit.VECTOR_MEMORY, Unit.LDS)
_ARITHMETIC = (Unit.VECTOR, Unit.MATRIX)  # the guide's VALU


class Recent(NamedTuple):
    """A wave's latest instructions that may still matter, with the wait states since each."""

    steps: tuple[tuple[Step, int], ...] = ()

    def objections(self, step: Step) -> Iterator[Violation]:
        for earlier, elapsed in self.steps:
            if elapsed < (needed := _needed(earlier, step)):
                why = (
                    f"it must come {_states(needed)} after {earlier.instruction}, "
                    f"and comes after {elapsed}"
                )
                yield Violation("missing wait states", why)
            elif elapsed < (needed := _advised(earlier, step)):
                why = (
                    f"LLVM would put it {_states(needed)} after {earlier.instruction}, and it "
                    f"comes after {elapsed}. AMD's guide asks for none"
                )
                yield Violation("fewer wait states than LLVM's", why, severity=Severity.WARNING)
            elif _switches_opcode(earlier, step) and elapsed < (
                needed := _overlapping(earlier, step)
            ):
                why = (
                    f"it adds to the result of another opcode, {earlier.instruction}, after "
                    f"{_states(elapsed)}. Compilers do that, but llvm-project 218363 "
                    f"reports wrong results; {needed} are safe"
                )
                yield Violation("accumulator shared by two opcodes", why, severity=Severity.WARNING)

    def after(self, step: Step) -> Recent:
        aged = [(earlier, elapsed + step.wait_states) for earlier, elapsed in self.steps]
        return Recent(tuple(item for item in (*aged, (step, 0)) if item[1] < _horizon(item[0])))


def _states(count: int) -> str:
    return f"{count} wait state{'s' * (count != 1)}"


def _horizon(step: Step) -> int:
    """No instruction needs more wait states after this one."""
    if step.unit is Unit.MATRIX:
        return step.passes + 5
    if step.unit is Unit.VECTOR:
        return 5 if step.writes & _SCALARS else 3
    return 2 if step.stored or step.writes >> M0 & 1 or step.uses_mode else 0


def _needed(first: Step, second: Step) -> int:
    if first.unit is Unit.MATRIX:
        return _after_matrix(first, second)
    if first.unit is Unit.VECTOR:
        return _after_vector(first, second)
    # A load that overwrites the data is too slow to do harm, and compilers leave no gap before it.
    if first.stored & second.writes and second.unit in _ARITHMETIC:
        return first.stored_for
    if first.instruction.opcode.startswith("s_setreg") and second.uses_mode:
        return 2
    is_buffer = second.instruction.opcode.startswith("buffer")
    return int(bool(first.writes >> M0 & 1) and second.addresses_by_m0 and not is_buffer)


def _advised(first: Step, second: Step) -> int:
    if first.unit is Unit.MATRIX:
        if second.unit in _MEMORY:
            return _before_overwriting(first, second)
        is_fma = second.instruction.opcode in ("v_fma_f64", "v_fmac_f64")
        return 2 * (is_fma and _factors(first) == "f64")
    if first.unit is Unit.VECTOR:
        return 5 * bool(first.writes >> EXEC & 3 and second.unit is Unit.VECTOR_MEMORY)
    return int(bool(first.writes >> M0 & 1) and second.addresses_by_m0)


def _factors(step: Step) -> str:
    """Which of the guide's three kinds of matrix instruction it is: SGEMM, DGEMM or XDL."""
    kind = step.instruction.opcode.rpartition("_")[2]
    return kind if kind in ("f32", "f64") else "narrow"


def _until_written(step: Step, by_memory: bool = False) -> int:
    """Before a matrix instruction's result can be used, other than as an accumulator."""
    match _factors(step), step.passes:
        case "f64", 4:
            return 9 if by_memory else 6
        case "f64", _:
            return 18 if by_memory else 19
        case "f32", passes:
            return passes + 2
        case _:
            return 5 if step.passes == 2 else step.passes + 4


def _overlapping(first: Step, second: Step) -> int:
    """Between matrix instructions, where the first's result is not forwarded to the second."""
    is_narrow = _factors(second) == "narrow"
    if _factors(first) == "narrow":
        return 3 if first.passes == 2 and not is_narrow else first.passes + 2
    if is_narrow:
        return 0
    return 17 if (_factors(first), first.passes) == ("f64", 16) else first.passes


def _switches_opcode(first: Step, second: Step) -> bool:
    if first.unit is not Unit.MATRIX or first.writes != second.accumulator:
        return False
    # The scaled form is a prefix to the same instruction, whose formats set its length.
    kinds = {(it.instruction.opcode.replace("_scale", ""), it.passes) for it in (first, second)}
    return len(kinds) > 1


def _before_overwriting(first: Step, second: Step) -> int:
    """A matrix instruction's result, or the accumulator that it is still reading."""
    if first.writes & second.writes:
        return _until_written(first)
    is_reading = first.accumulator & second.writes and _factors(first) == "narrow"
    return first.passes - 1 if is_reading else 0


def _after_matrix(first: Step, second: Step) -> int:
    if second.unit is Unit.MATRIX:
        if first.writes & second.factors:
            return _until_written(first)
        if first.writes == second.accumulator:
            is_4x4_f64 = all(_factors(it) == "f64" and it.passes == 4 for it in (first, second))
            return 4 if is_4x4_f64 else 2 if first.passes == 2 else 0
        return _overlapping(first, second) if first.writes & second.accumulator else 0
    if first.writes & second.reads:
        return _until_written(first, second.unit in _MEMORY)
    return _before_overwriting(first, second) if second.unit is Unit.VECTOR else 0


def _after_vector(first: Step, second: Step) -> int:
    used = first.writes & second.reads
    touched = first.writes & (second.reads | second.writes)
    before, opcode = first.instruction.opcode, second.instruction.opcode
    sets_exec = first.writes >> EXEC & 3
    is_vector = second.unit is Unit.VECTOR
    reads_lane = opcode in ("v_readlane_b32", "v_readfirstlane_b32")
    picks_lane = reads_lane or opcode == "v_writelane_b32"
    changes_pipe = before.startswith(TRANSCENDENTAL) and not opcode.startswith(TRANSCENDENTAL)
    # A dot product's result is forwarded only to the sum of the same opcode.
    is_unforwarded = first.writes & second.factors if opcode == before else touched
    rules = (
        (5, used & _SCALARS and second.unit is Unit.VECTOR_MEMORY),
        (5, used & second.tested_for_zero and is_vector),
        (5, sets_exec and second.crosses_lanes and "permlane" not in opcode),
        (4, sets_exec and (second.crosses_lanes or picks_lane or second.unit is Unit.MATRIX)),
        (4, used & second.lane_select or (used & second.carry and opcode.startswith("v_div_fmas"))),
        (3, before.startswith("v_dot") and is_unforwarded),
        (2, used & _SCALARS & ~second.carry and is_vector),
        (2, used & second.crosses_lanes or (used and second.unit is Unit.MATRIX)),
        (1, used and reads_lane),
        (1, first.moves_result and second.unit in _ARITHMETIC and touched & ~_SCALARS),
        (1, used and is_vector and changes_pipe),
    )
    return next((states for states, applies in rules if applies), 0)
