"""Estimate the library's times on the virtual MI355X, caches cold. None is a measurement.

`experts` sets a whole layer beside two launches that only read the chosen experts' weights.
`rotation` sets a product with a rotation beside the same one without.
`rows` gives one product's time for each m, and `plans` the best of the candidates beside it.
`gradient` sets the input's gradient beside the W4A16 product that it undoes.
"""

import argparse
import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from bench._layers import LAYERS, routing
from mxfp4_mm import _backends, _formats, gemm
from mxfp4_mm._backends import tuner
from mxfp4_mm._backends.call import Call
from mxfp4_mm._formats import ACTIVATIONS, BLOCK
from mxfp4_mm._ops import Gate, Projection, experts
from mxfp4_mm._ops.gradients import input_gradient
from mxfp4_mm.gfx950 import emulate
from task import BENCHMARKS

_READ_WORDS = 4096  # by one workgroup of four waves
_GROWING = [(m, 7168, 2048) for m in range(16, 321, 16)]


def estimated(call: Callable[[], object]) -> float:
    with emulate() as chip:
        call()
    if chip.warnings or not chip.launches:
        raise RuntimeError(f"no kernel ran cleanly: {chip.warnings}")
    return chip.estimate().microseconds


@triton.jit
def _read(words: tl.tensor, found: tl.tensor, WORDS: tl.constexpr) -> None:
    offsets = tl.arange(0, WORDS)
    own = tl.load(words + tl.program_id(0) * WORDS + offsets, cache_modifier=".cg")
    tl.store(found + offsets, own, own == 1)  # no word is, but so the loads cannot be dropped


def read_floor(*values: int) -> float:
    """One launch for each number of weights. It is told where they are, and they are adjacent."""
    groups = [triton.cdiv(count // 2 + count // BLOCK, 4 * _READ_WORDS) for count in values]
    tensors = [torch.zeros(count, _READ_WORDS, dtype=torch.int32) for count in (*groups, 1)]
    return estimated(lambda: [_read[(len(x),)](x, tensors[-1], _READ_WORDS) for x in tensors[:-1]])


def weights(*shape: int) -> tuple[Tensor, Tensor]:
    """Zeros, as no kernel's path depends on them."""
    *count, n, k = shape
    shapes = (*count, n, k // 2), (*count, *_formats.shuffled_scales_shape(n, k))
    codes, scales = (torch.zeros(own, dtype=torch.uint8) for own in shapes)
    return codes, scales


def layers(options: argparse.Namespace) -> None:
    print(f"{'layer':<16}tokens experts {'floor':>7}", *(f"{x:>15}" for x in options.activations))
    for name in options.layers:
        count, choices, hidden, inner = layer = LAYERS[name]
        up, down = (
            Projection(
                *weights(count, n, k), torch.zeros(count, n).bfloat16() if "oss" in name else None
            )
            for n, k in ((2 * inner, hidden), (hidden, inner))
        )
        for tokens in options.tokens:
            torch.manual_seed(0)
            index = routing(layer, tokens, options.skewed, "cpu")
            given = torch.randn(tokens, hidden).bfloat16(), index, torch.rand(tokens, choices)
            chosen = len(index.unique())
            floor = read_floor(chosen * 2 * inner * hidden, chosen * inner * hidden)
            run = functools.partial(experts, *given, up, down, Gate())
            times = [estimated(functools.partial(run, each)) for each in options.activations]
            cells = (f"{time:8.2f} ({time / floor:.2f})" for time in times)
            print(f"{name:<16}{tokens:6}{chosen:8}{floor:8.2f}", *cells, flush=True)


def rotations(options: argparse.Namespace) -> None:
    print(f"{'m x n x k':<20}{'A':<6} without", *(f"{width:>15}" for width in options.widths))
    for m, n, k in options.shape or [(x["m"], x["n"], x["k"]) for x in BENCHMARKS]:
        inputs = torch.randn(m, k).bfloat16(), *weights(n, k)
        for activations in options.activations:
            run = functools.partial(gemm, *inputs, activations=activations)
            plain, *times = (
                estimated(functools.partial(run, rotation=matrix))
                for matrix in (None, *map(torch.eye, options.widths))
            )
            cells = (f"{time:8.2f} ({time / plain:.2f})" for time in times)
            print(f"{f'{m} x {n} x {k}':<20}{activations:<6}{plain:8.2f}", *cells, flush=True)


def rows(options: argparse.Namespace) -> None:
    print(f"{'m x n x k':<20}", *(f"{x:>8}" for x in options.activations))
    for m, n, k in options.shape or _GROWING:
        run = functools.partial(gemm, torch.randn(m, k).bfloat16(), *weights(n, k))
        times = (estimated(functools.partial(run, activations=x)) for x in options.activations)
        print(f"{f'{m} x {n} x {k}':<20}", *(f"{time:8.2f}" for time in times), flush=True)


def gradients(options: argparse.Namespace) -> None:
    print(f"{'m x n x k':<20} forward backward")
    for m, n, k in options.shape or [(m, 4096, 4096) for m in (16, 64, 256, 1024)]:
        a, dc, packed = torch.randn(m, k).bfloat16(), torch.randn(m, n).bfloat16(), weights(n, k)
        forward = estimated(functools.partial(gemm, a, *packed, activations="bf16"))
        backward = estimated(functools.partial(input_gradient, dc, *packed, None))
        print(f"{f'{m} x {n} x {k}':<20}{forward:8.2f} {backward:8.2f}", flush=True)


def plans(options: argparse.Namespace) -> None:
    print(f"{'m x n x k':<20}{'A':<6} default    best")
    for m, n, k in options.shape or _GROWING:
        inputs = torch.randn(m, k).bfloat16(), *weights(n, k)
        for call in (Call(m, n, k, activations) for activations in options.activations):
            with emulate(execute=False):
                offered = _gpu().candidates(call)
            times = {
                plan: estimated(lambda: tuner.run(_gpu(), call, plan, *inputs))  # noqa: B023
                for plan in offered
            }
            best = min(times, key=times.__getitem__)
            cells = f"{times[offered[0]]:8.2f}{times[best]:8.2f}  {best}"
            print(f"{f'{m} x {n} x {k}':<20}{call.activations:<6}{cells}", flush=True)


def _gpu() -> _backends.Gpu:
    gpu = _backends.gpu_of(torch.device("cpu"))
    assert gpu
    return gpu


def main() -> None:
    tables = {"experts": layers, "rotation": rotations, "gradient": gradients}
    tables |= {"rows": rows, "plans": plans}
    parser = argparse.ArgumentParser(prog="python -m bench.library_estimates", description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--activations", nargs="+", choices=ACTIVATIONS, default=ACTIVATIONS)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=[*LAYERS])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--skewed", action="store_true", help="route more tokens to some experts")
    parser.add_argument("--widths", nargs="+", type=int, default=[32])
    parser.add_argument("--shape", nargs=3, type=int, action="append", metavar=("M", "N", "K"))
    options = parser.parse_args()
    print("Estimated microseconds on an MI355X, under the leaderboard's cold timer")
    tables[options.table](options)


if __name__ == "__main__":
    main()
