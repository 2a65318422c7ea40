"""The leaderboard's cold-cache timer, and the statistics that it reports."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

# Twenty times the H100's last-level cache and four times the MI355X's.
FLUSH_BYTES = 1 << 30


def cold_time_ns(call: Callable[[], object]) -> float:
    """The GPU time of one `call`, which starts with the caches full of other, dirty, data."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    # Nothing waits for the fill: the host queues the call while it runs, so host time is hidden.
    torch.randn(FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")
    start.record()
    call()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) * 1e6


@dataclass(frozen=True)
class Stats:
    """Times in nanoseconds, under the protocol's names. `err` is the mean's standard error."""

    runs: int
    mean: float
    std: float
    err: float
    best: float
    worst: float

    @classmethod
    def of(cls, times: Sequence[float]) -> "Stats":
        std = statistics.stdev(times)
        runs = len(times)
        return cls(
            runs, statistics.fmean(times), std, std / math.sqrt(runs), min(times), max(times)
        )
