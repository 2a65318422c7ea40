"""Check and time the entry, its peers and the floor on the six benchmark shapes."""

import argparse
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import mxfp4_mm
import submission
from bench._measure import RUNS, cold_medians_us, describe_gpu, host_median_us
from bench._results import (
    CUBLAS,
    DOT_SCALED,
    FLOOR,
    GEMM,
    HUMMING,
    MISSING,
    OURS,
    PEERS,
    Results,
    Row,
)
from bench.chart import draw
from bench.peers import NotInstalled, cublas, dot_scaled, floor, humming
from reference import check_implementation, generate_input
from task import BENCHMARKS, TestSpec, input_t

Call = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Contender:
    prepare: Callable[[input_t], Call]
    check: Callable[[input_t, torch.Tensor], tuple[bool, str]] = check_implementation


CONTENDERS = {
    OURS: Contender(lambda data: partial(submission.custom_kernel, data)),
    GEMM: Contender(lambda data: partial(mxfp4_mm.gemm, data[0], data[3], data[4])),
    CUBLAS: Contender(cublas.prepare, cublas.check),
    HUMMING: Contender(humming.prepare, humming.check),
    DOT_SCALED: Contender(dot_scaled.prepare, dot_scaled.check),
    FLOOR: Contender(floor.prepare, floor.check),
}
SWEEP = tuple(
    TestSpec(m=2**power, n=n, k=k, seed=power)
    for n, k in ((7168, 2304), (4608, 7168), (2880, 2880))
    for power in range(11)
)


def checked_calls(
    contenders: Mapping[str, Contender], data: input_t
) -> tuple[dict[str, Call], dict[str, str]]:
    """Return the calls whose output is right, and for the other contenders the reason."""
    calls, untimed = {}, {}
    for name, contender in contenders.items():
        try:
            call = contender.prepare(data)
            passed, why = contender.check(data, call())
        except NotInstalled:
            passed, why = False, MISSING
        except Exception as error:  # one broken contender must not cost the others' figures
            passed, why = False, repr(error)
        if passed:
            calls[name] = call
        else:
            untimed[name] = why
    return calls, untimed


def measure(case: TestSpec, contenders: Mapping[str, Contender]) -> Row:
    data = generate_input(**case)
    calls, untimed = checked_calls(contenders, data)
    row = Row("{m} x {n} x {k}".format(**case), gpu_us=cold_medians_us(calls), untimed=untimed)
    if OURS in calls:
        row.plan = str(submission.best_plan(data[0], data[3], data[4]))
    row.host_us = {name: host_median_us(calls[name]) for name in (OURS, GEMM) if name in calls}
    return row


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.speed", description=__doc__)
    parser.add_argument(
        "--sweep",
        action="store_true",
        help="instead, m = 1, 2, 4, ... 1024 on three weight shapes, against cuBLAS alone",
    )
    parser.add_argument("--gemm", action="store_true", help="also time mxfp4_mm.gemm")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build"),
        metavar="FOLDER",
        help="where speed.json and speed.svg, or sweep.json, go (default: build)",
    )
    arguments = parser.parse_args()
    ours = [OURS, GEMM] if arguments.gemm else [OURS]
    names = [*ours, CUBLAS] if arguments.sweep else [*ours, *PEERS, FLOOR]
    results = Results(describe_gpu(), RUNS, names, rows=[])
    arguments.output.mkdir(parents=True, exist_ok=True)
    json_path = arguments.output / ("sweep.json" if arguments.sweep else "speed.json")

    for case in SWEEP if arguments.sweep else BENCHMARKS:
        row = measure(case, {name: CONTENDERS[name] for name in names})
        print(f"{row.label}: {row.plan}", file=sys.stderr, flush=True)
        results.rows.append(row)
        results.save(json_path)  # after each shape, so that an interrupted run keeps its figures
    print(results.table())
    if not arguments.sweep:
        draw(results, json_path.with_suffix(".svg"))
    return int(any(why != MISSING for row in results.rows for why in row.untimed.values()))


if __name__ == "__main__":
    sys.exit(main())
