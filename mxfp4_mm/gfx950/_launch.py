"""The record of one launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """What a launch asked of one tensor. A load is one instruction executed by one wave."""

    size: int
    """Bytes in the tensor."""
    bytes_read: int = 0
    bytes_written: int = 0
    loads: int = 0
    cache_lines: int = 0
    """128-byte lines touched, summed over the loads."""
    worst_line_use: float = 1.0
    """The least fraction of its lines' bytes that any one load used."""
    worst_load: str | None = None
    """That load's instruction and source line, if the fraction is below 1."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What is known of one launch. These are counts, never times."""

    kernel: str
    assembly: str = field(repr=False)
    grid: tuple[int, int, int]
    workgroups: int
    waves: int
    """In the whole launch."""
    resident_workgroups: int
    """How many the chip can hold at once, given their registers, LDS and waves."""
    vector_registers: int
    """A lane's VGPRs and AGPRs together."""
    scalar_registers: int
    lds_bytes: int
    """A workgroup's, static and dynamic."""
    spills: int
    """Vector and scalar registers that the compiler spilled."""
    scratch_bytes: int
    """A lane's private memory."""

    executed: bool = False
    """False under `emulate(execute=False)`, which leaves all the counts below at zero."""
    instructions: int = 0
    """Wave-instructions in the whole launch."""
    busiest_cu_instructions: int = 0
    """Wave-instructions on the busiest CU, with workgroup i on CU i mod 256."""
    opcodes: Mapping[str, int] = field(default_factory=dict, repr=False)
    """Wave-instructions in the whole launch, by opcode."""
    bytes_requested: int = 0
    """Read from and written to tensors, by all lanes."""
    busiest_cu_bytes: int = 0
    compulsory_bytes: int = 0
    """The sizes of the tensors that the launch touched."""
    cache_lines_per_load: float = 0.0
    tensors: Mapping[str, Traffic] = field(default_factory=dict)
    """By the name given to `protect`, or else by argument."""
    round_trips: int = 0
    """The longest chain of loads from tensors, each issued after a wait for the one before."""
    argument_round_trips: int = 0
    """The same for scalar loads of the kernel's arguments."""
    exposed_matrix_instructions: int = 0
    """The most that one wave executed with no load in flight although it had loads to come."""
    barriers: int = 0
    """The most that one workgroup passed."""
    lds_bank_conflicts: int = 0
    """Extra LDS cycles, in the whole launch."""
    loop_lds_bank_conflicts: int = 0
    """Those of them at instructions inside a loop."""
