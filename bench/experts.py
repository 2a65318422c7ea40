"""Time a whole W4A16 layer of experts beside its peers' two bare products. It needs Humming.

The peers get their rows sorted beforehand, and do no routing, activation or weighted sum.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

from bench import _measure
from bench._layers import LAYERS, routing
from bench._weights import Weights, activations
from bench.peers import humming
from mxfp4_mm._ops import Gate, Projection, experts

TOKENS, MANY_TOKENS = (1, 4, 16, 64, 256), 4096
RUNS = 11


def contenders(up: Weights, down: Weights, index: Tensor) -> dict[str, Callable[[], object]]:
    (tokens, choices), (count, hidden_size, inner) = index.shape, down.bf16.shape
    hidden, factors = activations(tokens, hidden_size), activations(tokens, choices)
    chosen, order = index.flatten().sort()
    offsets = chosen.bincount(minlength=count).cumsum(0).int()
    rows = hidden[order // choices]
    projections = Projection(*up.packed), Projection(*down.packed)

    def ours() -> Tensor:
        return experts(hidden, index, factors, *projections, Gate(), "bf16")

    def bf16(x: Tensor, weights: Weights) -> Tensor:
        return torch._grouped_mm(x, weights.bf16.mT, offsets)

    first = humming.indexed(up.humming, index, choices)
    second = humming.indexed(down.humming, index, 1)
    g, u = bf16(rows, up).float().split(inner, 1)
    gated = (torch.nn.functional.silu(g) * u).bfloat16()
    outputs = bf16(gated, down)[back := order.argsort()]
    weighted = outputs.view(tokens, choices, -1).float() * factors[..., None]
    _measure.require_close("our layer", ours(), weighted.sum(1))
    _measure.require_close("Humming", first(hidden), bf16(rows, up)[back])
    _measure.require_close("Humming", second(gated[back]), outputs)
    return {
        "ours": ours,
        "Humming": lambda: (first(hidden), second(gated)),
        "bf16": lambda: (bf16(rows, up), bf16(gated, down)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.experts", description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=[*LAYERS])
    names = parser.parse_args().layers
    print(f"{_measure.describe_gpu()}; microseconds in a graph, median of {RUNS}, caches cold")
    torch.manual_seed(0)
    ratios: dict[bool, list[float]] = {False: [], True: []}
    for name in names:
        layer = LAYERS[name]
        up = Weights(layer.experts, 2 * layer.inner, layer.hidden)
        down = Weights(layer.experts, layer.hidden, layer.inner)
        for tokens in *TOKENS, MANY_TOKENS:
            for skewed in False, True:
                calls = contenders(up, down, routing(layer, tokens, skewed))
                graphs = {who: _measure.graphed(call) for who, call in calls.items()}
                times = _measure.cold_medians_us(graphs, RUNS)
                ratio = times["ours"] / min(times["Humming"], times["bf16"])
                ratios[tokens == MANY_TOKENS].append(ratio)
                label = f"{name}, {tokens}, {'skewed' if skewed else 'even'}"
                _measure.print_row(label, times, ratio)
    _measure.print_ratios(f"up to {TOKENS[-1]} tokens", ratios[False])
    _measure.print_ratios(f"{MANY_TOKENS} tokens", ratios[True])


if __name__ == "__main__":
    main()
