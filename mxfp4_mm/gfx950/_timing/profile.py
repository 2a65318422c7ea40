"""An estimate as text: what bounds each launch, and where the time of its waves goes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from .._hardware import COMPUTE_UNITS, SIMDS_PER_CU
from .causes import WORDING
from .records import Cause
from .replay import Replay
from .timers import Stage
from .trace import Trace

Rows = list[tuple[str, np.ndarray]]
"""Names, each with its cycles by cause."""

_LISTED = 12
_LISTED_CAUSES = 3
_SATURATED = 0.7  # a unit that is busy for this much of a launch bounds it
_TEXT_WIDTH = 100
_FIRST_STALL = Cause.NOP + 1
_UNITS = {
    "vector_busy": "vector issue",
    "scalar_busy": "scalar issue",
    "matrix_busy": "the matrix unit",
    "lds_busy": "the LDS",
    "l1_busy": "the L1",
    "window_busy": "the window of loads in flight",
    "l2_busy": "L2 bandwidth",
    "last_level_busy": "last-level bandwidth",
    "memory_busy": "memory bandwidth",
    "write_busy": "write bandwidth",
}


def text(stages: Sequence[Stage], total: float, everything: bool) -> str:
    parts = [_overview(stages, total)]
    parts += [_launch(stage.replay, everything) for stage in stages if stage.replay]
    return "\n\n".join("\n".join(part) for part in parts)


def _overview(stages: Sequence[Stage], total: float) -> list[str]:
    rows: list[tuple[float, str]] = []
    end = 0.0
    for stage in stages:
        if rows:
            rows.append((stage.start - end, "between launches"))
        note = "" if stage.replay else " (rough: only its bytes are costed)"
        rows.append((stage.length, stage.name + note))
        end = stage.end
    rows.append((total - end, "the timer's offset and floor"))
    return [f"  {length:6.2f} us  {name}" for length, name in rows]


def _launch(replay: Replay, everything: bool) -> list[str]:
    trace, outcome, events = replay.trace, replay.outcome, replay.events()
    waves = int(outcome["workgroups"]) * trace.waves_each
    cycles = _cycles(trace, events, "instruction") / waves
    waited = _cycles(trace, events[events["awaited"] >= 0], "awaited") / waves
    busy = {name: outcome[field] / outcome["end"] for field, name in _UNITS.items()}
    in_order = sorted(busy.items(), key=lambda item: -item[1])
    facts = {
        "bound by": _bound(busy, cycles.sum(axis=0)),
        "occupancy": _occupancy(trace),
        "busy": ", ".join(f"{name} {share:.0%}" for name, share in in_order if share >= 0.005),
    }
    if outcome["l2_requests"]:
        facts["L2"] = (
            f"{outcome['l2_requests']:,} lines read on one die, "
            f"of which {outcome['l2_misses'] / outcome['l2_requests']:.0%} miss"
        )
    facts["cycles"] = _ending(outcome)
    return [
        f"{trace.launch.kernel}: estimated {replay.microseconds:.2f} us",
        *(f"  {name:<9}  {fact}" for name, fact in facts.items()),
        "",
        f"  By cause: the cycles of a mean wave, of the {waves} on the busiest CU",
        *_by_cause(cycles.sum(axis=0)),
        *_by_line(trace, cycles, everything),
        *_listing("By instruction", _instructions(trace, cycles, everything), cycles.sum()),
        *_listing(
            "By the access waited for", _instructions(trace, waited, everything), cycles.sum()
        ),
    ]


def _cycles(trace: Trace, events: np.ndarray, instruction: str) -> np.ndarray:
    """The events' lengths, summed by cause for the instruction in one of their fields."""
    cycles = np.zeros((len(trace.instructions), len(Cause)))
    np.add.at(cycles, (events[instruction], events["cause"]), events["end"] - events["start"])
    return cycles


def _bound(busy: dict[str, float], by_cause: np.ndarray) -> str:
    if saturated := [name for name, share in busy.items() if share >= _SATURATED]:
        # Whatever is slow behind the window fills it, and is then the cause.
        unit = max(saturated, key=lambda name: (name != _UNITS["window_busy"], busy[name]))
        return f"{unit}, which is busy for {busy[unit]:.0%} of the launch"
    groups: Counter[str] = Counter()
    for cause in Cause:
        groups[WORDING[cause].bound] += by_cause[cause] / by_cause.sum()
    (first, most), (second, next_most) = groups.most_common(2)
    return f"{first} ({most:.0%} of a wave's time), and then {second} ({next_most:.0%})"


