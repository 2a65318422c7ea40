"""What became of a case, as it travels from the worker to the reports."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

from mxfp4_mm._evaluator.timing import Stats


class Status(enum.Enum):
    """From best to worst."""

    PASS = "pass"
    NOT_EMULATED = "not emulated"  # stopped by what the emulator or this machine lacks
    FAIL = "fail"


def worst(statuses: Sequence[Status]) -> Status:
    return max(statuses, key=list(Status).index)


@dataclass(frozen=True)
class Estimated:
    """The timing model's answer for one call. It is never a measured time."""

    microseconds: float
    error: float  # the model's mean relative error on calls of this kind
    rough: tuple[str, ...]  # operations that have only a rough cost
    alternatives: tuple[float, ...] = ()  # under each other plausible set of the model's constants

    @property
    def range(self) -> tuple[float, float]:
        times = self.microseconds, *self.alternatives
        return min(times), max(times)

    @classmethod
    def geomean(cls, estimates: Sequence["Estimated"]) -> "Estimated":
        """Set by set, since the chip has one set of constants for all cases."""
        by_set = zip(*((it.microseconds, *it.alternatives) for it in estimates), strict=True)
        mean, *alternatives = map(geometric_mean, by_set)
        return cls(mean, max(it.error for it in estimates), (), tuple(alternatives))


@dataclass(frozen=True)
class Emulated:
    """One call on the emulator."""

    launches: list[dict[str, object]]
    instructions: int  # on the busiest CU, added up over the launches
    summary: str
    detail: str
    estimate: Estimated | None


@dataclass(frozen=True)
class Remarks:
    """What is worth saying of a case, whatever its status."""

    warnings: tuple[str, ...] = ()
    stand_ins: tuple[str, ...] = ()  # what plain torch computed in place of the runner's code


@dataclass
class Outcome:
    status: Status = Status.PASS
    error: str = ""
    plan: str = ""
    forced: str = ""
    stats: Stats | None = None
    emulated: Emulated | None = None
    profile: str = ""
    remarks: Remarks = field(default_factory=Remarks)

    @property
    def estimate(self) -> Estimated | None:
        return self.emulated.estimate if self.emulated else None
