"""Which of a checkpoint's tensors belong to which layer of the model.

transformers renames many models' tensors as it loads them: LLaVA's `language_model.model.layers`
becomes `model.language_model.layers`. It also splits and joins some, and stacks experts.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from mxfp4_mm._models.checkpoint import Layer, Tensors, unsupported

# Producers' own names for an expert's layers, where transformers expects the model's makers'.
USUAL_PARTS = {"gate_up_proj": ("gate_proj", "up_proj")}

_WEIGHT_NAMES = ("weight", "weight_packed", "b_shuffle", "scales")
_QUANTISED_EXPERTS = re.compile(r"(^|\.)experts\.(\d+\..*|\w+)_(scale|scales|blocks)$")


Rename = Callable[[str], tuple[str, WeightConverter | None]]


def renamer(model: Any) -> Rename:
    """The function from a stored key to the model's, and to the step that reshapes it, if any."""
    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    modules = dict(model.named_modules(remove_duplicate=False))
    # An activation has no weight, but its scales are renamed as a weight would be.
    known = (
        model.base_model_prefix,
        {f"{name}.weight": True for name in modules} | model.state_dict(),
    )

    def rename(key: str) -> tuple[str, WeightConverter | None]:
        renamed, pattern = rename_source_key(key, renamings, converters, *known)
        if renamed not in known[1]:  # transformers then tries the name as it stands
            renamed, pattern = rename_source_key(key, [], [], *known)
        return renamed, next((c for c in converters if pattern in c.source_patterns), None)

    return rename


def stored_layers(model: Any, tensors: Tensors, of_experts: Iterable[str] = ()) -> list[Layer]:
    """All the model's modules. Raises if quantised tensors would be reshaped on their way in.

    `of_experts` has the stored names of the modules of experts that we put together ourselves.
    """
    prefixes = tuple(f"{name}." for name in of_experts)
    keys = [key for key in tensors.dtypes if not key.startswith(prefixes)]
    stacked = any("experts" in name and p.ndim == 3 for name, p in model.named_parameters())
    if stacked and (name := next(filter(_QUANTISED_EXPERTS.search, keys), None)):
        raise unsupported(f"quantised stacked experts outside transformers' interface ({name})")

    rename, modules = renamer(model), dict(model.named_modules(remove_duplicate=False))
    stored_names: dict[str, str] = {}
    reshaped: set[str] = set()
    for key in keys:
        stored_name, _, last = key.rpartition(".")
        if last not in _WEIGHT_NAMES:
            if tensors.is_float(key) and len(tensors.shapes[key]) > 1:  # it may become a weight
                reshaped.update(_targets(*rename(key)))
            continue
        renamed, converter = rename(f"{stored_name}.weight")
        if converter and tensors.scales_of(stored_name):
            raise unsupported(
                f"a quantised layer that transformers splits or joins ({stored_name})"
            )
        targets = _targets(renamed, converter)
        stored_names |= dict.fromkeys(targets, stored_name)
        reshaped.update(targets if converter else ())
    return [
        Layer(name, stored_names.get(key := f"{name}.weight", name), module, key in reshaped)
        for name, module in modules.items()
    ]


def _targets(renamed: str, converter: WeightConverter | None) -> list[str]:
    parts = converter.target_patterns if converter else [""]
    return [renamed.replace(parts[0], part) for part in parts]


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


def only_stacks(converter: WeightConverter | None) -> bool:
    """Whether the step stacks each expert's layers, gate above up, and does no more."""
    steps = [
        (type(step), getattr(step, "dim", None)) for step in getattr(converter, "operations", ())
    ]
    stack, join = (MergeModulelist, 0), (Concatenate, 1)
    return steps in ([stack], [stack, join])


def experts_layers(model: Any) -> Callable[[str], list[str] | None]:
    """The function from a stacked weight's name to those of the linear layers that make it up.

    They have `*` for the expert's index. It gives None if the model is not stored in that way.
    """
    steps: list[Any] = get_model_conversion_mapping(model, add_legacy=False)
    steps = [
        x.reverse_transform() for x in steps if isinstance(x, WeightConverter) and only_stacks(x)
    ]

    def parts(weight_name: str) -> list[str] | None:
        renamed, pattern = rename_source_key(weight_name, [], steps)
        if pattern is None:
            return None
        targets = next(step.target_patterns for step in steps if pattern in step.source_patterns)
        return [renamed.replace(targets[0], target).removesuffix(".weight") for target in targets]

    return parts
