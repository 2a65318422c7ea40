"""The counts of a call's launches, as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ._launch import Launch

_LISTED_OPCODES = 12


def summary(launches: Sequence[Launch]) -> str:
    """One line. The launches' work is added up; registers and LDS are the largest."""
    if not launches:
        return "no launches"

    def total(count: str) -> int:
        return sum(getattr(launch, count) for launch in launches)

    def largest(count: str) -> int:
        return max(getattr(launch, count) for launch in launches)

    traffic = [tensor for launch in launches for tensor in launch.tensors.values()]
    lines_per_load = sum(t.cache_lines for t in traffic) / max(1, sum(t.loads for t in traffic))
    return (
        f"{total('busiest_cu_instructions'):>6,} instr/CU  "
        f"launches {len(launches)}  "
        f"workgroups {total('workgroups'):>3}  "
        f"waves {total('waves'):>4}  "
        f"KiB/CU {total('busiest_cu_bytes') / 1024:>5.1f}  "
        f"traffic {total('bytes_requested') / max(1, total('compulsory_bytes')):>4.1f}x  "
        f"lines/load {lines_per_load:>4.1f}  "
        f"trips {total('round_trips'):>2}  "
        f"barriers {total('barriers'):>2}  "
        f"conflicts {total('lds_bank_conflicts')}  "
        f"VGPRs {largest('vector_registers')}  "
        f"LDS {largest('lds_bytes') / 1024:.1f} KiB  "
        f"spills {total('spills')}"
    )


def detail(launches: Sequence[Launch]) -> str:
    """A paragraph for each launch."""
    return "\n\n".join(map(_paragraph, launches)) or "no launches"


def _paragraph(launch: Launch) -> str:
    rows = {
        "workgroups": f"{launch.workgroups:,} in a grid of {launch.grid}, with "
        f"{launch.waves:,} waves; the chip holds {launch.resident_workgroups:,} at once",
        "registers": f"{launch.vector_registers} vector, {launch.scalar_registers} scalar, "
        f"{launch.spills} spilled, {launch.scratch_bytes} bytes of scratch a lane",
        "LDS": f"{launch.lds_bytes:,} bytes a workgroup",
    }
    if launch.executed:
        commonest = Counter(launch.opcodes).most_common(_LISTED_OPCODES)
        rows |= {
            "instructions": f"{launch.busiest_cu_instructions:,} on the busiest CU, "
            f"{launch.instructions:,} in all",
            "bytes requested": f"{launch.busiest_cu_bytes:,} on the busiest CU, "
            f"{launch.bytes_requested:,} in all, {launch.compulsory_bytes:,} compulsory",
            "round trips": f"{launch.round_trips} to tensors, "
            f"{launch.argument_round_trips} for the arguments",
            "exposed matrix ops": f"{launch.exposed_matrix_instructions} in one wave",
            "barriers": f"{launch.barriers}",
            "LDS bank conflicts": f"{launch.lds_bank_conflicts:,} extra cycles, "
            f"{launch.loop_lds_bank_conflicts:,} of them in loops",
        }
        for name, tensor in launch.tensors.items():
            text = (
                f"{tensor.size:,} bytes; {tensor.bytes_read:,} read, "
                f"{tensor.bytes_written:,} written"
            )
            if tensor.loads:
                text += (
                    f"; {tensor.cache_lines / tensor.loads:.1f} lines a load, "
                    f"the worst load uses {tensor.worst_line_use:.0%} of its lines"
                )
            rows[f"tensor {name}"] = text
        rows |= {opcode: f"{count / launch.instructions:.1%}" for opcode, count in commonest}
    width = max(map(len, rows))
    return "\n".join([launch.kernel, *(f"  {key:<{width}}  {text}" for key, text in rows.items())])
