"""Counts how often a wave must sit out a trip to memory, and what it overlaps with those trips."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from .._machine.events import GlobalAccess, Observer
from .._machine.selection import Array, Selection
from .._machine.steps import Block, Step, Unit
from .paths import Paths
from .queues import Queues

_ARGUMENTS = -1


class Latency(NamedTuple):
    """A load belongs to trip n + 1 if the wave had waited for one of trip n when it issued it."""

    trips: int = 0
    argument_trips: int = 0
    exposed: int = 0
    """Matrix instructions that ran with no load in flight, before some later load."""

    in_flight: Queues = Queues()
    """The trip of each load from a tensor, `_ARGUMENTS` for other scalar loads, and else 0."""
    idle_matrix: int = 0
    """Those since the last load, which count as exposed only if another load follows."""

    def after(self, step: Step, scalar_tensor_loads: frozenset[Step]) -> Latency:
        before = self.in_flight
        if step.unit is Unit.MATRIX and not any(before.vector):
            return self._replace(idle_matrix=self.idle_matrix + 1)
        if step.unit is Unit.SCALAR_MEMORY and not step.reads_clock:
            trip = self.trips + 1 if step in scalar_tensor_loads else _ARGUMENTS
            return self._replace(in_flight=before.after(step, trip))
        if step.unit is Unit.VECTOR_MEMORY:
            state = self._replace(in_flight=before.after(step, (self.trips + 1) * step.loads))
            if not step.loads:
                return state
            return state._replace(exposed=self.exposed + self.idle_matrix, idle_matrix=0)
        if step.waits_for == (None, None):
            return self
        left = before.after(step, 0)
        arrived = [
            trip
            for old, new in zip(before, left, strict=True)
            for trip in old[: len(old) - len(new)]
        ]
        return self._replace(
            in_flight=left,
            trips=max((self.trips, *arrived)),
            argument_trips=self.argument_trips + (_ARGUMENTS in arrived),
        )


@lru_cache(maxsize=8192)
def _walk(state: Latency, block: Block, scalar_tensor_loads: frozenset[Step]) -> Latency:
    for step in block.steps:
        state = state.after(step, scalar_tensor_loads)
    return state


class LatencyCount(Observer):
    def __init__(self) -> None:
        self.ends: set[Latency] = set()
        """The states in which waves ended."""
        self._scalar_tensor_loads: frozenset[Step] = frozenset()

    def begin_batch(self, workgroups: Array, waves_each: int) -> None:
        self._paths = Paths(Latency(), len(workgroups) * waves_each)

    def global_access(self, waves: Selection, access: GlobalAccess) -> None:
        if access.step.unit is Unit.SCALAR_MEMORY and any(
            part.region.tensor_size is not None for part in access.parts
        ):
            self._scalar_tensor_loads |= {access.step}

    def leave_block(self, waves: Selection, block: Block) -> None:
        self._paths.advance(waves, lambda old, _: _walk(old, block, self._scalar_tensor_loads))

    def end_batch(self) -> None:
        self.ends.update(self._paths.states())
