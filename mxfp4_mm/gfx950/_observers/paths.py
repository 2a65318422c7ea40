"""Runs the observers whose state depends only on the instructions that a wave has executed.

Waves with the same past share one state, and a block's effect on a state is worked out once.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from .._fault import Violation
from .._program import Block
from .._waves import Waves


@lru_cache(maxsize=8192, typed=True)
def _walk(state: Any, block: Block, *context: Any) -> Any:
    for step in block.steps:
        try:
            state = state.after(step, *context)
        except Violation as violation:
            violation.instruction = step.instruction
            raise
    return state


class Paths:
    def __init__(self, start: Any, waves: int) -> None:
        self._states = [start]
        self._numbers = {start: 0}
        self._of_wave = np.zeros(waves, np.int32)

    def advance(self, waves: Waves, block: Block, *context: Any) -> None:
        old = self._of_wave[waves.rows]
        if old.min() == old.max():
            self._of_wave[waves.rows] = self._next(int(old[0]), 0, block, context)
            return
        numbers, rows, which = np.unique(old, return_index=True, return_inverse=True)
        new = [self._next(n, row, block, context) for n, row in zip(numbers, rows, strict=True)]
        self._of_wave[waves.rows] = np.array(new)[which]

    def states(self) -> list[Any]:
        return [self._states[number] for number in np.unique(self._of_wave)]

    def _next(self, number: int, row: int, block: Block, context: tuple[Any, ...]) -> int:
        old = self._states[number]
        try:
            state = _walk(old, block, *context)
        except Violation as violation:
            violation.row = int(row)
            raise
        if state not in self._numbers:
            self._numbers[state] = len(self._states)
            self._states.append(state)
        return self._numbers[state]
