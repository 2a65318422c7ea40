"""A batch of waves: their registers, and the memories that they reach."""

from __future__ import annotations

import numpy as np

from .._hardware import LANES, POISON
from .clock import Clock
from .events import Observer
from .flat import FlatMemory
from .local_memory import Lds, Scratch
from .memory import GlobalMemory
from .selection import Array, Selection
from .steps import EXEC, VECTOR, Step


def lanes_of(mask: Array) -> Array:
    """A mask in two scalar registers, [2, waves, 1], as booleans, [waves, lanes]."""
    words = np.ascontiguousarray(mask[:, :, 0].T)
    return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)


def mask_of(lanes: Array) -> Array:
    """The reverse of `lanes_of`."""
    return np.packbits(lanes, axis=1, bitorder="little").view(np.uint32).T[:, :, None]


class Waves(Selection):
    """Instructions act on the waves in `rows`, and in those on the lanes in `active`."""

    def __init__(
        self,
        count: int,
        vector_registers: int,
        memory: GlobalMemory,
        lds: Lds,
        scratch: Scratch,
        observer: Observer,
        clock: Clock,
    ) -> None:
        super().__init__(count)
        poison = POISON * 0x01010101
        self.scalar = np.full((VECTOR, count, 1), poison, np.uint32)
        self.vector = np.full((vector_registers, count, LANES), poison, np.uint32)
        self.memory, self.lds, self.scratch, self.clock = memory, lds, scratch, clock
        self.flat = FlatMemory(memory, lds, scratch)
        self._observer = observer

    def select(self, indices: Array) -> None:
        first, last = int(indices[0]), int(indices[-1])
        self.indices = indices
        self.rows = slice(first, last + 1) if last - first + 1 == len(indices) else indices
        mask = self.scalar[EXEC : EXEC + 2, self.rows]
        self.active = None if mask.min() == 0xFFFFFFFF else lanes_of(mask)

    def state(self, indices: Array) -> list[Array]:
        """All that these waves can read and change, but for global memory."""
        memories = self.lds.content.data, self.scratch.content.data, np.array(self.clock.reads)
        return [self.scalar[:, indices], self.vector[:, indices], *memories]

    def control_caches(self, step: Step) -> None:
        """The machine has no caches, so only observers care."""
        self._observer.cache_control(self, step)
