"""Finding and replacing the linear layers of a model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from mxfp4_mm._experts import MXFP4Experts, is_plain_experts
from mxfp4_mm._linear import MXFP4Linear, is_conv1d
from mxfp4_mm._models import optional

QUANTISED: tuple[type[nn.Module], ...] = (MXFP4Linear, MXFP4Experts)


def named(model: nn.Module, kind: Any) -> dict[str, Any]:
    """Every module of this class, under each name that it has."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, kind)}


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Every plain `nn.Linear` and `Conv1D`, under each name that it has."""
    return {name: module for name, module in named(model, nn.Module).items() if is_linear(module)}


def experts(model: nn.Module) -> dict[str, nn.Module]:
    """Every plain module that uses transformers' interface for experts."""
    return {name: x for name, x in named(model, nn.Module).items() if is_plain_experts(x)}


def names_of_each(found: dict[str, nn.Module]) -> list[list[str]]:
    """The names, grouped by module. They keep no module alive once it is replaced."""
    names = defaultdict(list)
    for name, module in found.items():
        names[module].append(name)
    return list(names.values())


def is_linear(module: nn.Module) -> bool:
    is_plain = isinstance(module, nn.Linear) and not isinstance(module, MXFP4Linear)
    return is_plain or is_conv1d(module)


def has_own_forward(layer: nn.Module) -> bool:
    """Whether the layer computes something else than its base class, as routers of experts do."""
    if "forward" in vars(layer) and not hasattr(layer, "_hf_hook"):  # `replace` keeps that hook
        return True
    owner = next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))
    if is_plain_experts(layer):  # the interface wraps the class's forward
        return not hasattr(vars(owner)["forward"], "__wrapped__")
    # Falcon's class only spells the same product in another way.
    return owner is not nn.Linear and owner.__name__ not in ("Conv1D", "FalconLinear")


def replace(model: nn.Module, names: Iterable[str], new: nn.Module) -> None:
    """Put the new module under each of an old one's names, so that a shared one stays shared."""
    for name in names:
        parent_name, _, attribute = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        if (old := getattr(parent, attribute)) is new:  # the parent has several names
            continue
        if hasattr(old, "_hf_hook"):  # from a `device_map`: it moves the layer's input
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(new, old._hf_hook)
        if attribute == "base_layer":  # an adapter must know which way round the weight is
            for part in parent.modules():
                if hasattr(part, "fan_in_fan_out"):
                    part.fan_in_fan_out = is_conv1d(new)  # type: ignore[assignment]
        setattr(parent, attribute, new.train(old.training))


def transformers_models(model: nn.Module) -> Iterator[Any]:
    """The model if it is one of transformers', or else the outermost such models in it."""
    if optional.is_transformers_model(model):
        yield model
    else:
        for child in model.children():
            yield from transformers_models(child)


def untie(model: nn.Module, copies: Iterable[nn.Module] | None = None) -> None:
    """Make transformers forget the ties of layers that hold copies: by default, quantised ones."""
    untied = set(named(model, QUANTISED).values() if copies is None else copies)
    part: Any
    for part in filter(optional.is_transformers_model, model.modules()):
        names = {name for name, module in named(part, nn.Module).items() if module in untied}
        for attribute, ties in (
            ("all_tied_weights_keys", getattr(part, "all_tied_weights_keys", {})),
            ("_tied_weights_keys", part.get_expanded_tied_weights_keys()),  # for `tie_weights`
        ):
            kept = {
                target: source
                for target, source in ties.items()
                if names.isdisjoint(key.rpartition(".")[0] for key in (target, source))
            }
            if kept != ties:
                setattr(part, attribute, kept)
            for key in (key for pair in ties.items() - kept.items() for key in pair):
                if (name := key.rpartition(".")[0]) in names:
                    part.get_submodule(name)._was_tied = True  # the configuration still says so
