"""Making the packed counterpart of a plain module, and putting it in its place."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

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


def swap(
    model: nn.Module,
    names: Sequence[str],
    packed: nn.Module | None,
    activations: Activations,
    exact: bool,
) -> None:
    """Replace the module of these names by `packed`, or else by its rounded self."""
    plain: Any = model.get_submodule(names[0])
    new = (
        rounded(plain, activations, exact)
        if packed is None
        else packed.to(weights(plain)[0].device)
    )
    if layers.is_linear(plain):
        new.bias = plain.bias  # the very one, which an optimiser may know
    layers.replace(model, names, new)
