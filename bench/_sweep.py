"""The shapes of `bench.speed --sweep`, and the ratios that sum its rows up."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from bench._results import CUBLAS, FP8, GEMM, HUMMING, HUMMING_FP8, TUNED, W4A16, Results, Row
from task import TestSpec

LAYERS = (3072, 1024), (7168, 2304), (2880, 2880), (14336, 4096), (4608, 7168), (3584, 18944)
ROWS = 1, 3, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1000, 1536, 2048, 3000, 4096, 8192
CONTENDERS = GEMM, TUNED, FP8, W4A16, CUBLAS, HUMMING, HUMMING_FP8
RUNS = 15


def cases(layers: Sequence[Sequence[int]]) -> list[TestSpec]:
    """Each layer is its n and k."""
    for n, k in layers:
        if min(n, k) < 1 or n % 16 or k % 64:
            raise ValueError(f"layer {n} x {k}: n must be a positive multiple of 16, and k of 64")
    return [TestSpec(m=m, n=n, k=k, seed=0) for n, k in layers for m in ROWS]


class Ratio(NamedTuple):
    """One contender's time over that of the fastest of some others, for some m."""

    title: str
    ours: str
    others: Sequence[str]
    covers: Callable[[int], bool] = lambda m: True

    def of(self, rows: Sequence[Row]) -> list[float]:
        """A row in which one of them was not timed is left out."""
        return [
            row.gpu_us[self.ours] / min(row.gpu_us[name] for name in self.others)
            for row in rows
            if self.covers(row.m) and {self.ours, *self.others} <= row.gpu_us.keys()
        ]


RATIOS = (
    Ratio("m up to 128", GEMM, (CUBLAS, HUMMING), lambda m: m <= 128),
    Ratio("m above 128", GEMM, (CUBLAS, HUMMING), lambda m: m > 128),
    Ratio("m above 128", FP8, (CUBLAS, HUMMING, HUMMING_FP8), lambda m: m > 128),
    Ratio("every m", W4A16, (HUMMING,)),
    Ratio("every m", GEMM, (CUBLAS,)),
    Ratio("every m", GEMM, (TUNED,)),
)


def summary(results: Results) -> str:
    lines = []
    for ratio in RATIOS:
        figures = "not timed"
        if values := ratio.of(results.rows):
            mean, worst = geometric_mean(values), max(values)
            figures = f"geomean {mean:.3f}, worst {worst:.3f}, on {len(values)} shapes"
        lines.append(f"{ratio.title}, {ratio.ours} over {' or '.join(ratio.others)}: {figures}")
    return "\n".join(lines)
