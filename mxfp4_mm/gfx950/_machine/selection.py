"""Which of a batch's waves are executing, and which of their lanes."""

from __future__ import annotations

import numpy as np

from .._hardware import LANES

Array = np.ndarray
Rows = slice | np.ndarray
"""Some of a batch's waves, in order. A slice where possible, since NumPy then copies nothing."""

LANE = np.arange(LANES)


class Selection:
    """A vector value has the shape [waves, lanes] and a scalar one [waves, 1]: they broadcast."""

    def __init__(self, count: int) -> None:
        self.rows: Rows = slice(None)
        self.indices = np.arange(count)
        """`rows`, always as an array."""
        self.active: Array | None = None
        """[waves, lanes], or None if every lane is."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indices), LANES

    def spread(self, value: Array) -> Array:
        """The value with an item for each lane of each selected wave."""
        shape = self.shape
        return value if value.shape == shape else np.broadcast_to(value, shape)

    def only_active(self, value: Array) -> Array:
        """The value in the active lanes, and zero in the others."""
        return self.spread(value if self.active is None else value * self.active)


def is_small(array: Array) -> bool:
    """So that the number of NumPy's calls counts for more than the work that each does."""
    return array.size < 4096


def last_axis_of(array: Array) -> Array:
    """A copy with the first axis moved to the end, which NumPy is slow to make of a short axis."""
    moved = np.empty((*array.shape[1:], len(array)), array.dtype)
    for index, part in enumerate(array):
        moved[..., index] = part
    return moved


def first_true(lanes: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(lanes.argmax(), lanes.shape)))


def chosen(lanes: Array | None) -> Array | slice:
    """An index for a mask of lanes, in which None stands for all."""
    return slice(None) if lanes is None else lanes
