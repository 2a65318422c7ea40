"""Counts how often a wave must sit out a trip to memory, and what it overlaps with those trips."""

from __future__ import annotations

from typing import NamedTuple

from .._isa import Step, Unit
from .waits import MAX_VECTOR_MEMORY, newest


class Latency(NamedTuple):
    """A load belongs to trip n + 1 if the wave had waited for one of trip n when it issued it."""

    trips: int = 0
    argument_trips: int = 0
    exposed: int = 0
    """Matrix instructions that ran with no load in flight, before some later load."""

    in_flight: tuple[int, ...] = ()
    """The trip of each outstanding vector memory instruction, or 0 for a store."""
    scalar_trip: int = 0
    awaits_arguments: bool = False
    idle_matrix: int = 0
    """Those since the last load, which count as exposed only if another load follows."""

    def after(self, step: Step, scalar_tensor_loads: frozenset[Step]) -> Latency:
        if step.unit is Unit.VECTOR_MEMORY:
            queue = newest((*self.in_flight, (self.trips + 1) * step.loads), MAX_VECTOR_MEMORY)
            if not step.loads:
                return self._replace(in_flight=queue)
            exposed = self.exposed + self.idle_matrix
            return self._replace(in_flight=queue, exposed=exposed, idle_matrix=0)
        if step in scalar_tensor_loads:
            return self._replace(scalar_trip=self.trips + 1)
        if step.unit is Unit.SCALAR_MEMORY:
            return self._replace(awaits_arguments=True)
        if step.unit is Unit.MATRIX and not any(self.in_flight):
            return self._replace(idle_matrix=self.idle_matrix + 1)
        vmcnt, lgkmcnt = step.waits_for
        state = self
        if vmcnt is not None:
            queue = newest(self.in_flight, vmcnt)
            arrived = self.in_flight[: len(self.in_flight) - len(queue)]
            state = state._replace(in_flight=queue, trips=max((self.trips, *arrived)))
        if lgkmcnt == 0:
            state = state._replace(
                trips=max(state.trips, self.scalar_trip),
                argument_trips=self.argument_trips + self.awaits_arguments,
                awaits_arguments=False,
            )
        return state