def _occupancy(trace: Trace) -> str:
    launch, per_cu = trace.launch, max(1, min(trace.limits.values()))
    registers = f"{launch.vector_registers} a lane"
    if trace.reserved_registers > launch.vector_registers:
        registers = (
            f"{trace.reserved_registers} reserved, though {launch.vector_registers} are used"
        )
    demands = {
        "wave slots": f"{trace.waves_each} a workgroup",
        "vector registers": registers,
        "scalar registers": f"{launch.scalar_registers} a wave",
        "LDS": f"{launch.lds_bytes:,} bytes a workgroup",
    }
    limits = [f"{name} ({demands[name]})" for name, fit in trace.limits.items() if fit <= per_cu]
    rounds = -(-launch.workgroups // (per_cu * COMPUTE_UNITS))
    resident = min(per_cu, -(-launch.workgroups // COMPUTE_UNITS))
    return (
        f"{_count(launch.workgroups, 'workgroup')} on {min(launch.workgroups, COMPUTE_UNITS)} "
        f"of {COMPUTE_UNITS} CUs, in {_count(rounds, 'round')}, with up to "
        f"{_count(-(-resident * trace.waves_each // SIMDS_PER_CU), 'wave')} a SIMD; "
        f"a CU has room for {_count(per_cu, 'workgroup')}, limited by {' and '.join(limits)}"
    )


def _ending(outcome: np.void) -> str:
    parts = [f"{outcome['waves_end']:,.0f} until the last wave ends"]
    if (late := outcome["handed_over"] - outcome["waves_end"]) >= 1:
        parts.append(f"{late:,.0f} as the workgroup that is handed the last result finishes")
    if (flush := outcome["end"] - outcome["handed_over"]) >= 1:
        parts.append(f"{flush:,.0f} to write L2 back")
    return ", then ".join(parts)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _by_cause(cycles: np.ndarray) -> list[str]:
    return [
        f"  {cycles[cause]:8,.0f} {cycles[cause] / cycles.sum():6.1%}  "
        f"{WORDING[cause].label:<11}  {WORDING[cause].meaning}"
        for cause in sorted(Cause, key=lambda cause: -cycles[cause])
        if cycles[cause] >= 0.5
    ]


def _by_line(trace: Trace, cycles: np.ndarray, everything: bool) -> list[str]:
    lines: dict[str | None, np.ndarray] = defaultdict(lambda: np.zeros(len(Cause)))
    for index in np.flatnonzero(cycles.any(axis=1)).tolist():
        lines[trace.instructions[index].source] += cycles[index]
    if not any(lines):
        return []
    ranked = sorted(lines.items(), key=lambda item: -item[1].sum())
    rows = [(source or "no source line", row) for source, row in ranked]
    return _listing("By source line", rows if everything else rows[:_LISTED], cycles.sum())


def _instructions(trace: Trace, cycles: np.ndarray, everything: bool) -> Rows:
    """The costliest, or else all in the order of the code. Each has its number and its line."""
    indices = np.flatnonzero(cycles.any(axis=1))
    if not everything:
        indices = indices[(-cycles[indices].sum(axis=1)).argsort(kind="stable")[:_LISTED]]
    rows = []
    for index in indices.tolist():
        instruction = trace.instructions[index]
        place = f" ({instruction.source.partition(': ')[0]})" if instruction.source else ""
        rows.append((f"{index:>4}{place} {instruction.text}", cycles[index]))
    return rows


def _listing(title: str, rows: Rows, total: float) -> list[str]:
    if not rows:
        return []
    table = [("cycles", "share", "issue", "stalls", "")]
    for name, cycles in rows:
        stalls = sorted([*Cause][_FIRST_STALL:], key=lambda cause: -cycles[cause])[:_LISTED_CAUSES]
        causes = ", ".join(
            f"{WORDING[cause].label} {cycles[cause]:,.0f}"
            for cause in stalls
            if cycles[cause] >= 0.5
        )
        spent, issue = cycles.sum(), cycles[:_FIRST_STALL].sum()
        table.append((f"{spent:,.0f}", f"{spent / total:.1%}", f"{issue:,.0f}", causes, name))
    width = max(len(row[3]) for row in table)
    return ["", f"  {title}"] + [
        f"  {spent:>8} {share:>6} {issue:>7}  {causes:<{width}}  {name[:_TEXT_WIDTH]}".rstrip()
        for spent, share, issue, causes, name in table
    ]
