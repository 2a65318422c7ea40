"""What converting or loading a model tells its user."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm

from mxfp4_mm._models import layers

_RECIPES = {"mxfp4": "W4A4", "bf16": "W4A16"}


def packed(verb: str, model: nn.Module, new: Iterable[nn.Module] | None = None) -> str:
    """A sentence on these quantised layers, or on all, and one on the model's other weights."""
    new = set(layers.named(model, layers.QUANTISED).values() if new is None else new)
    recipes = Counter(_RECIPES[str(layer.activations)] for layer in new)
    if len(recipes) > 1:
        recipes = Counter(f"{count} in {recipe}" for recipe, count in sorted(recipes.items()))
    what = f"{verb} {len(new)} layer{'s' * (len(new) != 1)}"
    before = sum(p.numel() * p.dtype.itemsize for layer in new for p in _decoded(layer))
    after = _bytes(tensor for layer in new for tensor in layer.buffers())
    sizes = f" ({', '.join(recipes)}): {_size(before)} of weights packed into {_size(after)}"
    return f"{what}{sizes if new else ''}. {_size(_bytes(model.parameters()))} are not packed."


def grouped(verb: str, reasons: Mapping[str, str], model: nn.Module | None = None) -> list[str]:
    """A line for each reason and kind of name. With the model, it also gives their size."""
    alike = defaultdict(list)
    for name, reason in reasons.items():
        alike[re.sub(r"\b\d+\b", "*", name), re.sub(r"(?<=\.)\d+\b", "*", reason)].append(name)
    lines = []
    for (pattern, reason), names in alike.items():
        if len(names) == 1:
            line = f"{verb} {names[0]}: {reasons[names[0]]}"
        else:
            line = f"{verb} {pattern} ({len(names)} times): {reason}"
        if model is not None:
            line += f" ({_size(_bytes(p for name in names for p in _parameters(model, name)))})"
        lines.append(f"{line}.")
    return lines


def _decoded(layer: nn.Module) -> list[Tensor]:
    """The parameters that stand for packed weights, and take no memory themselves."""
    return [parameter for parameter in layer.parameters() if not parameter.element_size()]


def _parameters(model: nn.Module, name: str) -> Iterable[Tensor]:
    parent, _, last = name.rpartition(".")
    found: Any = getattr(model.get_submodule(parent), last)
    return found.parameters() if isinstance(found, nn.Module) else [found]


def _bytes(tensors: Iterable[Tensor]) -> int:
    distinct = {id(x): x for x in tensors if not nn.parameter.is_lazy(x)}
    return sum(x.numel() * x.element_size() for x in distinct.values())


def _size(count: int) -> str:
    return (
        re.sub(r"(?=[a-zA-Z]+$)", " ", tqdm.format_sizeof(count, "B"), count=1) if count else "0 B"
    )
