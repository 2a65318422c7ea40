"""Time Hopper's plans on many shapes, and fit the formula that chooses among them."""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares
from tqdm import tqdm

from bench._layers import Layer, routing
from bench._measure import describe_gpu
from bench._weights import Weights, activations
from mxfp4_mm import _backends
from mxfp4_mm._backends.call import FUSED_ROTATIONS, Call, Gate, Rotation
from mxfp4_mm._backends.gpu import Gpu
from mxfp4_mm._backends.hopper import costs, plans
from mxfp4_mm._backends.plan import Plan
from mxfp4_mm._ops.mixture import OPERATION as EXPERTS
from mxfp4_mm._rotation import hadamard

# For each call, its plans: the kind of constants, the work of each product, and microseconds.
Times = list[list[tuple[str, list[costs.Work], float]]]
Run = Callable[[Plan], object]

# None of these is among the layers of the other benchmarks, which test the formula.
LAYERS = [
    *[(512, 2048), (576, 1536), (896, 4864), (1024, 4096), (1280, 8192), (1536, 8960)],
    *[(2048, 8192), (2304, 2304), (2560, 9728), (3584, 3584), (4096, 512), (4096, 4096)],
    *[(5120, 1024), (5120, 13824), (6144, 768), (7168, 18432), (8192, 2048), (10240, 5120)],
    *[(12288, 3072), (18944, 3584), (24576, 1536), (28672, 8192), (2048, 512), (8192, 512)],
    *[(640, 6144), (768, 5120), (1152, 6912)],
]
ROWS = [2, 7, 16, 32, 48, 64, 80, 128, 160, 256, 320, 448, 640, 1024, 1280, 1800, 2500, 3500, 6000]
MIXTURES = [
    *(Layer(64, 6, 2048, 1408), Layer(64, 8, 2048, 1024), Layer(16, 2, 4096, 6400)),
    *(Layer(128, 8, 4096, 1536), Layer(256, 10, 2048, 512), Layer(16, 1, 5120, 4096)),
    *(Layer(8, 2, 6144, 8192), Layer(40, 1, 5120, 1536), Layer(32, 8, 1024, 512)),
]
TOKENS = [1, 2, 3, 6, 12, 24, 48, 100, 200, 400, 1000, 3000]
UNITS = 132
_WORTH_TIMING, _MOST_TIMED = 1.6, 16  # times the present lowest cost; and plans of one kind
_RUNS, _MOST_ROWS_BY_RECIPE = 5, 256


def calls_of(n: int, k: int) -> list[Call]:
    """The product with FP8 allowed, which has every plan; the other recipes; and the gradient."""
    few = [m for m in ROWS if m <= _MOST_ROWS_BY_RECIPE]
    wide = [width for width in FUSED_ROTATIONS[1:] if k % width == 0]
    return [
        *(Call(m, n, k, exact=False) for m in ROWS),
        *(Call(m, n, k, "bf16") for m in few),
        *(Call(m, n, k, rotation=Rotation(32, torch.float32)) for m in few[::2]),
        *(Call(m, n, k, rotation=Rotation(it, torch.float32)) for m in few[:5:2] for it in wide),
        *(Call(m, k, n, "bf16", transposed=True) for m in ROWS[2::2]),
    ]


def _mean_of_two(gpu: Gpu, call: Call, layers: list[Weights]) -> tuple[Call, Run, float]:
    """A product follows another as often as it starts on an idle chip, so both count."""
    a = activations(call.m, call.k)
    rotation = hadamard(call.rotation.width).matrix.cuda() if call.rotation else None
    names, shape = ("a", "b", "scales", "rotation", "c"), (call.m, call.n)

    def run(plan: Plan) -> None:
        for weights in layers:
            gpu.run(call, plan, names, (a, *weights.packed, rotation, None), shape)

    return call, run, 1 / len(layers)


