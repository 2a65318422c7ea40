"""Which of a model's linear layers are quantised, and why the others are not."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any, NamedTuple

from torch import nn

from mxfp4_mm._experts import is_plain_experts
from mxfp4_mm._models import layers, optional

Patterns = str | Iterable[str] | None

_HEAD_NAMES = ("head", "classifier", "output")  # of a model's own children
_REPLACED_STATE = {"weight", "bias", "parametrizations"}
_ADAPTER_NAME = re.compile(r"(^|[._])(lora|adapters?)($|[._\d])")
_ROUTER_NAME = re.compile(r"(^|_)router($|_)")
_GATE_NAME = re.compile(r"(^|_)(gate|gating|wg)(?!_(up_)?proj)($|_)")
_EXPERTS_NAME = re.compile(r"(^|_)experts?$")


class Selection(NamedTuple):
    chosen: list[list[str]]  # the names of each layer to quantise
    left: dict[str, str]  # by name, why a layer or a weight is not quantised


def select(model: nn.Module, skip: Patterns, include: Patterns) -> Selection:
    """This reads no weight's values, so the model may be on the meta device."""
    found = layers.linear_layers(model) | layers.experts(model)
    left = _reasons_to_leave(model, found, skip, include)
    chosen = [names for names in layers.names_of_each(found) if left.keys().isdisjoint(names)]
    return Selection(chosen, left | _other_weights(model))


def routers(model: nn.Module) -> set[nn.Module]:
    """The modules that pick experts: those called a router, and gates that stand beside experts."""
    found: set[nn.Module] = set()
    for parent in model.modules():
        children = dict(parent.named_children())
        experts = {child for name, child in children.items() if _EXPERTS_NAME.search(name)}
        counts = {_count(child) for child in experts}
        for name, child in children.items():
            picks_one = isinstance(child, nn.Linear) and child.out_features in counts
            is_gate = experts and child not in experts and (picks_one or _GATE_NAME.search(name))
            is_router = _ROUTER_NAME.search(name) or type(child).__name__.endswith("Router")
            holds_experts = any(_EXPERTS_NAME.search(own) for own, _ in child.named_children())
            if (is_gate or is_router) and not holds_experts:
                found |= set(child.modules())
    return found


def tied_weights(model: nn.Module) -> dict[str, str]:
    """For each module whose weight is another's too, the name of that other one."""
    owners = defaultdict(list)
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append(name)
    groups = list(owners.values())
    # While it loads a model, transformers has not tied them yet.
    if optional.is_transformers_model(model):
        ties = getattr(model, "all_tied_weights_keys", {})
        groups += [[key.rpartition(".")[0] for key in pair] for pair in ties.items()]
    return {
        name: other
        for names in groups
        for name in names
        for other in reversed(names)
        if model.get_submodule(other) is not model.get_submodule(name)
    }


def _count(experts: nn.Module) -> int | None:
    if isinstance(experts, nn.ModuleList | nn.ModuleDict):
        return len(experts)
    return getattr(experts, "num_experts", None)


def _reasons_to_leave(
    model: nn.Module, found: dict[str, nn.Module], skip: Patterns, include: Patterns
) -> dict[str, str]:
    skipped, included = _matching(model, "skip", skip), _matching(model, "include", include)
    heads, gates, adapters, tied = (
        _heads(model),
        routers(model),
        _adapters(model),
        tied_weights(model),
    )
    reasons = {}
    for name, layer in found.items():
        if name in skipped:
            reasons[name] = "named in `skip`"
        elif layer in adapters or (name not in included and _ADAPTER_NAME.search(name.lower())):
            reasons[name] = "an adapter, which must stay trainable"
        elif isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention):
            reasons[name] = "its parent computes with the weight and never calls the layer"
        elif layers.has_own_forward(layer):
            reasons[name] = f"{type(layer).__name__} has a forward of its own"
        elif layer._forward_hooks or layer._forward_pre_hooks:
            reasons[name] = "it has forward hooks, which a new layer would lose"
        elif own := _lost_state(layer):
            reasons[name] = f"it holds {min(own)}, which a new layer would lose"
        elif name in included:
            continue
        elif layer in heads:
            reasons[name] = "the model's head, which loses the most by rounding"
        elif layer in gates:
            reasons[name] = "a router, which would pick other experts once rounded"
        elif name in tied:
            reasons[name] = f"its weight is tied to {tied[name]}"
    return reasons


def _lost_state(layer: nn.Module) -> set[str]:
    """Packed experts keep all else that their module has."""
    names = {key.partition(".")[0] for key in layer.state_dict()}
    return names - _REPLACED_STATE if layers.is_linear(layer) else set()


def _adapters(model: nn.Module) -> set[nn.Module]:
    """What peft's layers list as their own, as against the layer that they wrap."""
    own = (
        getattr(module, name, None)
        for module in model.modules()
        for name in getattr(module, "adapter_layer_names", ())
    )
    return {part for child in own if isinstance(child, nn.Module) for part in child.modules()}


def _matching(model: nn.Module, argument: str, patterns: Patterns) -> set[str]:
    """The names of the modules that the patterns match, and of all inside them."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    matched = set()
    if isinstance(patterns, str) or not isinstance(patterns, Iterable | None):
        patterns = [patterns]
    for pattern in patterns or ():
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} holds a {type(pattern).__name__}; it must hold names")
        try:
            matches = {name for name in names if _covers(pattern, name)}
        except re.error as error:
            raise ValueError(f"{argument} holds {pattern!r}, a bad expression: {error}") from error
        if not matches:
            raise ValueError(f"{argument} holds {pattern!r}, which names no module of the model")
        matched |= matches
    return matched


def _covers(pattern: str, name: str) -> bool:
    if pattern.startswith("re:"):  # as in compressed-tensors: matched from the name's start
        lineage = accumulate(name.split("."), "{}.{}".format)
        return any(re.match(pattern.removeprefix("re:"), outer) for outer in lineage)
    return fnmatchcase(f".{name}.", f"*.{pattern.removesuffix('.weight').strip('.')}.*")


def _heads(model: nn.Module) -> set[nn.Module]:
    """The modules that turn hidden states into the output, also in a model that wraps another."""
    heads: set[nn.Module] = set()
    part: Any
    for name, part in model.named_modules():
        if optional.is_transformers_model(part):
            heads |= set(part.modules()) - set(part.base_model.modules())
            heads.add(part.get_output_embeddings())
        elif name.rpartition(".")[2] == "lm_head" or name in _HEAD_NAMES:
            heads |= set(part.modules())
    return heads


def _other_weights(model: nn.Module) -> dict[str, str]:
    """What a user might expect to be converted, but is no plain linear layer."""
    reasons = {}
    for name, module in model.named_modules():
        for own_name, parameter in module.named_parameters(name, recurse=False):
            if "experts" in name and parameter.ndim == 3 and not is_plain_experts(module):
                reasons[own_name] = "stacked experts that do not use transformers' interface"
            elif isinstance(module, nn.MultiheadAttention) and parameter.ndim == 2:
                reasons[own_name] = "a weight of nn.MultiheadAttention, which is no linear layer"
    return reasons
