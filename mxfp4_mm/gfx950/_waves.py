"""The registers of a batch of waves, and which of those waves are executing."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ._hardware import LANES, POISON

if TYPE_CHECKING:
    from ._memory import GlobalMemory, Lds, Scratch

Array = np.ndarray
Rows = slice | np.ndarray
"""Some of a batch's waves, in order. A slice where possible, since NumPy then copies nothing."""

# Registers share one numbering: the scalar ones as the hardware encodes them, then the vector ones.
VCC, M0, EXEC, VECTOR = 106, 124, 126, 128
SCC, SATURATE = 125, 123  # two flags, in places that no kernel uses; SATURATE is MODE.FP16_OVFL
LANE = np.arange(LANES)


def lanes_of(mask: Array) -> Array:
    """A mask in two scalar registers, [2, waves, 1], as booleans, [waves, lanes]."""
    words = np.ascontiguousarray(mask[:, :, 0].T)
    return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)


def mask_of(lanes: Array) -> Array:
    """The reverse of `lanes_of`."""
    return np.packbits(lanes, axis=1, bitorder="little").view(np.uint32).T[:, :, None]


class Waves:
    """Instructions act on the waves in `rows`, and in those on the lanes in `active`.

    A vector value has the shape [waves, lanes] and a scalar one [waves, 1], so they broadcast.
    """

    def __init__(
        self, count: int, vector_registers: int, memory: GlobalMemory, lds: Lds, scratch: Scratch
    ) -> None:
        poison = POISON * 0x01010101
        self.scalar = np.full((VECTOR, count, 1), poison, np.uint32)
        self.vector = np.full((vector_registers, count, LANES), poison, np.uint32)
        self.memory, self.lds, self.scratch = memory, lds, scratch
        self.rows: Rows = slice(None)
        self.indices = np.arange(count)
        """`rows`, always as an array."""
        self.active: Array | None = None
        """None if every lane is."""

    def select(self, indices: Array) -> None:
        first, last = int(indices[0]), int(indices[-1])
        self.indices = indices
        self.rows = slice(first, last + 1) if last - first + 1 == len(indices) else indices
        mask = self.scalar[EXEC : EXEC + 2, self.rows]
        self.active = None if mask.min() == 0xFFFFFFFF else lanes_of(mask)

    def spread(self, value: Array) -> Array:
        """The value with an item for each lane of each selected wave."""
        shape = (len(self.indices), LANES)
        return value if value.shape == shape else np.broadcast_to(value, shape)

    def only_active(self, value: Array) -> Array:
        """The value in the active lanes, and zero in the others."""
        return self.spread(value if self.active is None else value * self.active)
