"""`export`: writing a model in the compressed-tensors format, which vLLM and SGLang read."""

import contextlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers.modeling_utils import PreTrainedModel

from mxfp4_mm._experts import MXFP4Experts
from mxfp4_mm._formats import BLOCK
from mxfp4_mm._linear import MXFP4Linear
from mxfp4_mm._models import layers, naming, notice, quantizer, saved, saving, unstacking
from mxfp4_mm._models.compressed_tensors import MXFP4, PACKED
from mxfp4_mm._models.scaling import ScaledActivation
from mxfp4_mm._rotation import hadamard

_LARGEST_REPEATED_ROTATION = 256  # a larger matrix is stored once, as the library ties them

Spellings = Callable[[list[str]], list[str]]


def export(model: Any, folder: str | os.PathLike[str], max_shard_size: int | str) -> None:
    _require_expressible(model)
    quantizer.adopt(model)
    state, settings = saved.stored_form(model)
    quantised = layers.named(model, MXFP4Linear)
    for name in quantised:
        state[f"{name}.weight_packed"] = state.pop(f"{name}.weight")
    # Servers know a model by the names that its makers stored. Those may join layers, though.
    original = naming.original_names(model)
    keeps_names = any(original(name) is None for name in quantised)
    # And transformers cannot stack plain experts again in a checkpoint of this format.
    keeps_names |= bool(layers.experts(model)) or unstacking.is_renamed_wrongly(model)
    unstacked = unstacking.unstack(model, state, keeps_names)

    def spellings(names: list[str]) -> list[str]:
        stored = [] if keeps_names else filter(None, map(original, names))
        return list(dict.fromkeys([*names, *stored]))

    config = _quantization_config(model, settings, spellings)
    config["transform_config"] = _transforms(settings, state, spellings, unstacked)
    reason = notice.reason(
        has_rotations=bool(settings["rotations"]),
        stacks_experts=all(weight.is_as_published for weight in unstacked.values()),
    )
    with (
        _untied(model, state),
        saving.written_whole(model, folder) as staging,
        saving.described_as(model, config, in_parts=False),
    ):
        vars(model).pop("_weight_conversions", None)  # those of the folder that it came from
        PreTrainedModel.save_pretrained.__wrapped__(  # type: ignore[attr-defined]
            model,
            staging,
            state_dict=state,
            max_shard_size=max_shard_size,
            save_original_format=not keeps_names,
        )
        if reason and saving.is_first_rank():
            notice.write(staging, reason)
    if reason:
        print(f"The checkpoint is for servers: {reason}.", file=sys.stderr)


def _require_expressible(model: Any) -> None:
    if hasattr(model, "peft_config"):
        raise ValueError(
            "the model has an adapter, which compressed-tensors cannot express; export the model "
            "without it, and save the adapter with peft"
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers model")
    if not layers.named(model, layers.QUANTISED):
        raise ValueError("the model has no MXFP4 layer; convert it first")
    for name in layers.named(model, ScaledActivation):
        raise _inexpressible(f"the scales of {name}")
    for name, layer in layers.named(model, MXFP4Linear).items():
        if layer.was_conv1d:
            raise _inexpressible(f"{name}, which is a Conv1D in its model")
        _require_whole_blocks(name, layer.in_features)
    for name, layer in layers.named(model, MXFP4Experts).items():
        for weight in layer._weights:
            _require_whole_blocks(f"{name}.{weight}", layer._source(weight)().k)


def _require_whole_blocks(name: str, k: int) -> None:
    if k % BLOCK:
        raise _inexpressible(
            f"{name}, whose {k} inputs are no multiple of {BLOCK}; name it in convert's `skip`"
        )


def _inexpressible(what: str) -> ValueError:
    return ValueError(f"compressed-tensors cannot express {what}")


def _quantization_config(model: Any, settings: Any, spellings: Spellings) -> dict[str, Any]:
    """The commonest recipe is given for all linear layers, as servers join and rename some."""
    experts, plain_experts = layers.named(model, MXFP4Experts), layers.experts(model)
    by_recipe: dict[str, list[str]] = defaultdict(list)
    for group in settings["groups"]:
        by_recipe[group["activations"]] += group["layers"]

    def targets(names: list[str]) -> list[str]:
        inside = spellings([name for name in names if name in experts or name in plain_experts])
        whole = spellings(
            [name for name in names if name not in experts and name not in plain_experts]
        )
        return whole + [rf"re:{re.escape(name)}\." for name in inside]

    values = MXFP4 | {"scale_dtype": "torch.uint8"}
    groups = {
        f"group_{index}": {
            "format": PACKED,
            "targets": targets(by_recipe[recipe]) if index else ["Linear"],
            "weights": values | {"dynamic": False},
            "input_activations": values | {"dynamic": True} if recipe == "mxfp4" else None,
            "output_activations": None,
        }
        for index, recipe in enumerate(sorted(by_recipe, key=lambda x: -len(by_recipe[x])))
    }
    # Not only linear layers: a server may hold a router as one, where transformers does not.
    plain = [
        name
        for name, module in layers.named(model, nn.Module).items()
        if not isinstance(module, (*layers.QUANTISED, nn.Embedding))
        and getattr(module._parameters.get("weight"), "ndim", 0) == 2
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": PACKED,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": targets([*plain, *plain_experts]),
        "kv_cache_scheme": None,
        "sparsity_config": {},
    }


def _transforms(
    settings: Any,
    state: dict[str, Tensor],
    spellings: Spellings,
    unstacked: dict[str, unstacking.Unstacked],
) -> dict[str, Any]:
    """Move each rotation's matrix to its layers. Its inverse is in their weights already."""
    schemes = {}
    for index, rotation in enumerate(settings["rotations"]):
        matrix = state.pop(rotation["tensor"]).cpu()
        names = [name for name in rotation["layers"] if name not in unstacked]
        targets = spellings(names)
        for weight in filter(None, map(unstacked.get, rotation["layers"])):
            targets += map(weight.target, spellings([weight.module]))
            names += weight.layers()
        if matrix.is_floating_point():
            kind = "random-matrix"
        else:
            is_usual = matrix.equal(hadamard(len(matrix)).matrix.sign().to(matrix.dtype))
            kind = "hadamard" if is_usual else "random-hadamard"
        use = {"targets": targets, "location": "input", "inverse": False, "ignore": []}
        schemes[f"r{index}"] = {
            "type": kind,
            "head_dim": len(matrix),
            "randomize": False,
            "requires_grad": False,
            "precision": "torch.float32",
            "apply": [use],
        }
        for name in names if len(matrix) <= _LARGEST_REPEATED_ROTATION else names[:1]:
            state[f"{name}.r{index}_input.weight"] = matrix.float().clone()
    return {"config_groups": schemes} if schemes else {}


@contextlib.contextmanager
def _untied(model: Any, state: dict[str, Tensor]) -> Iterator[None]:
    """A packed copy of a tied weight stays one only if the configuration ties nothing at all."""
    copies = [name for name, x in layers.named(model, nn.Module).items() if "_was_tied" in vars(x)]
    tying = [x for x in saving.configs(model.config) if getattr(x, "tie_word_embeddings", False)]
    try:
        for config in tying if copies else ():
            config.tie_word_embeddings = False
            if type(config).from_dict(config.to_dict()).tie_word_embeddings:
                raise _inexpressible(f"{copies[0]} as a packed copy: this model always ties it")
        for key in model.all_tied_weights_keys.keys() & state.keys() if copies else ():
            state[key] = state[key].clone()
        yield
    finally:
        for config in tying:
            config.tie_word_embeddings = True
