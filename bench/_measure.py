"""Timing that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
import triton

from mxfp4_mm._evaluator.timing import cold_time_ns

RUNS = 40
Key = TypeVar("Key")


def describe_gpu() -> str:
    """Name the GPU and the software, or exit if there is no GPU to time on."""
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an AMD MI355X or an NVIDIA Hopper GPU.")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def cold_medians_us(
    calls: Mapping[Key, Callable[[], object]], runs: int = RUNS
) -> dict[Key, float]:
    """Median cold-cache GPU times. The calls take turns, so that drift hits all of them alike."""
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(runs):
        for key, call in calls.items():
            times[key].append(cold_time_ns(call))
    return {key: round(statistics.median(own) / 1e3, 3) for key, own in times.items()}


def graphed(call: Callable[[], object]) -> Callable[[], object]:
    """The same work, replayed from a graph, as a server would run it."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def require_close(name: str, output: torch.Tensor, expected: torch.Tensor) -> None:
    """By norm, as the peers may add partial sums in bfloat16."""
    error = float((output.float() - expected.float()).norm() / expected.float().norm())
    if not error < 0.02:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.3g}")


def print_row(label: str, times: Mapping[str, float], ratio: float) -> None:
    cells = (f"{name} {us:7.1f}" for name, us in times.items())
    print(label.ljust(30), *cells, f"ratio {ratio:.3f}", sep="  ", flush=True)


def print_ratios(title: str, ratios: Sequence[float]) -> None:
    print(f"{title}: geomean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.3f}")


def host_median_us(call: Callable[[], object]) -> float:
    """Median time that the caller waits, over too few calls to fill the GPU's queue."""
    torch.cuda.synchronize()
    times = []
    for _ in range(100):
        start = time.perf_counter_ns()
        call()
        times.append(time.perf_counter_ns() - start)
    return round(statistics.median(times) / 1e3, 1)
