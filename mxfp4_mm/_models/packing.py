"""Making the packed counterpart of a plain module, and putting it in its place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_mm import _formats
from mxfp4_mm._experts import MXFP4Experts, is_plain_experts
from mxfp4_mm._formats import Activations
from mxfp4_mm._linear import MXFP4Linear
from mxfp4_mm._models import layers


def weights(plain: Any) -> list[Tensor]:
    """The tensors that will be packed."""
    if is_plain_experts(plain):
        return [x for name, x in plain.named_parameters(recurse=False) if name.endswith("_proj")]
    return [plain.weight]


def rounded(plain: Any, activations: Activations, exact: bool) -> nn.Module:
    """Round each weight to its nearest value."""
    if is_plain_experts(plain):
        return MXFP4Experts.from_module(plain, activations=activations)
    dtype = plain.weight.dtype
    return MXFP4Linear.from_linear(plain, dtype=dtype, activations=activations, exact=exact)


def moved(packed: Any, device: torch.device) -> nn.Module:
    """Move what the packed module does not share with the plain one, as it does experts' biases."""
    for key in packed._keys("b_shuffle", "b_scale_sh"):
        packed._buffers[key] = packed._buffers[key].to(device)
    for key in packed._modules.keys() & packed._keys("input_rotation"):
        packed._modules[key].to(device)
    packed._renew_weight()
    return packed


def swap(
    model: nn.Module,
    names: Sequence[str],
    packed: nn.Module | None,
    activations: Activations,
    exact: bool,
) -> None:
    """Replace the module of these names by `packed`, or else by its rounded self."""
    plain: Any = model.get_submodule(names[0])
    if packed is None:
        new = rounded(plain, activations, exact)
    else:
        new = moved(packed, weights(plain)[0].device)
    if layers.is_linear(plain):
        new.bias = plain.bias  # the very one, which an optimiser may know
    layers.replace(model, names, new)


def require_values(name: str, weight: Any) -> None:
    _formats.require_dtype(f"the weight of {name}", weight, _formats.VALUE_DTYPES)
    if nn.parameter.is_lazy(weight) or weight.is_meta:
        raise ValueError(
            f"the weight of {name} has no values; load the model first, with nothing offloaded"
        )
    if not weight.numel():
        raise ValueError(f"the weight of {name} is empty; name it in `skip`")
    if weight.layout != torch.strided or type(weight.data) is not Tensor:
        raise TypeError(
            f"the weight of {name} is sparse, split or already quantised; name it in `skip`"
        )
