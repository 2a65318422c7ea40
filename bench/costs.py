"""Time every Hopper plan on many shapes, and fit the formula that chooses gemm's plan."""

import argparse
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

import submission
from bench._measure import describe_gpu
from mxfp4_mm._hopper import costs, heuristics
from mxfp4_mm._hopper.plans import Mode, Plan

Shape = tuple[int, int, int]
Times = dict[Shape, dict[Plan, float]]

# None of these is among the layers of `bench.speed --sweep`, which tests the formula.
LAYERS = [
    *[(512, 2048), (576, 1536), (896, 4864), (1024, 4096), (1280, 8192), (1536, 8960)],
    *[(2048, 8192), (2304, 2304), (2560, 9728), (3584, 3584), (4096, 512), (4096, 4096)],
    *[(5120, 1024), (5120, 13824), (6144, 768), (7168, 18432), (8192, 2048), (10240, 5120)],
    *[(12288, 3072), (18944, 3584), (24576, 1536), (28672, 8192), (2048, 512), (8192, 512)],
]
ROWS = [2, 12, 28, 40, 64, 80, 128, 160, 256, 320, 448, 640, 1024, 1280, 2500, 6000]
UNITS = 132
_FAMILIES = heuristics.families(exact=False)
_WORTH_TIMING = 1.6  # times the lowest cost, by the present formula
_RUNS = 21
_FILL_VALUES = 3 << 24  # four times the L2, and slower to write than a call is to queue


def queued_times_us(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Cold times, much quicker to take than the evaluator's, as nothing waits between calls."""
    fill = torch.empty(_FILL_VALUES, device="cuda")
    events = defaultdict(list)
    for _ in range(_RUNS):
        for index in random.sample(range(len(calls)), len(calls)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            fill.normal_()
            start.record(), calls[index](), end.record()
            events[index].append((start, end))
    torch.cuda.synchronize()
    return [
        statistics.median(start.elapsed_time(end) for start, end in events[index]) * 1e3
        for index in range(len(calls))
    ]


def measure() -> Times:
    times = {}
    for n, k in tqdm(LAYERS, describe_gpu()):
        tallest, *weights = submission._trial_inputs(max(ROWS), n, k, torch.device("cuda"))
        for m in ROWS:
            every = heuristics.sensible(m, n, k, UNITS, _FAMILIES)
            cost = {plan: costs.cost_of(plan, m, n, k, UNITS) for plan in every}
            limit = _WORTH_TIMING * min(cost[plan] for plan in cost if plan.mode == "ROUNDED")
            plans = [plan for plan in cost if cost[plan] < limit]
            calls = [partial(submission.run, plan, tallest[:m], *weights) for plan in plans]
            times[m, n, k] = dict(zip(plans, queued_times_us(calls), strict=True))
    return times


def fit(times: Times) -> dict[tuple[type[Plan], Mode], costs.Costs]:
    """Least relative error, in which a plan counts for more the closer it came to winning."""
    rows = defaultdict(list)
    for shape, by_plan in times.items():
        best = min(us for plan, us in by_plan.items() if plan.mode == "ROUNDED")
        for plan, us in by_plan.items():
            weight = min(best / us, 1) ** 3
            rows[type(plan), plan.mode].append((*costs.work_of(plan, *shape, UNITS), us, weight))
    return {key: _fit_one(torch.tensor(table, dtype=torch.float64)) for key, table in rows.items()}


def _fit_one(table: torch.Tensor) -> costs.Costs:
    *work, measured, weights = table.T
    logs = torch.tensor([5.0] + [0.3] * (len(costs.Costs._fields) - 1)).double().log()
    optimiser = torch.optim.LBFGS(
        [logs.requires_grad_()], max_iter=300, line_search_fn="strong_wolfe"
    )

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        errors = (costs.Costs(*logs.exp()).of(costs.Work(*work)) / measured).log()
        total = (weights * errors.hypot(torch.tensor(0.03))).sum()
        total.backward()
        return total

    optimiser.step(loss)
    return costs.Costs(*(round(value, 3) for value in logs.exp().tolist()))


def save(times: Times, path: Path) -> None:
    rows = [[shape, {str(plan): us for plan, us in row.items()}] for shape, row in times.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(rows))


def load(path: Path) -> Times:
    times = {}
    for (m, n, k), row in json.loads(path.read_bytes()):
        every = heuristics.sensible(m, n, k, UNITS, _FAMILIES)
        times[m, n, k] = {plan: row[str(plan)] for plan in every if str(plan) in row}
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.costs", description=__doc__)
    parser.add_argument("times", type=Path, help="a JSON file; if it exists, nothing is timed")
    path = parser.parse_args().times
    if not path.exists():
        save(measure(), path)
    times = load(path)
    fitted = fit(times)
    for (kind, mode), constants in fitted.items():
        print(f'    ({kind.__name__}, "{mode}"): Costs{tuple(constants)},')

    def over_best(shape: Shape, row: dict[Plan, float]) -> float:
        cost = {it: fitted[type(it), it.mode].of(costs.work_of(it, *shape, UNITS)) for it in row}
        return row[min(cost, key=cost.__getitem__)] / min(row.values())

    ratios = [over_best(shape, row) for shape, row in times.items()]
    mean, worst = statistics.geometric_mean(ratios), max(ratios)
    print(f"The chosen plan takes {mean:.3f} times the best one's time, and at worst {worst:.2f}.")


if __name__ == "__main__":
    main()
