"""Experts whose weights have a torch parametrization, which is how peft gives them an adapter.

The packed weight is multiplied as usual, and what the parametrization adds to it in plain torch.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_mm._layer import autocast, key_of
from mxfp4_mm._ops import gemm


def _change_of(layer: Any, weight: str) -> Tensor | None:
    """What the layer's parametrization adds to this weight, if it has one."""
    if weight not in layer.parametrizations:
        return None
    changed = getattr(layer, weight)
    return changed - layer._source(weight)().decode(changed.dtype)


def experts(layer: Any, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """`MXFP4Experts.forward`, one expert at a time. It waits for the device."""
    changes = {name: _change_of(layer, name) for name in layer._weights}
    # One slice at a time would give every expert a gradient as large as the whole.
    by_expert = {
        name: (change.mT if layer.is_transposed else change).unbind()
        for name, change in changes.items()
        if change is not None
    }

    def product(name: str, expert: int, x: Tensor) -> Tensor:
        stacked = layer._source(name)()
        a, rotation = layer._operand(x, stacked)
        packed = stacked.b_shuffle[expert], stacked.b_scale_sh[expert]
        y = gemm(a, *packed, rotation=rotation, activations=layer.activations)
        y = stacked.unpadded(y, 1).to(x.dtype)
        if (bias := getattr(layer, key_of(name, "bias"))) is not None:
            y = y + bias[expert].to(y.dtype)
        if name in by_expert:
            y = y + nn.functional.linear(x, by_expert[name][expert].to(x.dtype))
        return y

    hidden, count = autocast(hidden), len(layer.down_proj_b_shuffle)
    sums = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in range(count):
        tokens, choices = (index == expert).nonzero(as_tuple=True)
        rows = product(layer._weights[0], expert, hidden[tokens])
        rows = product("down_proj", expert, layer._gated(rows))
        if layer.has_post_expert_norm:
            own = torch.full_like(tokens, expert)
            rows = layer.plain_class._apply_post_expert_norm(layer._as_plain(), rows, own)
        sums = sums.index_add(0, tokens, rows.float() * weights[tokens, choices, None])
    is_wrong = ((index < 0) | (index > count)).any(1, keepdim=True)
    return sums.masked_fill(is_wrong, torch.nan).to(hidden.dtype)
