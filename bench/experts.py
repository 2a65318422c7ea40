"""Time a whole W4A16 layer of experts beside its peers' two bare products. It needs Humming.

The peers get their rows sorted beforehand, and do no routing, activation or weighted sum.
With --gradients, time a forward and a backward pass instead, beside the same layer in bf16.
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


def both_ways(up: Weights, down: Weights, index: Tensor) -> dict[str, Callable[[], object]]:
    (tokens, choices), (count, hidden_size, _) = index.shape, down.bf16.shape
    inputs = activations(tokens, hidden_size), activations(tokens, choices)
    d_output, every = activations(tokens, hidden_size), torch.arange(count, device="cuda")
    projections = Projection(*up.packed), Projection(*down.packed)

    def ours(hidden: Tensor, factors: Tensor) -> Tensor:
        return experts(hidden, index, factors, *projections, Gate(), "bf16")

    def bf16(hidden: Tensor, factors: Tensor) -> Tensor:
        chosen, order = index.flatten().sort()
        offsets = torch.searchsorted(chosen, every, right=True, out_int32=True)
        rows = hidden.index_select(0, order // choices)
        g, u = torch._grouped_mm(rows, up.bf16.mT, offsets).chunk(2, 1)
        outputs = torch._grouped_mm(torch.nn.functional.silu(g) * u, down.bf16.mT, offsets)
        outputs = outputs.index_select(0, order.argsort()).view(tokens, choices, -1)
        return (outputs * factors[..., None]).sum(1)

    def gradients(layer: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(layer(*leaves), leaves, d_output)

    for own, expected in zip(gradients(ours), gradients(bf16), strict=True):
        _measure.require_close("our gradient", own, expected)
    return {"ours": lambda: gradients(ours), "bf16": lambda: gradients(bf16)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.experts", description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=[*LAYERS])
    parser.add_argument("--gradients", action="store_true")
    options = parser.parse_args()
    prepare = both_ways if options.gradients else contenders
    print(f"{_measure.describe_gpu()}; microseconds in a graph, median of {RUNS}, caches cold")
    torch.manual_seed(0)
    ratios: dict[bool, list[float]] = {False: [], True: []}
    for name in options.layers:
        layer = LAYERS[name]
        up = Weights(layer.experts, 2 * layer.inner, layer.hidden)
        down = Weights(layer.experts, layer.hidden, layer.inner)
        for tokens in *TOKENS, MANY_TOKENS:
            for skewed in False, True:
                calls = prepare(up, down, routing(layer, tokens, skewed))
                graphs = {who: _measure.graphed(call) for who, call in calls.items()}
                times = _measure.cold_medians_us(graphs, RUNS)
                ours, *peers = times.values()
                ratio = ours / min(peers)
                ratios[tokens == MANY_TOKENS].append(ratio)
                label = f"{name}, {tokens}, {'skewed' if skewed else 'even'}"
                _measure.print_row(label, times, ratio)
    _measure.print_ratios(f"up to {TOKENS[-1]} tokens", ratios[False])
    _measure.print_ratios(f"{MANY_TOKENS} tokens", ratios[True])


if __name__ == "__main__":
    main()
