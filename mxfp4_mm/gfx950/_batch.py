"""Runs some of a launch's workgroups: all the waves that stand at one instruction go together."""

from __future__ import annotations

import numpy as np

from ._fault import Violation
from ._instruction import Instruction
from ._machine.clock import CYCLES_PER_INSTRUCTION
from ._machine.events import Observer
from ._machine.selection import Array
from ._machine.steps import Block, Step
from ._machine.waves import Waves
from ._observers.headway import Headway
from ._observers.standstill import Standstill
from ._program import Program

_RUNNING, _ENDED = -1, -2  # any other state is the instruction after the barrier that it waits at
_FAIR_TURN, _COHORT_TURNS, _HELD_ROUNDS = 64, 256, 16

_Cohort = dict[int, Array]  # the waves that can go on, by instruction, in order of arrival


class SoftLimit(int):
    """An instruction limit whose count starts afresh while the waves go on reaching new memory."""


class Batch:
    def __init__(
        self,
        program: Program,
        waves: Waves,
        waves_each: int,
        observer: Observer,
        limit: int,
        headway: Headway,
        standstill: Standstill,
    ) -> None:
        count = len(waves.indices)
        self._program, self._waves, self._observer = program, waves, observer
        self._limit, self._headway, self._standstill = limit, headway, standstill
        self._ready: _Cohort = {}
        self._spinning: list[tuple[int, Array]] = []  # these let all the others go first
        self._states = np.full((count // waves_each, waves_each), _RUNNING)
        self._executed = np.zeros(count, np.int64)

    def run(self, cohorts: int) -> None:
        """The workgroups are cut into cohorts. Each runs far ahead of the next, if it can.

        But the first is held up after its first signal, so those that start first end last.
        """
        by_workgroup = self._waves.indices.reshape(self._states.shape)
        first, *others = ({0: it.ravel()} for it in np.array_split(by_workgroup, cohorts))
        others = [ready for ready in others if ready[0].size]
        if others and self._run_cohort(first, until_signal=True):
            for _ in range(_HELD_ROUNDS):
                others = self._run_round(others)
        waiting = [*others, first]
        while waiting := self._run_round(waiting):
            if self._standstill.is_reached(waiting):
                start, indices = next(iter(waiting[0].items()))
                self._waves.select(indices)
                why = "the wave waits for a change, and no wave that is running will make one"
                raise self._endless(0, why, self._program.block(start).steps[-1].instruction)

    def _run_round(self, cohorts: list[_Cohort]) -> list[_Cohort]:
        """Returns those that have not ended."""
        for cohort in cohorts:
            self._run_cohort(cohort)
        return [cohort for cohort in cohorts if cohort]

    def _run_cohort(self, cohort: _Cohort, until_signal: bool = False) -> bool:
        """Returns whether it stopped at a signal."""
        self._ready, stops = cohort, False
        for turn in range(1, _COHORT_TURNS + 1):
            if stops or not cohort:
                break
            # The hindmost waves go first, so that they catch up and join the others. Now and
            # then the longest waiting do, in case the hindmost are spinning for them.
            start = min(self._ready) if turn % _FAIR_TURN else next(iter(self._ready))
            self._waves.select(self._ready.pop(start))
            block = self._program.block(start)
            self._continue(block, self._execute(block))
            stops = until_signal and block.signals
        while self._spinning:
            self._make_ready(*self._spinning.pop())
        return stops

    def _execute(self, block: Block) -> Array:
        waves = self._waves
        self._observer.enter_block(waves, block)
        waves.clock.cycles += CYCLES_PER_INSTRUCTION * len(block.steps)
        step: Step
        try:
            for step in block.steps:
                result = step.run(waves)
        except Violation as violation:
            violation.instruction = step.instruction
            raise
        self._executed[waves.rows] += len(block.steps)
        self._observer.leave_block(waves, block)
        return result

    def _continue(self, block: Block, taken: Array) -> None:
        indices, last = self._waves.indices, block.steps[-1].instruction
        if block.target is not None:
            if block.target < block.end:
                self._check_limit(last)
            if block.may_spin:
                self._spinning.append((block.target, indices[taken]))
            else:
                self._make_ready(block.target, indices[taken])
            self._make_ready(block.end, indices[~taken])
        elif block.steps[-1].jumps:
            self._check_limit(last)
            self._jump(last, np.broadcast_to(taken[:, 0], indices.shape))
        elif last.opcode == "s_barrier":
            self._stop(indices, block.end)
        elif last.opcode == "s_endpgm":
            self._stop(indices, _ENDED)
        else:
            self._make_ready(block.end, indices)

    def _jump(self, jump: Instruction, addresses: Array) -> None:
        for address, row in zip(*np.unique(addresses, return_index=True), strict=True):
            if (start := self._program.index_at(int(address))) is None:
                why = f"a jump to {address:#x}, where the kernel has no instruction"
                raise Violation("out of bounds", why, int(row), instruction=jump)
            self._make_ready(start, self._waves.indices[addresses == address])

    def _make_ready(self, start: int, indices: Array) -> None:
        if start in self._ready:
            self._ready[start] = np.sort(np.concatenate([self._ready[start], indices]))
        elif len(indices):
            self._ready[start] = indices

    def _stop(self, indices: Array, state: int) -> None:
        """As on the chip, a barrier waits only for the waves that have not ended."""
        states = self._states
        states.flat[indices] = state
        released = np.flatnonzero((states != _RUNNING).all(axis=1)[:, None] & (states >= 0))
        if len(released):
            self._observer.pass_barrier(released)
            starts = states.flat[released]
            states.flat[released] = _RUNNING
            for start in np.unique(starts):
                self._make_ready(int(start), released[starts == start])

    def _check_limit(self, branch: Instruction) -> None:
        executed = self._executed[self._waves.rows]
        most = executed.max()
        if isinstance(self._limit, SoftLimit) and most > self._limit // 2:
            self._headway.is_watching = True
        if most <= self._limit:
            return
        if self._headway.made:
            self._headway.made, self._executed[:] = False, 0
            return
        why = f"the wave is still looping after {self._limit:,} instructions"
        raise self._endless(int(executed.argmax()), why, branch)

    def _endless(self, row: int, why: str, instruction: Instruction) -> Violation:
        others = self._states[self._waves.indices[row] // self._states.shape[1]]
        kind = "endless kernel"
        if others.max() >= 0:
            kind, barrier = "stuck barrier", self._program.instructions[others.max() - 1]
            why += f", while wave {others.argmax()} waits for it at {barrier}"
        return Violation(kind, why, row, instruction=instruction)
