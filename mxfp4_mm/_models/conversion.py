"""`convert`: swapping a model's linear layers for MXFP4 ones."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from torch import nn
from tqdm import tqdm

from mxfp4_mm import _formats
from mxfp4_mm._experts import is_plain_experts
from mxfp4_mm._formats import Activations
from mxfp4_mm._models import layers, optional, packing, summary
from mxfp4_mm._models.calibration import Batch, calibrate
from mxfp4_mm._models.selection import Patterns, select

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    *,
    activations: Activations = "bf16",
    exact: bool = True,
    skip: Patterns = (),
    include: Patterns = (),
    calibration: Iterable[Batch] | Batch | None = None,
    verbose: bool = True,
) -> Model:
    """Swap the model's linear layers and experts for MXFP4 ones, in place, and return it.

    The head, routers and layers with tied weights are left alone unless `include` names them, and
    so are adapters and whatever `skip` names. Both take names of layers or of their parents, with
    shell wildcards, or regular expressions after "re:". `verbose` shows progress, and what was
    left and why. Bad input is refused before anything is changed.

    `calibration` holds sample inputs of the model, each a tensor or a mapping of keywords. With
    it, GPTQ chooses the weights, and W4A4 layers get a Hadamard rotation.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    _formats.require_options(activations, exact)
    if is_plain_experts(model):
        raise TypeError("model is one layer's experts; use MXFP4Experts.from_module for that")
    if layers.is_linear(model):
        raise TypeError("model is a single layer; use MXFP4Linear.from_linear for that")
    if owners := list(layers.transformers_models(model)):
        optional.require_transformers()
        from mxfp4_mm._models import quantizer

        for owner in owners:
            quantizer.require_no_other_method(owner)

    chosen, left = select(model, skip, include)
    for name, *_ in chosen:
        for weight in packing.weights(model.get_submodule(name)):
            packing.require_values(name, weight)
    calibrated: dict[str, nn.Module] = {}
    plainly_rounded: dict[str, str] = {}
    if calibration is not None:
        first_names = [names[0] for names in chosen]
        calibrated, plainly_rounded = calibrate(
            model, first_names, calibration, activations, exact, verbose
        )
    quiet = None if verbose else True
    try:  # One at a time, so that each plain weight is freed before the next is packed.
        for names in tqdm(chosen, "Converting", unit="layer", leave=False, disable=quiet):
            packing.swap(model, names, calibrated.pop(names[0], None), activations, exact)
    finally:
        for owner in owners:
            quantizer.adopt(owner)
    if verbose:
        new = (model.get_submodule(names[0]) for names in chosen)
        lines = summary.grouped("Plainly rounded", plainly_rounded)
        lines += summary.grouped("Left", left, model)
        print(summary.packed("Converted", model, new), *lines, sep="\n", file=sys.stderr)
    return model
