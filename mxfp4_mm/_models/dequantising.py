"""`model.dequantize()`: a plain model again, with the rounded weights."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from mxfp4_mm._experts import MXFP4Experts
from mxfp4_mm._linear import MXFP4Linear
from mxfp4_mm._models import layers, rotation, saved
from mxfp4_mm._rotation import rotate

_NOT_OF_PLAIN_EXPERTS = {*vars(nn.Module()), "forward", "_hf_hook", "_old_forward", "plain_class"}
_NOT_OF_PLAIN_EXPERTS |= {"activations", "exact", "gate", "_dtype", "_sizes", "_weights"}


def dequantize(model: Any, dtype: torch.dtype | None) -> None:
    """Rotations are folded into the weights. With a dtype, every parameter gets it."""
    for name, layer in layers.named(model, layers.QUANTISED).items():
        if isinstance(layer, MXFP4Experts) and layer.plain_class is None:
            raise ValueError(f"{name} stands for no plain module, as `from_module` did not make it")
        is_split = hasattr(layer, "_share") or hasattr(layer, "_shares")
        if is_split or getattr(getattr(layer, "_hf_hook", None), "offload", False):
            raise ValueError(f"{name} is split over ranks or offloaded; load the model whole first")
    is_trainable = not hasattr(model, "peft_config")  # beside an adapter, weights stay frozen
    for names in layers.names_of_each(layers.named(model, MXFP4Linear)):
        layers.replace(model, names, _plain(model.get_submodule(names[0]), dtype, is_trainable))
    for names in layers.names_of_each(layers.named(model, MXFP4Experts)):
        layers.replace(
            model, names, _plain_experts(model.get_submodule(names[0]), dtype, is_trainable)
        )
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


def _plain_experts(layer: Any, dtype: torch.dtype | None, is_trainable: bool) -> nn.Module:
    """Undo `MXFP4Experts.from_module`, which kept all that the plain module had."""
    plain = layer.plain_class.__new__(layer.plain_class)
    nn.Module.__init__(plain)
    vars(plain).update({k: v for k, v in vars(layer).items() if k not in _NOT_OF_PLAIN_EXPERTS})
    ours = layer._keys("b_shuffle", "b_scale_sh", "input_rotation")
    for table in ("_parameters", "_buffers", "_modules"):
        own = getattr(layer, table).items()
        getattr(plain, table).update({k: v for k, v in own if k not in ours and v is not None})
    plain._non_persistent_buffers_set |= layer._non_persistent_buffers_set
    for name in layer._weights:
        values = layer._source(name)().decode(dtype or layer._weight_dtype())
        setattr(plain, name, nn.Parameter(values, is_trainable))
    return plain
