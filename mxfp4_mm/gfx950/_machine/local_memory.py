"""A workgroup's LDS and a lane's scratch, each checked against its bounds."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._fault import Violation
from .._hardware import LANES, POISON
from .events import LdsAccess, Observer, Report, Use
from .regions import Bytes
from .selection import LANE, Array, Selection, chosen, first_true
from .steps import Step

_SLACK = 16  # lets inactive lanes read at address 0 even where there is no memory


class Scratch:
    """Each lane's private memory, where spills, indexed arrays and the call stack live."""

    def __init__(self, waves: int, size: int, observer: Observer) -> None:
        self._size, self._observer = size, observer
        self.content = Bytes(np.full(waves * LANES * size + _SLACK, POISON, np.uint8))

    def load(
        self, waves: Selection, step: Step, addresses: Array, lengths: Array, size: int
    ) -> Array:
        self._observer.scratch_access(waves, step, Use.READ, lengths)
        return self.content.gather(self._offsets(waves, addresses, lengths), size)

    def store(
        self, waves: Selection, step: Step, addresses: Array, lengths: Array, data: Array
    ) -> None:
        self._observer.scratch_access(waves, step, Use.WRITE, lengths)
        active = lengths > 0
        self.content.scatter(self._offsets(waves, addresses, lengths)[active], data[active])

    def _offsets(self, waves: Selection, addresses: Array, lengths: Array) -> Array:
        addresses = addresses * (lengths > 0)
        if (wrong := (addresses < 0) | (addresses + lengths > self._size)).any():
            row, lane = first_true(wrong)
            why = f"offset {addresses[row, lane]:,} of the lane's {self._size:,} bytes of scratch"
            raise Violation("out of bounds", why, row, lane)
        return (waves.indices[:, None] * LANES + LANE) * self._size + addresses


class Lds:
    """Every workgroup's LDS. Addresses are [waves, parts, lanes]: an instruction may have two."""

    def __init__(
        self, workgroups: int, waves_each: int, size: int, observer: Observer, report: Report
    ) -> None:
        self._size, self._observer, self._report = size, observer, report
        self.content = Bytes(np.full(workgroups * size + _SLACK, POISON, np.uint8))
        self._bases = (np.arange(workgroups * waves_each) // waves_each * size)[:, None, None]

    def read(self, waves: Selection, step: Step, addresses: Array, size: int) -> Array:
        offsets, active = self._announce(waves, step, Use.READ, addresses, size)
        data = self.content.gather(offsets, size)
        if active is not None:
            data[~active] = 0  # as the chip gives beyond the workgroup's LDS
        return data

    def write(self, waves: Selection, step: Step, addresses: Array, data: Array) -> None:
        offsets, active = self._announce(waves, step, Use.WRITE, addresses, data.shape[-1], data)
        self.content.scatter(offsets[chosen(active)], data[chosen(active)])

    def update(
        self,
        waves: Selection,
        step: Step,
        addresses: Array,
        function: Callable[..., Array],
        operands: Array,
    ) -> Array:
        offsets, active = self._announce(waves, step, Use.UPDATE, addresses, operands.itemsize)
        old = np.zeros(operands.shape[:2], operands.dtype)
        lanes = np.ones(old.shape, bool) if active is None else active[:, 0]
        old[lanes] = self.content.update(offsets[:, 0][lanes], function, operands[lanes])
        return old

    def _announce(
        self,
        waves: Selection,
        step: Step,
        use: Use,
        addresses: Array,
        size: int,
        data: Array | None = None,
    ) -> tuple[Array, Array | None]:
        """Offsets into the content, and the lanes that take part (None if all do)."""
        active = None
        if waves.active is not None:
            active = np.broadcast_to(waves.active[:, None], addresses.shape)
            addresses = addresses * active
        if int(addresses.max()) + size > self._size:
            inside = addresses.astype(np.int64) + size <= self._size
            if (wrong := ~inside if active is None else ~inside & active).any():
                row, part, lane = first_true(wrong)
                why = (
                    f"{size} bytes at address {addresses[row, part, lane]:,} "
                    f"of the workgroup's {self._size:,} bytes of LDS"
                )
                self._report(Violation("out of bounds", why, row, lane), step)
                active = inside if active is None else inside & active
                addresses = addresses * active
        pattern = addresses.view(np.int32)
        offsets = self._bases[waves.rows] + pattern
        if active is not None:
            pattern = np.where(active, pattern, -1)
        access = LdsAccess(step, use, pattern, size, self.content, offsets, data)
        self._observer.lds_access(waves, access)
        return offsets, active
