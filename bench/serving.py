"""Time what a served model does beyond single products: chains, rotations and gradients.

Each is replayed from a graph with cold caches. The chain needs Humming.
"""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import mxfp4_mm
from bench import _measure
from bench._weights import Weights, activations
from bench.peers import humming
from mxfp4_mm._backends.call import FUSED_ROTATIONS
from mxfp4_mm._rotation import hadamard

# n and k of a block's four products: attention's input and output, and the MLP's.
BLOCKS = {
    "Llama-3-8B": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    "Qwen2.5-7B": ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)),
    "Llama-3.2-3B": ((5120, 3072), (3072, 3072), (16384, 3072), (3072, 8192)),
}
LAYERS = (4096, 4096), (14336, 4096), (3584, 18944), (2880, 2880)
CHAIN_ROWS = 1, 2, 4, 8, 16, 32, 64
DEPTH = 4  # blocks in a chain, each with weights of its own
RUNS = 11

Calls = dict[str, Callable[[], object]]
Product = Callable[[Tensor], Tensor]
Cases = Iterator[tuple[str, Calls]]  # in each, the first call is compared with the second


def chains() -> Cases:
    for name, block in BLOCKS.items():
        layers = [Weights(*sizes) for sizes in block * DEPTH]
        for m in CHAIN_ROWS:
            inputs = [activations(m, k) for _, k in block * DEPTH]
            products: dict[str, list[Product]] = {
                "ours": [_gemm(it, activations="bf16") for it in layers],
                "Humming": [humming.dense(it.humming, m) for it in layers],
                "bf16": [functools.partial(_linear, weights=it) for it in layers],
            }
            for who in "ours", "Humming":
                outputs = zip(
                    _chain(products[who], inputs), _chain(products["bf16"], inputs), strict=True
                )
                for output, expected in outputs:
                    _measure.require_close(who, output, expected)
            calls = {who: functools.partial(_chain, own, inputs) for who, own in products.items()}
            yield f"{DEPTH} of {name}, m = {m}", dict(calls)


def _chain(products: Sequence[Product], inputs: Sequence[Tensor]) -> list[Tensor]:
    return [product(x) for product, x in zip(products, inputs, strict=True)]


def _gemm(weights: Weights, **options: object) -> Product:
    return lambda a: mxfp4_mm.gemm(a, *weights.packed, **options)  # type: ignore[arg-type]


def _linear(x: Tensor, weights: Weights) -> Tensor:
    return torch.nn.functional.linear(x, weights.bf16)


def rotations(width: int = 32) -> Cases:
    matrix = hadamard(width).matrix.cuda()
    for n, k in (it for it in LAYERS if it[1] % width == 0):
        weights = Weights(n, k)
        rotated, plain = _gemm(weights, rotation=matrix), _gemm(weights)
        for m in 1, 16, 64, 256, 2048:
            a = activations(m, k)
            beforehand = (a.view(-1, width).float() @ matrix).bfloat16().view_as(a)
            _measure.require_close("ours", rotated(a), plain(beforehand))
            calls = {"rotated": rotated, "plain": plain}
            yield f"{m} x {n} x {k}", {who: functools.partial(it, a) for who, it in calls.items()}


def gradients() -> Cases:
    def both_ways(product: Product, x: Tensor, dy: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(product(x), x, dy)[0]

    for n, k in LAYERS:
        weights = Weights(n, k)
        products: dict[str, Product] = {"ours": _gemm(weights, activations="bf16")}
        products["bf16"] = functools.partial(_linear, weights=weights)
        for m in 16, 64, 256, 1024, 4096:
            x, dy = activations(m, k), activations(m, n)
            calls = {who: functools.partial(both_ways, it, x, dy) for who, it in products.items()}
            _measure.require_close("ours", calls["ours"](), calls["bf16"]())
            yield f"{m} x {n} x {k}", dict(calls)


PARTS: dict[str, Callable[[], Cases]] = {
    "chains": chains,
    "rotations": rotations,
    **{f"rotations{width}": functools.partial(rotations, width) for width in FUSED_ROTATIONS[1:]},
    "gradients": gradients,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parts = parser.parse_args().parts
    print(f"{_measure.describe_gpu()}; microseconds, median of {RUNS}")
    torch.manual_seed(0)
    for part in parts:
        ratios = []
        for label, calls in PARTS[part]():
            graphs = {who: _measure.graphed(call) for who, call in calls.items()}
            times = _measure.cold_medians_us(graphs, RUNS)
            first, second, *_ = times.values()
            ratios.append(first / second)
            _measure.print_row(label, times, ratios[-1])
        _measure.print_ratios(part, ratios)


if __name__ == "__main__":
    main()
