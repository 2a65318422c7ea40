"""What the benchmarks of whole models share."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

import mxfp4_mm
from bench.peers import humming

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def recipes(model: Any) -> Iterator[tuple[str, Any]]:
    """A bfloat16 model, then a converted copy of it for each way to treat the activations."""
    yield "bf16", model
    yield "W4A4", mxfp4_mm.convert(_sharing_weights(model), activations="mxfp4", verbose=False)
    yield "W4A16", mxfp4_mm.convert(_sharing_weights(model), activations="bf16", verbose=False)


def _sharing_weights(model: Any) -> Any:
    """A copy whose modules can be swapped. Two of a large model would not fit."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


class _HummingLinear(torch.nn.Module):
    def __init__(self, layer: mxfp4_mm.MXFP4Linear, m: int) -> None:
        super().__init__()
        self.product, self.bias = (
            humming.dense(humming.layer_of(*layer.to_quantized()), m),
            layer.bias,
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.product(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def with_humming(converted: Any, m: int) -> Any:
    """A copy in which Humming, with its choice of tiles for m rows, runs the linear layers."""
    model = copy.deepcopy(converted)
    for name, layer in converted.named_modules():
        if isinstance(layer, mxfp4_mm.MXFP4Linear):
            model.set_submodule(name, _HummingLinear(layer, m))
    return model
