"""Proves that a batch will never end: a turn of all its waves has changed nothing."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from .._machine.selection import Array
from .._machine.waves import Waves
from .undo import Undo

_PATIENCE = 8  # rounds. A look costs a pass over the memories, so each waits twice as long


class Standstill:
    def __init__(self, waves: Waves, undo: Undo) -> None:
        self._waves, self._undo = waves, undo
        self._places: object = None
        self._rounds, self._next_look, self._digest = 0, _PATIENCE, b""

    def is_reached(self, cohorts: Sequence[Mapping[int, Array]]) -> bool:
        """Called after each round, with each cohort's waves by their next instruction."""
        places = [[(start, it.tobytes()) for start, it in ready.items()] for ready in cohorts]
        if places != self._places:
            self._places, self._rounds, self._next_look = places, 0, _PATIENCE
        self._rounds += 1
        if self._rounds < self._next_look:
            return False
        before, self._digest = self._digest, self._digest_of(cohorts)
        if self._rounds == self._next_look:
            return False
        self._next_look *= 2
        return before == self._digest

    def _digest_of(self, cohorts: Sequence[Mapping[int, Array]]) -> bytes:
        indices = np.concatenate([it for ready in cohorts for it in ready.values()])
        digest = hashlib.blake2b()
        for array in *self._waves.state(indices), *self._undo.written():
            digest.update(np.ascontiguousarray(array).data)
        return digest.digest()
