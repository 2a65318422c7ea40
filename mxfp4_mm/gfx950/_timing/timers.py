"""What a timer reads for a call: the launches' replays, the gaps between them, and its own part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .costs import SIZE, Costs
from .replay import Caches, Replay
from .trace import Operation, Trace, Work


class Stage(NamedTuple):
    """A launch within a call. Times are microseconds from the first one's start."""

    name: str
    start: float
    length: float
    replay: Replay | None
    """None for an operation that is costed only by its bytes."""

    @property
    def end(self) -> float:
        return self.start + self.length


def cold_stages(work: Sequence[Work], costs: Costs) -> list[Stage]:
    """The leaderboard's timer leaves the caches full of other data."""
    stages: list[Stage] = []
    caches = Caches()
    for item in work:
        start = _next_start(stages, costs)
        if isinstance(item, Operation):
            stages.append(Stage(item.name, start, _rough(item, costs), None))
        else:
            replay = Replay.of(item, costs, caches)
            stages.append(Stage(item.launch.kernel, start, replay.microseconds, replay))
            caches = caches.after(item)
    return stages


def _next_start(stages: Sequence[Stage], costs: Costs) -> float:
    if not stages:
        return 0.0
    # What sets the timer's floor holds up whatever follows the first launch, be it the timer's
    # end or a second launch. So a short first launch gains nothing, but a short later one does.
    end = _at_least(costs["timer_floor"] - costs["timer_offset"], stages[-1].end, costs)
    return end + costs["launch_gap"]


def event_time(stages: Sequence[Stage], costs: Costs) -> float:
    """What the leaderboard's benchmark reads."""
    if not stages:
        return costs["empty_call"]
    return _at_least(costs["timer_floor"], costs["timer_offset"] + stages[-1].end, costs)


def profiler_time(trace: Trace, costs: Costs) -> float:
    """A kernel's time as AITER's tuner takes it. Only the validation needs this timer."""
    rotated = SIZE["profiled_copies"] * sum(use.end - use.start for use in trace.tensors.values())
    # Half of the copies' lines stay in the last level when they just fill it.
    cached = float(np.clip(1.5 - rotated / SIZE["last_level_bytes"], 0, 1))
    kernel = Replay.of(trace, costs, Caches(cached)).microseconds
    return _at_least(costs["profiler_floor"], costs["profiler_offset"] + kernel, costs)


def _at_least(floor: float, time: float, costs: Costs) -> float:
    """A mean of noisy times bends towards a floor. So two kernels below it still do not tie."""
    rounding = costs["timer_rounding"]
    return floor + rounding * float(np.logaddexp(0, (time - floor) / rounding))


def _rough(operation: Operation, costs: Costs) -> float:
    """What the simplest kernel waits for, one thing after another, and the bytes at full speed."""
    cycles = (
        costs["argument_latency"]
        + costs["translation"]
        + costs["memory_latency"] * (operation.bytes_read > 0)
        + costs["l2_latency"]
        + operation.bytes_read * (1 + costs["allocation"]) / costs["memory_bandwidth"]
        + operation.bytes_written / costs["write_bandwidth"]
    )
    return cycles / costs["clock"]
