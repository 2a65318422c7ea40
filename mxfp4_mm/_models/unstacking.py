"""Storing experts as linear layers of each expert, which is all that compressed-tensors knows."""

import re
from typing import Any, NamedTuple

from torch import Tensor

from mxfp4_mm._experts import MXFP4Experts
from mxfp4_mm._models import layers, naming

_STORED_NAMES = {"": "weight_packed", "_scale": "weight_scale", "_bias": "bias"}  # by our ending


class Unstacked(NamedTuple):
    """One weight of a module of experts."""

    module: str
    name: str
    experts: int
    parts: list[str]  # the layers that it is stored as, with `*` for the expert's index
    is_as_published: bool  # so that transformers knows how to stack it again

    def layers(self) -> list[str]:
        return [part.replace("*", str(i)) for i in range(self.experts) for part in self.parts]

    def target(self, module: str) -> str:
        """A pattern for these layers. A reader may know them by their usual names."""
        names = {*(part.rpartition(".")[2] for part in self.parts), *_usual_parts(self.name)}
        return rf"re:{re.escape(module)}\.\d+\.({'|'.join(sorted(names))})$"


def is_renamed_wrongly(model: Any) -> bool:
    """Whether transformers, going back to the makers' names, would take a layer for another."""
    original, published_parts = naming.original_names(model), naming.experts_layers(model)
    return any(
        not (original(f"{module}.0.{part}") or "").endswith(f".0.{part}")
        for module, layer in layers.named(model, MXFP4Experts).items()
        for name in layer._weights
        if not published_parts(f"{module}.{name}")
        for part in _usual_parts(name)
    )


def unstack(model: Any, state: dict[str, Tensor], keeps_names: bool) -> dict[str, Unstacked]:
    """Change a state in our saved format. Returns what became of each weight, by its key.

    transformers finds experts only under their makers' names, so these never keep the model's.
    """
    found, published_parts = {}, naming.experts_layers(model)
    original = naming.original_names(model)
    for module, layer in layers.named(model, MXFP4Experts).items():
        is_interleaved = not getattr(layer, "is_concatenated", True)
        for name in layer._weights:
            key = f"{module}.{name}"
            published = None if layer.is_transposed or layer.has_bias else published_parts(key)
            if published and keeps_names:
                published = [original(part) or part for part in published]
            parts = published or [f"{module}.*.{part}" for part in _usual_parts(name)]
            weight = found[key] = Unstacked(module, name, len(state[key]), parts, bool(published))
            for ending, stored in _STORED_NAMES.items():
                if (stacked := state.pop(key + ending, None)) is not None:
                    pieces = _pieces(stacked, len(parts), is_interleaved)
                    keys = (f"{part}.{stored}" for part in weight.layers())
                    state.update(zip(keys, pieces, strict=True))
    return found


def _usual_parts(weight_name: str) -> tuple[str, ...]:
    return naming.USUAL_PARTS.get(weight_name, (weight_name,))


def _pieces(stacked: Any, parts: int, is_interleaved: bool) -> list[Tensor]:
    """A copy of each expert's rows for gate, and then for up."""
    if hasattr(stacked, "full_tensor"):  # a bias that is split over ranks
        stacked = stacked.full_tensor()
    if is_interleaved:
        return [rows[part::parts].clone() for rows in stacked for part in range(parts)]
    return [own.clone() for rows in stacked for own in rows.chunk(parts)]
