"""Which of a checkpoint's tensors belong to which layer of the model.

transformers renames many models' tensors as it loads them: LLaVA's `language_model.model.layers`
becomes `model.language_model.layers`. It also splits and joins some, and stacks experts.
"""

import re
from collections.abc import Callable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from mxfp4_mm._models.checkpoint import Layer, Tensors, unsupported

_WEIGHT_NAMES = ("weight", "weight_packed", "b_shuffle", "scales")
_QUANTISED_EXPERTS = re.compile(r"(^|\.)experts\.(\d+\..*|\w+)_(scale|scales|blocks)$")


def stored_layers(model: Any, tensors: Tensors) -> list[Layer]:
    """All the model's modules. Raises if quantised tensors would be reshaped on their way in."""
    stacked = any("experts" in name and p.ndim == 3 for name, p in model.named_parameters())
    if stacked and (name := next(filter(_QUANTISED_EXPERTS.search, tensors.dtypes), None)):
        raise unsupported(f"quantised weights for stacked experts ({name})")

    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    modules = dict(model.named_modules(remove_duplicate=False))
    # An activation has no weight, but its scales are renamed as a weight would be.
    known = (
        model.base_model_prefix,
        {f"{name}.weight": True for name in modules} | model.state_dict(),
    )
    stored_names: dict[str, str] = {}
    reshaped: set[str] = set()
    for key in tensors.dtypes:
        stored_name, _, last = key.rpartition(".")
        if last not in _WEIGHT_NAMES:
            continue
        weight = f"{stored_name}.weight"
        renamed, pattern = rename_source_key(weight, renamings, converters, *known)
        if renamed not in known[1]:  # transformers then tries the name as it stands
            renamed, pattern = rename_source_key(weight, [], [], *known)
        if pattern and tensors.scales_of(stored_name):
            raise unsupported(
                f"a quantised layer that transformers splits or joins ({stored_name})"
            )
        parts = next((c.target_patterns for c in converters if pattern in c.source_patterns), [""])
        targets = [renamed.replace(parts[0], part) for part in parts]
        stored_names |= dict.fromkeys(targets, stored_name)
        reshaped.update(targets if pattern else ())
    return [
        Layer(name, stored_names.get(key := f"{name}.weight", name), module, key in reshaped)
        for name, module in modules.items()
    ]


def original_names(model: Any) -> Callable[[str], str | None]:
    """The function from a layer's name to the one that its makers store, or None if reshaped."""
    steps = get_model_conversion_mapping(model, add_legacy=False)
    steps = [step.reverse_transform() for step in steps[::-1] if not isinstance(step, PrefixChange)]
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]

    def original(name: str) -> str | None:
        renamed, pattern = rename_source_key(f"{name}.weight", renamings, converters, reverse=True)
        return None if pattern else renamed.removesuffix(".weight")

    return original
