"""Check and time the entry, its peers and the floor on the six benchmark shapes."""

import argparse
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

import mxfp4_mm
import submission
from bench import _sweep
from bench._measure import RUNS, cold_medians_us, describe_gpu, host_median_us
from bench._results import (
    CUBLAS,
    DOT_SCALED,
    FLOOR,
    FP8,
    GEMM,
    HUMMING,
    HUMMING_FP8,
    MISSING,
    OURS,
    PEERS,
    TUNED,
    W4A16,
    Results,
    Row,
)
from bench.chart import draw
from bench.peers import NotInstalled, cublas, dot_scaled, floor, humming
from mxfp4_mm import _backends
from mxfp4_mm._backends import tuner
from mxfp4_mm._backends.call import Call as Product
from reference import check_implementation, generate_input
from task import BENCHMARKS, TestSpec, input_t

Call = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Contender:
    prepare: Callable[[input_t], Call]
    check: Callable[[input_t, torch.Tensor], tuple[bool, str]] = check_implementation


def _gemm(data: input_t, **options: Any) -> Call:
    return partial(mxfp4_mm.gemm, data[0], data[3], data[4], **options)


def _tuned(data: input_t) -> Call:
    """The plan that `tune` would store, which is not stored, so that `gemm` stays untuned."""
    a, _, _, b, scales = data
    gpu, product = _backends.gpu_of(a.device), Product(len(a), len(b), a.shape[1])
    assert gpu, "generate_input makes its tensors on the GPU"
    return partial(tuner.run, gpu, product, tuner.winner(gpu, product), a, b, scales)


CONTENDERS = {
    OURS: Contender(lambda data: partial(submission.custom_kernel, data)),
    GEMM: Contender(_gemm),
    TUNED: Contender(_tuned),
    FP8: Contender(partial(_gemm, exact=False)),
    W4A16: Contender(partial(_gemm, activations="bf16"), cublas.check),
    CUBLAS: Contender(cublas.prepare, cublas.check),
    HUMMING: Contender(humming.prepare, humming.check),
    HUMMING_FP8: Contender(partial(humming.prepare, fp8=True), humming.check_fp8),
    DOT_SCALED: Contender(dot_scaled.prepare, dot_scaled.check),
    FLOOR: Contender(floor.prepare, floor.check),
}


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


def measure(case: TestSpec, contenders: Mapping[str, Contender], runs: int = RUNS) -> Row:
    data = generate_input(**case)
    calls, untimed = checked_calls(contenders, data)
    row = Row(
        "{m} x {n} x {k}".format(**case), gpu_us=cold_medians_us(calls, runs), untimed=untimed
    )
    if OURS in calls:
        row.plan = str(submission.best_plan(data[0], data[3], data[4]))
    elif TUNED in calls:
        row.plan = str(cast(partial, calls[TUNED]).args[2])
    on_host = (name for name in (OURS, GEMM, CUBLAS) if name in calls)
    row.host_us = {name: host_median_us(calls[name]) for name in on_host}
    return row


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.speed", description=__doc__)
    parser.add_argument(
        "--sweep",
        action="store_true",
        help="instead, gemm and its options for m from 1 to 8,192 on six layers",
    )
    parser.add_argument(
        "--layer",
        nargs=2,
        type=int,
        action="append",
        metavar=("N", "K"),
        help="sweep this layer in place of those six; repeat it for more",
    )
    parser.add_argument("--gemm", action="store_true", help="also time gemm")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build"),
        metavar="FOLDER",
        help="where speed.json and .svg, or sweep.json and .svg, go (default: build)",
    )
    arguments = parser.parse_args()
    is_sweep = arguments.sweep or arguments.layer
    try:
        cases = _sweep.cases(arguments.layer or _sweep.LAYERS) if is_sweep else BENCHMARKS
    except ValueError as error:
        parser.error(str(error))
    ours = [OURS, GEMM] if arguments.gemm else [OURS]
    names = [*_sweep.CONTENDERS] if is_sweep else [*ours, *PEERS, FLOOR]
    results = Results(describe_gpu(), _sweep.RUNS if is_sweep else RUNS, names, rows=[])
    arguments.output.mkdir(parents=True, exist_ok=True)
    json_path = arguments.output / ("sweep.json" if is_sweep else "speed.json")

    for case in cases:
        row = measure(case, {name: CONTENDERS[name] for name in names}, results.runs)
        print(f"{row.label}: {row.plan}", file=sys.stderr, flush=True)
        results.rows.append(row)
        results.save(json_path)  # after each shape, so that an interrupted run keeps its figures
    print(results.table())
    if is_sweep:
        print(_sweep.summary(results))
    draw(results, json_path.with_suffix(".svg"))
    return int(any(why != MISSING for row in results.rows for why in row.untimed.values()))


if __name__ == "__main__":
    sys.exit(main())
