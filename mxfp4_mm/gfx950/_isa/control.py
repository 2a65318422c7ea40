"""Branches, calls, waits and barriers.

A branch returns whether each wave takes it, and a jump the address to which each goes.
"""

from __future__ import annotations

import numpy as np

from .._fault import Violation
from .._machine.selection import Array
from .._machine.steps import Unit
from .._machine.waves import Waves
from .decoder import Operands, Run, decodes

_CONDITIONS = {
    **{"scc0": ("scc", False), "scc1": ("scc", True), "vccz": ("vcc", False)},
    **{"vccnz": ("vcc", True), "execz": ("exec", False), "execnz": ("exec", True)},
}


@decodes(Unit.CONTROL, *(f"s_cbranch_{condition}" for condition in _CONDITIONS))
def _conditional_branch(op: Operands) -> Run:
    register, when_set = _CONDITIONS[op.step.instruction.opcode.removeprefix("s_cbranch_")]
    read = op.dwords(register, 1 if register == "scc" else 2)
    return lambda waves: read(waves).any(axis=(0, 2)) == when_set


@decodes(Unit.CONTROL, "s_branch")
def _branch(op: Operands) -> Run:
    return lambda waves: np.ones(len(waves.indices), bool)


@decodes(Unit.CONTROL, "s_setpc_b64")
def _jump(op: Operands) -> Run:
    op.step.jumps = True
    return op.qword(op.expect(1)[0])


@decodes(Unit.CONTROL, "s_swappc_b64")
def _call(op: Operands) -> Run:
    op.step.jumps = True
    link, text = op.expect(2)
    read, write = op.qword(text), op.target(link, 2)
    back = _halves(op.context.next_address)

    def run(waves: Waves) -> Array:
        address = read(waves)
        write(waves, back)
        return address

    return run


@decodes(Unit.SCALAR, "s_getpc_b64")
def _get_pc(op: Operands) -> Run:
    """Code that is not linked adds whole addresses to this, where linked code adds distances."""
    write = op.target(op.expect(1)[0], 2)
    value = _halves(op.context.next_address if op.context.symbols is None else 0)
    return lambda waves: write(waves, value)


def _halves(address: int) -> Array:
    return np.array([address], np.uint64).view(np.uint32).reshape(2, 1, 1)


# The executor acts on the first two. The others bear only on time and caches.
@decodes(Unit.CONTROL, "s_endpgm", "s_barrier")
@decodes(Unit.SCALAR, "s_setprio", "s_wakeup", "s_icache_inv", "s_set_gpr_idx_off")
@decodes(Unit.SCALAR, "s_dcache_inv", "s_dcache_wb")
@decodes(Unit.VECTOR, "v_nop")
def _nothing(op: Operands) -> Run:
    return lambda waves: None


@decodes(Unit.SCALAR, "s_nop")
def _nop(op: Operands) -> Run:
    op.step.wait_states = (int(op.expect(1)[0], 0) & 15) + 1
    return _nothing(op)


@decodes(Unit.SCALAR, "s_waitcnt")
def _wait(op: Operands) -> Run:
    op.modifier("expcnt")
    vector, other = op.number("vmcnt", 63), op.number("lgkmcnt", 15)
    if op.texts:
        encoded = int(op.texts[0], 0)
        vector, other = encoded & 15 | encoded >> 10 & 48, encoded >> 8 & 15
    # A counter's largest value means "do not wait".
    op.step.waits_for = (None if vector == 63 else vector, None if other == 15 else other)
    return _nothing(op)


@decodes(Unit.CONTROL, "s_trap", "s_sethalt")
def _trap(op: Operands) -> Run:
    def run(waves: Waves) -> None:
        raise Violation("trap", "the kernel stopped itself, as a failed assertion does")

    return run
