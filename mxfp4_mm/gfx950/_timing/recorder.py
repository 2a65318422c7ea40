"""Watches a launch, and keeps the trace of its busiest die."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache

import numpy as np

from .._dispatch import Dispatch
from .._hardware import CACHE_LINE, COMPUTE_UNITS
from .._machine.events import GlobalAccess, LdsAccess, Observer, Use
from .._machine.regions import Region
from .._machine.selection import Array, Selection
from .._machine.steps import Block, Unit
from .._program import program_of
from .costs import SIZE
from .log import Growing, Log
from .operations import Code
from .patterns import Patterns, lds_cycles
from .records import ACCESS, ARRAYS, RUN, TENSOR_SHIFT, WAVE
from .trace import TensorUse, Trace

_DIES = SIZE["dies"]
_UNCOUNTED = -1.0  # an atomic's weight, until its rivals have been counted
_CLEARLY_MORE = 1.05
_GROWING = ("waves", "runs", "accesses", "patterns", "parts")
_code_of = lru_cache(maxsize=64)(Code)


class Recorder(Observer):
    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch = dispatch
        self._program = program_of(dispatch.kernel)
        self._code = _code_of(self._program)

    def begin_launch(self) -> None:
        self._die, self._executed = 0, np.zeros(COMPUTE_UNITS)  # instructions so far
        self._workgroups: list[int] = []
        self._kept = {name: Growing(ARRAYS[name][1]) for name in _GROWING}
        self._atomics: Counter[int] = Counter()  # the whole chip's, by line
        self._regions: dict[Region, int] = {}
        self._written: set[Region] = set()

    def begin_batch(self, workgroups: Array, waves_each: int) -> None:
        self._workgroup_of = workgroups.repeat(waves_each)
        self._runs, self._accesses, self._patterns = Log(RUN), Log(ACCESS), Patterns()

    def enter_block(self, waves: Selection, block: Block) -> None:
        self._code.describe(block)
        self._runs.add(waves.indices, block.start, block.end)

    def global_access(self, waves: Selection, access: GlobalAccess) -> None:
        self._code.records["addressed"][access.step.index] = True
        if access.use is not Use.READ:
            self._written.update(part.region for part in access.parts)
        lines, patterns = self._patterns.split(self._renumbered(access), access.lengths)
        if access.use is Use.UPDATE:
            self._atomics.update(lines.tolist())
        weight = _UNCOUNTED if access.use is Use.UPDATE else 0.0
        self._accesses.add(waves.indices, lines, patterns, weight)

    def lds_access(self, waves: Selection, access: LdsAccess) -> None:
        if access.step.unit is Unit.LDS:
            self._code.records["addressed"][access.step.index] = True
            # Workgroups use their LDS alike, so the first speaks for all.
            sample = access.addresses[: self._dispatch.waves_per_workgroup]
            reads = access.use is Use.READ
            cycles = [lds_cycles(pattern.tobytes(), access.size, reads) for pattern in sample]
            self._accesses.add(waves.indices, 0, 0, sum(cycles) / len(cycles))

    def end_batch(self) -> None:
        waves = np.flatnonzero(self._workgroup_of % _DIES == self._choose_die())
        self._workgroups += np.unique(self._workgroup_of[waves]).tolist()
        (runs, first_runs), (accesses, first_accesses) = (
            log.of(waves) for log in (self._runs, self._accesses)
        )
        addressed = accesses["line"] != 0
        used, numbers = np.unique(accesses["pattern"][addressed], return_inverse=True)
        patterns, parts = self._patterns.tables(used)
        kept, starts = self._kept, np.zeros(len(waves), WAVE)
        patterns["first"] += kept["parts"].extend(parts)
        accesses["pattern"][addressed] = numbers + kept["patterns"].extend(patterns)
        starts["run"] = first_runs + kept["runs"].extend(runs)
        starts["access"] = first_accesses + kept["accesses"].extend(accesses)
        kept["waves"].extend(starts)

    def _choose_die(self) -> int:
        """The die of the CU that has run most, if workgroup i is on CU i mod 256 and die i mod 8.

        Each batch chooses, so that the others' records need not be kept. A change of die loses
        what its L2 holds, so it needs a clear reason.
        """
        waves, runs = self._runs.all()
        cus = self._workgroup_of[waves] % COMPUTE_UNITS
        self._executed += np.bincount(cus, runs["end"] - runs["start"], COMPUTE_UNITS)
        by_cu = self._executed.reshape(-1, _DIES)
        most = by_cu.max(axis=0)
        if not self._workgroups or most.max() > _CLEARLY_MORE * most[self._die]:
            self._die = int(np.lexsort((-by_cu.sum(axis=0), -most))[0])
        return self._die

    def _renumbered(self, access: GlobalAccess) -> Array:
        """The addresses, such that a trace does not depend on where its tensors lay.

        Only its part says which region a lane is in. A tensor that the kernel found through a
        pointer in memory lies at its address on the host, close to any number of others.
        """
        addresses = access.addresses
        for region, lanes, _, _ in access.parts:
            number = self._regions.setdefault(region, len(self._regions) + 1)
            aligned = region.span.storage_offset if region.span else region.start % CACHE_LINE
            shift = (number << TENSOR_SHIFT) * CACHE_LINE + aligned - region.start
            addresses = addresses + (shift if lanes is None else shift * lanes)
        return addresses

    def trace(self) -> Trace:
        arrays = {name: kept.whole() for name, kept in self._kept.items()}
        self._count_rivals(arrays["accesses"])
        return Trace(
            self._dispatch.static_facts(),
            self._dispatch.workgroups_per_cu(),
            self._dispatch.reserved_vector_registers,
            self._program.instructions,
            self._workgroups,
            arrays | {"code": self._code.records},
            len(self._regions),
            {
                number: TensorUse(region.span.start, region.span.end, region in self._written)
                for region, number in self._regions.items()
                if region.span is not None
            },
        )

    def _count_rivals(self, accesses: Array) -> None:
        """Weighs each of the die's atomics by how many the whole chip sends to its line."""
        atomics = accesses["weight"] == _UNCOUNTED
        lines, which = np.unique(accesses["line"][atomics], return_inverse=True)
        on_chip = np.array([self._atomics[line] for line in lines.tolist()])
        accesses["weight"][atomics] = (on_chip / np.bincount(which))[which]