def cases(gpu: Gpu) -> Iterator[tuple[Call, Run, float]]:
    """Each call, what runs it, and the share of that run's time which is the call's."""
    for n, k in LAYERS:
        layers = [Weights(n, k), Weights(n, k)]
        yield from (_mean_of_two(gpu, call, layers) for call in calls_of(n, k))
    for layer in MIXTURES:
        up = Weights(layer.experts, 2 * layer.inner, layer.hidden).packed
        down = Weights(layer.experts, layer.hidden, layer.inner).packed
        for index, count in enumerate(TOKENS):
            chosen, hidden = routing(layer, count, index % 2 == 1), activations(count, layer.hidden)
            tensors = hidden, chosen, activations(*chosen.shape), *up, None, None, *down, None, None
            call, shape = EXPERTS.describe(*tensors, "bf16", *Gate())
            run = partial(gpu.run, call, names=EXPERTS.names, tensors=(*tensors, None), shape=shape)
            yield call, run, 1


def worth_timing(call: Call) -> list[Plan]:
    """Of a layer's many plans, each first product with its best second, and the other way round."""
    cost = plans.sensible(call, UNITS)
    ranked = sorted(cost, key=cost.__getitem__)
    lowest = next(cost[plan] for plan in ranked if plan.kernel != "pipelined_fp8")
    worst_first = [plan for plan in reversed(ranked) if cost[plan] < _WORTH_TIMING * lowest]
    kept = {*{it._replace(then=None): it for it in worst_first}.values()}
    kept |= {*{it.then: it for it in worst_first}.values()}
    by_kind = defaultdict(list)
    for plan in filter(kept.__contains__, ranked):
        by_kind[costs.kind_of(plan, call)].append(plan)
    return [plan for own in by_kind.values() for plan in own[:_MOST_TIMED]]


def works_of(plan: Plan, call: Call) -> list[costs.Work]:
    parts = zip(plan.parts, call.products, strict=True)
    return [costs.work_of(own, product, UNITS) for own, product in parts]


def measure() -> Times:
    times, gpu = [], _backends.gpu_of(torch.device("cuda", 0))
    assert gpu
    for call, run, share in tqdm(cases(gpu), describe_gpu()):
        timed = worth_timing(call)
        for plan in timed:
            run(plan)
        medians = gpu.runtime.cold_times([partial(run, plan) for plan in timed], _RUNS)
        rows = zip(timed, medians, strict=True)
        times.append([(costs.kind_of(it, call), works_of(it, call), us * share) for it, us in rows])
    return times


def fit(times: Times) -> dict[str, costs.Costs]:
    """Least relative error, in which a plan counts for more the closer it came to winning."""
    rows = defaultdict(list)
    for of_call in times:
        exact = [us for kind, _, us in of_call if kind != "pipelined_fp8"]
        for kind, works, us in of_call:
            rows[kind].append((works, us, min(min(exact, default=us) / us, 1) ** 3))
    return {kind: _fit_one(*map(np.array, zip(*own, strict=True))) for kind, own in rows.items()}


def _fit_one(works: np.ndarray, measured: np.ndarray, weights: np.ndarray) -> costs.Costs:
    def errors(values: np.ndarray) -> np.ndarray:
        return weights * np.log(costs.Costs(*values).of(costs.Work(*works.T)).sum(0) / measured)

    start = [5.0] + [0.3] * (len(costs.Costs._fields) - 1)
    found = least_squares(errors, start, bounds=(0, np.inf), loss="soft_l1", f_scale=0.03)
    matters = found.jac.any(0)  # the others are still as they started
    return costs.Costs(*(round(value, 3) for value in (found.x * matters).tolist()))


def regrets(times: Times, fitted: dict[str, costs.Costs]) -> list[float]:
    """For each call, the time of the plan that the formula picks over that of the fastest."""

    def cost(row: tuple[str, list[costs.Work], float]) -> float:
        return sum(fitted[row[0]].of(costs.Work(*work)) for work in row[1])

    return [min(rows, key=cost)[2] / min(us for *_, us in rows) for rows in times]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.costs", description=__doc__)
    parser.add_argument("times", type=Path, help="a JSON file; if it exists, nothing is timed")
    path = parser.parse_args().times
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure()))
    times = json.loads(path.read_bytes())
    fitted = fit(times)
    print("kind", *costs.Costs._fields, sep=",")  # as costs.csv has them
    for kind, constants in sorted(fitted.items()):
        print(kind, *(f"{value:g}" for value in constants), sep=",")
    ratios = regrets(times, fitted)
    mean, worst = statistics.geometric_mean(ratios), max(ratios)
    print(f"The chosen plan takes {mean:.3f} times the best one's time, and at worst {worst:.2f}.")


if __name__ == "__main__":
    main()
