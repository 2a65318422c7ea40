"""`model.dequantize()`: a plain model again, with the rounded weights."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from mxfp4_mm._linear import MXFP4Linear
from mxfp4_mm._models import layers, rotation, saved
from mxfp4_mm._rotation import rotate


def dequantize(model: Any, dtype: torch.dtype | None) -> None:
    """Rotations are folded into the weights. With a dtype, every parameter gets it."""
    for name, layer in layers.named(model, layers.QUANTISED).items():
        if hasattr(layer, "_share") or getattr(getattr(layer, "_hf_hook", None), "offload", False):
            raise ValueError(f"{name} is split over ranks or offloaded; load the model whole first")
    is_trainable = not hasattr(model, "peft_config")  # beside an adapter, weights stay frozen
    for names in layers.names_of_each(layers.named(model, MXFP4Linear)):
        layers.replace(model, names, _plain(model.get_submodule(names[0]), dtype, is_trainable))
    rotated = {model.get_submodule(name) for name in saved.rotations_of(model)}
    layers.untie(model, rotated)
    for layer in rotated:
        weight = rotate(layer.weight.detach(), layer.input_rotation.matrix.T)
        layer.weight = nn.Parameter(weight, layer.weight.requires_grad)
        rotation.detach(layer)
    if dtype is not None:
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.data = parameter.data.to(dtype)
        model.config.dtype = dtype


def _plain(layer: MXFP4Linear, dtype: torch.dtype | None, is_trainable: bool) -> nn.Module:
    weight: Any = layer.weight
    values = weight.packed().decode(dtype or weight.dtype)
    n, k = values.shape
    with torch.device("meta"):
        plain: Any = Conv1D(n, k) if layer.was_conv1d else nn.Linear(k, n)
    plain.weight = nn.Parameter(values.T.contiguous() if layer.was_conv1d else values, is_trainable)
    plain.bias = layer.bias
    if layer.bias is not None:
        plain.bias.data = layer.bias.data.to(values.dtype)
    return plain
