"""The estimated time of a call."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from . import profile, timeline, timers
from .costs import DEFAULT, ROUGH_ERROR, TABLE, VALIDATED_ERROR, Costs, plausible_sets
from .trace import Work


class Estimate:
    """How long a call would take on an MI355X, by a model. It is never a measurement."""

    def __init__(self, work: Sequence[Work], costs: Costs = DEFAULT) -> None:
        self._work, self._costs = tuple(work), costs
        self._stages = timers.cold_stages(work, costs)

    @property
    def microseconds(self) -> float:
        """What the leaderboard's `benchmark` mode would read, with cold caches."""
        return timers.event_time(self._stages, self._costs)

    @property
    def ranked_microseconds(self) -> float:
        """What its ranked `leaderboard` mode would read."""
        return self.microseconds * self._costs["ranked"]

    @property
    def kernel_microseconds(self) -> float:
        """From the first wave's start to the last store, with the gaps between launches."""
        return self._stages[-1].end if self._stages else 0.0

    @property
    def error(self) -> float:
        """The model's mean relative error on calls of this kind. A rough cost makes it larger."""
        return ROUGH_ERROR if self.rough else VALIDATED_ERROR

    @property
    def rough(self) -> tuple[str, ...]:
        """The operations, such as torch's own, that are costed only by a launch and their bytes."""
        return tuple(stage.name for stage in self._stages if stage.replay is None)

    @property
    def rough_microseconds(self) -> float:
        """Their part of `kernel_microseconds`, with the gaps that their launches add."""
        lengths = [stage.length for stage in self._stages if stage.replay is None]
        gaps = min(len(lengths), len(self._stages[1:]))
        return sum(lengths) + gaps * self._costs["launch_gap"]

    def scaled(self, **factors: float) -> Estimate:
        """The same call, with each of the named constants of the model multiplied by a factor."""
        for name, factor in factors.items():
            if name not in TABLE:
                raise ValueError(f"the model has no constant {name!r}; it has {', '.join(TABLE)}")
            if not 0 < factor < math.inf:
                raise ValueError(f"{name}'s factor is {factor}, but must be positive and finite")
        costs = {name: value * factors.get(name, 1) for name, value in self._costs.items()}
        return Estimate(self._work, costs)

    @cached_property
    def alternatives(self) -> tuple[Estimate, ...]:
        """The same call under each other set of constants that fits the published times as well.

        Their order is the same for every call, so two calls can be compared set by set.
        """
        return tuple(
            self.scaled(**{name: costs[name] / DEFAULT[name] for name in TABLE})
            for costs in plausible_sets()
        )

    @property
    def range(self) -> tuple[float, float]:
        """The least and the greatest `microseconds`, of this estimate and its alternatives."""
        times = [estimate.microseconds for estimate in (self, *self.alternatives)]
        return min(times), max(times)

    def sensitivity(self) -> dict[str, tuple[float, float]]:
        """For each constant, `microseconds` with it alone at either end of its plausible values."""

        def at(name: str, end: Callable[..., float]) -> float:
            value = end(costs[name] for costs in (DEFAULT, *plausible_sets()))
            return self.scaled(**{name: value / DEFAULT[name]}).microseconds

        return {name: (at(name, min), at(name, max)) for name in TABLE}

    def profile(self, *, instructions: bool = False) -> str:
        """What bounds each launch, and where its waves' time goes.

        It lists the costliest source lines and instructions, or with `instructions` all of them.
        """
        return f"{self}\n{profile.text(self._stages, self.microseconds, instructions)}"

    def write_timeline(self, path: str | os.PathLike[str]) -> None:
        """Writes the waves of each launch's busiest CU, as JSON that ui.perfetto.dev opens."""
        Path(path).write_text(json.dumps(timeline.trace_events(self._stages)), encoding="utf-8")

    def __str__(self) -> str:
        text = f"estimated {self.microseconds:.2f} us (the model's mean error is {self.error:.1%})"
        if self.rough:
            text += f"; {self.rough_microseconds:.1f} us of it is only a rough cost, likely too low"
        return text

    def __repr__(self) -> str:
        return f"<Estimate: {self}>"
