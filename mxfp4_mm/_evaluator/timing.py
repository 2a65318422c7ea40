"""The leaderboard's cold-cache timer, and the statistics that it reports."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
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
        runs, std = len(times), float(np.std(times, ddof=1))
        return cls(runs, sum(times) / runs, std, std / math.sqrt(runs), min(times), max(times))


def sample(time_once: Callable[[], float], max_runs: int, keep_going: Callable[[], bool]) -> Stats:
    """From 3 to `max_runs` times, ending when the mean's error is under 0.1%, as officially."""
    times = [time_once() for _ in range(3)]
    stats = Stats.of(times)
    while stats.runs < max_runs and stats.err >= 0.001 * stats.mean and keep_going():
        times.append(time_once())
        stats = Stats.of(times)
    return stats


def paired_ratio(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """mean(second) / mean(first) and its standard error, from which shared drift cancels."""
    ratio = sum(second) / sum(first)
    residuals = [b - ratio * a for a, b in zip(first, second, strict=True)]
    return ratio, Stats.of(residuals).err / Stats.of(first).mean
