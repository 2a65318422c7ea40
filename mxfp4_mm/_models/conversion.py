"""`convert`: swapping a model's linear layers for MXFP4 ones."""

import sys
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from mxfp4_mm import _formats
from mxfp4_mm._formats import Activations
from mxfp4_mm._linear import MXFP4Linear, linear_weight
from mxfp4_mm._models import layers, optional, summary
from mxfp4_mm._models.selection import Patterns, select

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    *,
    activations: Activations = "bf16",
    exact: bool = True,
    skip: Patterns = (),
    include: Patterns = (),
    verbose: bool = True,
) -> Model:
    """Swap the model's linear layers for `MXFP4Linear`, in place, and return it.

    The head, routers and layers with tied weights are left alone unless `include` names them, and
    so are adapters and whatever `skip` names. Both take names of layers or of their parents, with
    shell wildcards, or regular expressions after "re:". `verbose` shows progress, and what was
    left and why. Bad input is refused before anything is changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    _formats.require_options(activations, exact)
    if layers.is_linear(model):
        raise TypeError("model is a single layer; use MXFP4Linear.from_linear for that")
    if owners := list(layers.transformers_models(model)):
        optional.require_transformers()
        from mxfp4_mm._models import quantizer

        for owner in owners:
            quantizer.require_no_other_method(owner)

    chosen, left = select(model, skip, include)
    for name, *_ in chosen:
        _require_values(name, model.get_submodule(name).weight)
    progress = tqdm(
        chosen, "Converting", unit="layer", leave=False, disable=None if verbose else True
    )
    try:
        for names in progress:  # one at a time, so that each plain weight is freed before the next
            layers.replace(model, names, _packed(model.get_submodule(names[0]), activations, exact))
    finally:
        for owner in owners:
            quantizer.adopt(owner)
    if verbose:
        first = summary.packed("Converted", model, (model.get_submodule(x[0]) for x in chosen))
        print(first, *summary.grouped("Left", left, model), sep="\n", file=sys.stderr)
    return model


def _packed(linear: Any, activations: Activations, exact: bool) -> MXFP4Linear:
    dtype = linear_weight(linear).dtype
    layer = MXFP4Linear.from_linear(linear, dtype=dtype, activations=activations, exact=exact)
    if isinstance(linear.bias, nn.Parameter):
        layer.bias = linear.bias  # as trainable as it was, and still known to an optimiser
    return layer


def _require_values(name: str, weight: Any) -> None:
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
