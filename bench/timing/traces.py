"""What the timing model is given for a row: recorded once, and then read from a folder."""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from bench.timing.rows import Time
from mxfp4_mm.gfx950 import emulate
from mxfp4_mm.gfx950._timing import timers
from mxfp4_mm.gfx950._timing.costs import DEFAULT, Costs
from mxfp4_mm.gfx950._timing.trace import Trace, Work

Launcher = Callable[[Time], object]


def record(row: Time, launch: Launcher) -> list[Work]:
    # Some of the measured kernels read past a ragged tensor, which the chip survives.
    with emulate(keep_going=True) as chip:
        launch(row)
    return chip._history.work()


def file_of(row: Time, folder: Path) -> Path:
    identity = repr((row.m, row.n, row.k, row.kernel, row.source, row.measured))
    return folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.pickle"


def recorded(row: Time, launch: Launcher, folder: Path) -> list[Work]:
    file = file_of(row, folder)
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(".part")
        unfinished.write_bytes(pickle.dumps(record(row, launch)))
        unfinished.replace(file)
    return pickle.loads(file.read_bytes())


def estimate(row: Time, work: Sequence[Work], costs: Costs = DEFAULT) -> float:
    """What the row's timer would read."""
    if not row.is_event:
        return timers.profiler_time(cast(Trace, work[0]), costs)
    time = timers.event_time(timers.cold_stages(work, costs), costs)
    return time * costs["ranked"] if row.timer == "event-ranked" else time
