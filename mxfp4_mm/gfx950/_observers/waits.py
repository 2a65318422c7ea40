"""Finds a register that is used before the `s_waitcnt` that covers its load."""

from __future__ import annotations

from typing import NamedTuple

from .._fault import Violation
from .._isa import Step, Unit

# A wave stalls rather than let a counter overflow.
MAX_VECTOR_MEMORY, MAX_LDS = 63, 15


def newest(queue: tuple, count: int | None) -> tuple:
    """What may still be outstanding, of operations that finish in order, after a wait."""
    return queue if count is None else queue[max(0, len(queue) - count) :]


class Outstanding(NamedTuple):
    """A wave's memory instructions that no wait has covered, oldest first."""

    vector: tuple[Step, ...] = ()
    lds: tuple[Step, ...] = ()
    scalar: tuple[Step, ...] = ()

    def after(self, step: Step) -> Outstanding:
        for queue, counter in zip(self, ("vmcnt", "lgkmcnt", "lgkmcnt"), strict=True):
            for load in queue:
                in_order = load.unit is step.unit and step.unit is not Unit.SCALAR_MEMORY
                if load.writes & (step.reads if in_order else step.reads | step.writes):
                    verb = "reads" if load.writes & step.reads else "overwrites"
                    why = (
                        f"it {verb} a register that {load.instruction} may not have filled yet: "
                        f"no s_waitcnt {counter} covers that load"
                    )
                    raise Violation("missing wait", why)
        if step.unit is Unit.VECTOR_MEMORY:
            return self._replace(vector=newest((*self.vector, step), MAX_VECTOR_MEMORY))
        if step.unit is Unit.LDS:
            return self._replace(lds=newest((*self.lds, step), MAX_LDS))
        if step.unit is Unit.SCALAR_MEMORY:
            return self._replace(scalar=(*self.scalar, step))
        vmcnt, lgkmcnt = step.waits_for
        # Scalar loads return in any order, so only a wait for zero covers one.
        scalar = () if lgkmcnt == 0 else self.scalar
        return Outstanding(newest(self.vector, vmcnt), newest(self.lds, lgkmcnt), scalar)
