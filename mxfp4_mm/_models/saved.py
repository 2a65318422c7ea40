"""Our own saved format, which docs/models.md defines: writing it, and reading it back."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_mm import _formats
from mxfp4_mm._formats import BLOCK
from mxfp4_mm._layer import PackedLayer
from mxfp4_mm._models import layers
from mxfp4_mm._models.checkpoint import Layer, LayerOptions, Reader, Settings, Tensors
from mxfp4_mm._models.config import METHOD
from mxfp4_mm._models.scaling import ScaledActivation
from mxfp4_mm._rotation import Rotation

VERSION = 3
_OLDEST_VERSION = 2  # version 1 is a bare state dict of shuffled tensors, with no configuration

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in _formats.VALUE_DTYPES}
_ROTATION = "input_rotation.matrix"


def describe(model: Any) -> dict[str, Any]:
    """The `quantization_config` for the model's layers as they are now."""
    quantised = layers.named(model, layers.QUANTISED)
    return _settings(quantised, _stored_rotations(rotations_of(model)), model.dtype)


def stored_form(
    model: Any, given: Mapping[str, Tensor] | None = None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to save and their `quantization_config`, for the model's state or a given one.

    The codes are called `weight` so that a transformers that has not been told of this format
    fails on their shape. Under another name it would go on with random weights.
    """
    state = dict(model.state_dict() if given is None else given)
    quantised, rotations = layers.named(model, layers.QUANTISED), rotations_of(model)
    for name, layer in quantised.items():
        keys = [*layer._keys("b_shuffle", "b_scale_sh", _ROTATION), "_extra_state"]
        keys += [weight + ending for weight in layer._weights for ending in ("", "_scale")]
        own = {key: state.pop(f"{name}.{key}") for key in keys if f"{name}.{key}" in state}
        if given is not None:
            for key in rotations_of(layer, name):
                del rotations[key]
            layer = quantised[name] = _with_state(name, layer, own)
            rotations |= rotations_of(layer, name)
        for weight in layer._weights:
            key = f"{name}.{weight}"
            state[key], state[f"{key}_scale"] = whole_tensors(layer, weight)
        for key in (f"{name}.{bias}" for bias in layer._keys("bias")):
            if key in state:
                state[key] = state[key].clone()  # a layer may have two names, a stored tensor one
    for name in rotations:
        if (matrix := state.pop(f"{name}.{_ROTATION}", None)) is not None and given is not None:
            rotations[name] = Rotation(matrix)
    if stray := next((key for key in state if key.endswith("b_shuffle")), None):
        raise ValueError(f"state_dict has {stray}, but the model has no such MXFP4 layer")
    stored_rotations = _stored_rotations(rotations)
    state |= {key: matrix for key, (matrix, _, _) in stored_rotations.items()}
    return state, _settings(quantised, stored_rotations, model.dtype)


def whole_tensors(layer: Any, weight: str = "weight") -> tuple[Tensor, Tensor]:
    """A weight's codes and scales on the CPU. If it is split, every rank must ask for them."""
    codes, scales = (tensor.cpu() for tensor in layer._source(weight)().to_quantized())
    own = getattr(layer, "_share", None) or getattr(layer, "_shares", {}).get(weight)
    if not own:
        return codes, scales
    shares: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(shares, (own, codes, scales))
    axes = zip(*(share.axes for share, _, _ in shares), strict=True)
    *rows, k = (max(runs[-1].stop for runs in axis) for axis in axes)
    blocks = -(-k // BLOCK)
    codes, scales = codes.new_empty(*rows, blocks * BLOCK // 2), scales.new_empty(*rows, blocks)
    for share, its_codes, its_scales in shares:
        share.packed(BLOCK // 2).put(codes, its_codes)
        share.packed(1).put(scales, its_scales)
    return codes, scales


def rotations_of(model: nn.Module, prefix: str = "") -> dict[str, Rotation]:
    """By the name of the layer or, for experts, of the weight."""
    modules = model.named_modules(prefix=prefix, remove_duplicate=False)
    found = {name: module for name, module in modules if isinstance(module, Rotation)}
    return {re.sub("[._]input_rotation$", "", name): turn for name, turn in found.items()}


def has_our_layers(model: nn.Module) -> bool:
    ours = (*layers.QUANTISED, Rotation, ScaledActivation)
    return any(isinstance(module, ours) for module in model.modules())


class SavedReader(Reader):
    def __init__(self, config: Settings) -> None:
        if (version := config.get("version")) not in range(_OLDEST_VERSION, VERSION + 1):
            raise ValueError(
                f"the checkpoint is in version {version!r} of mxfp4_mm's format, and this release "
                f"reads up to version {VERSION}; upgrade mxfp4-mm"
            )
        self._rotations = [(r["tensor"], r["divisor"], r["layers"]) for r in config["rotations"]]
        self._options: dict[str, LayerOptions] = {}
        for group in config["groups"]:
            _formats.require_options(group["activations"], group["exact"])
            dtype = _DTYPES[group["dtype"]] if group["dtype"] else None
            options = LayerOptions(group["activations"], group["exact"], dtype)
            self._options |= dict.fromkeys(group["layers"], options)
        for what in ("groups", "rotations"):
            seen = set()
            for name in (name for entry in config[what] for name in entry["layers"]):
                if name in seen:
                    raise ValueError(f"the checkpoint lists {name} twice among its {what}")
                seen.add(name)

    def prepare(self, layers: Sequence[Layer], tensors: Tensors) -> None:
        """A listed layer may be stored and not in the model, as when one tower is opened."""
        stored = {key.rpartition(".")[0] for key in tensors.dtypes}
        known = stored | tensors.dtypes.keys() | {layer.stored_name for layer in layers}
        for name in (*self._options, *(name for *_, names in self._rotations for name in names)):
            if name not in known:
                raise ValueError(f"the checkpoint's configuration lists {name}, which is no layer")

    def options(self, layer: Layer) -> LayerOptions | None:
        return self._options.get(layer.stored_name)

    def rotations(self, layers: Sequence[Layer], tensors: Tensors) -> dict[str, Rotation]:
        stored: dict[str, Rotation] = {}
        for key, divisor, names in self._rotations:
            stored |= dict.fromkeys(names, tensors.rotation(key, divisor))
        return {
            layer.name: stored[layer.stored_name] for layer in layers if layer.stored_name in stored
        }


def _with_state(name: str, layer: PackedLayer, state: dict[str, Tensor]) -> PackedLayer:
    """A layer that is like this one, but holds the state and nothing else."""
    new, packed = copy.copy(layer), layer._keys("b_shuffle", "b_scale_sh")
    new._parameters = dict.fromkeys([*layer._weights, *layer._keys("bias")])
    new._buffers, new._modules = {key: layer.get_buffer(key).to("meta") for key in packed}, {}
    new._renew_weight()
    if "_extra_state" not in state:
        state = {k: x for k, x in layer.named_buffers() if k in layer._keys(_ROTATION)} | state
    try:
        new.load_state_dict(state, assign=True)
    except (RuntimeError, TypeError, ValueError) as error:
        kind = type(layer).__name__
        raise ValueError(f"state_dict does not fit the {kind} {name}: {error}") from error
    return new


_StoredRotations = dict[str, tuple[Tensor, float, list[str]]]  # a matrix, its divisor, its layers


def _stored_rotations(rotations: dict[str, Rotation]) -> _StoredRotations:
    """Each distinct matrix once, by its key. A Hadamard matrix is stored as its signs."""
    distinct: list[tuple[Rotation, list[str]]] = []
    for name, turn in rotations.items():
        for other, names in distinct:
            if other is turn or other.matrix.equal(turn.matrix.to(other.matrix.device)):
                names.append(name)
                break
        else:
            distinct.append((turn, [name]))
    stored = {}
    for index, (turn, names) in enumerate(distinct):
        signs = turn.signs()
        matrix, divisor = (turn.matrix, 1.0) if signs is None else (signs, len(signs) ** 0.5)
        stored[f"{METHOD}.rotations.{index}"] = matrix, divisor, names
    return stored


def _settings(
    quantised: dict[str, PackedLayer], rotations: _StoredRotations, model_dtype: torch.dtype
) -> dict[str, Any]:
    groups = defaultdict(list)
    for name, layer in quantised.items():
        dtype = layer._weight_dtype()
        own_dtype = None if dtype == model_dtype else str(dtype).removeprefix("torch.")
        groups[layer.activations, layer.exact, own_dtype].append(name)
    return {
        "quant_method": METHOD,
        "version": VERSION,
        "groups": [
            {"activations": activations, "exact": exact, "dtype": dtype, "layers": names}
            for (activations, exact, dtype), names in groups.items()
        ],
        "rotations": [
            {"tensor": key, "divisor": divisor, "layers": names}
            for key, (_, divisor, names) in rotations.items()
        ],
    }
