"""Time every Hopper plan on many shapes, and fit the formula that chooses gemm's plan."""

import argparse
import json
import statistics
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares
from tqdm import tqdm

from bench._measure import describe_gpu
from mxfp4_mm import _backends
from mxfp4_mm._backends import tuner
from mxfp4_mm._backends.call import Call
from mxfp4_mm._backends.hopper import costs, plans
from mxfp4_mm._backends.plan import Plan

Times = dict[Call, dict[Plan, float]]

# None of these is among the layers of `bench.speed --sweep`, which tests the formula.
LAYERS = [
    *[(512, 2048), (576, 1536), (896, 4864), (1024, 4096), (1280, 8192), (1536, 8960)],
    *[(2048, 8192), (2304, 2304), (2560, 9728), (3584, 3584), (4096, 512), (4096, 4096)],
    *[(5120, 1024), (5120, 13824), (6144, 768), (7168, 18432), (8192, 2048), (10240, 5120)],
    *[(12288, 3072), (18944, 3584), (24576, 1536), (28672, 8192), (2048, 512), (8192, 512)],
]
ROWS = [2, 12, 28, 40, 64, 80, 128, 160, 256, 320, 448, 640, 1024, 1280, 2500, 6000]
UNITS = 132
_WORTH_TIMING = 1.5  # times the lowest cost, by the present formula
_RUNS = 7


def calls_of(n: int, k: int) -> list[Call]:
    """The product with FP8 allowed, which has every plan, and its input's gradient."""
    forward = [Call(m, n, k, exact=False) for m in ROWS]
    return forward + [Call(m, k, n, "bf16", transposed=True) for m in ROWS[1::2]]


def best_exact(by_plan: dict[Plan, float]) -> float:
    return min(value for plan, value in by_plan.items() if plan.kernel != "pipelined_fp8")


def measure() -> Times:
    times, gpu = {}, _backends.gpu_of(torch.device("cuda", 0))
    assert gpu
    for n, k in tqdm(LAYERS, describe_gpu()):
        tallest, *weights = tuner.trial_inputs(Call(max(ROWS), n, k), gpu.runtime.device)
        gradients = torch.randn(max(ROWS), n, dtype=torch.bfloat16, device="cuda")
        for call in calls_of(n, k):
            cost = {plan: costs.cost_of(plan, call, UNITS) for plan in plans.sensible(call, UNITS)}
            timed = [plan for plan in cost if cost[plan] < _WORTH_TIMING * best_exact(cost)]
            a = (gradients if call.transposed else tallest)[: call.m]
            runs = [partial(tuner.run, gpu, call, plan, a, *weights) for plan in timed]
            for run in runs:
                run()
            times[call] = dict(zip(timed, gpu.runtime.cold_times(runs, _RUNS), strict=True))
    return times


def fit(times: Times) -> dict[str, costs.Costs]:
    """Least relative error, in which a plan counts for more the closer it came to winning."""
    rows = defaultdict(list)
    for call, by_plan in times.items():
        for plan, us in by_plan.items():
            weight = min(best_exact(by_plan) / us, 1) ** 3
            rows[plan.kernel].append((*costs.work_of(plan, call, UNITS), us, weight))
    return {kernel: _fit_one(np.array(table)) for kernel, table in rows.items()}


def _fit_one(table: np.ndarray) -> costs.Costs:
    *work, measured, weights = table.T

    def errors(values: np.ndarray) -> np.ndarray:
        return weights * np.log(costs.Costs(*values).of(costs.Work(*work)) / measured)

    start = [5.0] + [0.3] * (len(costs.Costs._fields) - 1)
    found = least_squares(errors, start, bounds=(0, np.inf), loss="soft_l1", f_scale=0.03)
    return costs.Costs(*(round(value, 3) for value in found.x.tolist()))


def save(times: Times, path: Path) -> None:
    rows = [[call, [*row.items()]] for call, row in times.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(rows))


def load(path: Path) -> Times:
    return {
        Call(*call): {Plan(*plan)._replace(options=tuple(plan[3])): us for plan, us in row}
        for call, row in json.loads(path.read_bytes())
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.costs", description=__doc__)
    parser.add_argument("times", type=Path, help="a JSON file; if it exists, nothing is timed")
    path = parser.parse_args().times
    if not path.exists():
        save(measure(), path)
    times = load(path)
    fitted = fit(times)
    for kernel, constants in fitted.items():
        print(f'    "{kernel}": Costs{tuple(constants)},')

    def over_best(call: Call, row: dict[Plan, float]) -> float:
        cost = {it: fitted[it.kernel].of(costs.work_of(it, call, UNITS)) for it in row}
        return row[min(cost, key=cost.__getitem__)] / min(row.values())

    ratios = [over_best(call, row) for call, row in times.items()]
    mean, worst = statistics.geometric_mean(ratios), max(ratios)
    print(f"The chosen plan takes {mean:.3f} times the best one's time, and at worst {worst:.2f}.")


if __name__ == "__main__":
    main()
