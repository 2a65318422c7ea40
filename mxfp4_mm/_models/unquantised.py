"""Quantising a plain checkpoint's layers while transformers loads the rest."""

import functools
from typing import Any

import torch

from mxfp4_mm._linear import is_conv1d
from mxfp4_mm._models import stored_experts, unquantised_experts
from mxfp4_mm._models.assembly import Assembly
from mxfp4_mm._models.checkpoint import FLOATS, LayerOptions, Tensors
from mxfp4_mm._models.config import MXFP4Config
from mxfp4_mm._models.naming import renamer, stored_layers
from mxfp4_mm._models.selection import Selection, select
from mxfp4_mm._models.splitting import Share
from mxfp4_mm._weight import Packed


def prepare(assembly: Assembly, config: MXFP4Config) -> Selection:
    """Choose the layers as `convert` would. Those still chosen must be converted after loading."""
    model, tensors = assembly.model, assembly.tensors
    chosen, left = select(model, config.skip, config.include)
    experts = {each.layer.name: each for each in stored_experts.find(model, tensors)}
    found = {layer.name: layer for layer in stored_layers(model, tensors)}
    rename, later = renamer(model), []
    ties = [set(pair) for pair in model.all_tied_weights_keys.items()]
    options = LayerOptions(config.activations, config.exact)
    for names in chosen:
        layer = found[names[0]]
        if layer.name in experts:
            if not unquantised_experts.add(assembly, experts[layer.name], options, rename):
                later.append(names)
            continue
        own = [f"{name}.weight" for name in names]
        tied = [key for pair in ties if not pair.isdisjoint(own) for key in sorted(pair - {*own})]
        sources = (found[key.rpartition(".")[0]].stored_name for key in (*own, *tied))
        key = next((key for name in sources if (key := f"{name}.weight") in tensors.dtypes), None)
        if layer.is_reshaped or not tensors.dtypes:  # only transformers can put the weight together
            if tied:
                raise ValueError(f"{layer.name} is tied, so including it needs safetensors files")
            assembly.add_linear(names, options, None)
        elif key is None:
            left[layer.name] = "the checkpoint lacks it, so it is new and must be trained"
        else:
            weight: Any = layer.module.weight
            is_claimed = key in tensors.claimed
            tensors.claim(key, weight.shape, FLOATS)
            if tied and not is_claimed and _is_needed_plain(tied, chosen):
                tensors.claimed.remove(key)
            dtype = torch.float32 if assembly.keeps_float32(own[0]) else weight.dtype
            read = functools.partial(_quantised, tensors, key, dtype, is_conv1d(layer.module))
            assembly.add_linear(names, options, read)
    return Selection(later, left)


def _is_needed_plain(tied: list[str], chosen: list[list[str]]) -> bool:
    return not {f"{name}.weight" for names in chosen for name in names}.issuperset(tied)


def _quantised(
    tensors: Tensors,
    key: str,
    dtype: torch.dtype,
    is_transposed: bool,
    share: Share,
    device: torch.device,
) -> Packed:
    """Quantise the values that a plain model of this dtype would hold."""
    weight = tensors.view(key, Share(share.axes[::-1]) if is_transposed else share)
    return Packed.from_values(weight.T if is_transposed else weight, device, dtype)
