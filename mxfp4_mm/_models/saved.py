"""Our own saved format, which docs/models.md defines: writing it, and reading it back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_mm import _formats
from mxfp4_mm._formats import BLOCK
from mxfp4_mm._linear import MXFP4Linear
from mxfp4_mm._models import layers
from mxfp4_mm._models.checkpoint import Layer, LayerOptions, Reader, Settings, Tensors
from mxfp4_mm._models.config import METHOD
from mxfp4_mm._models.scaling import ScaledActivation
from mxfp4_mm._rotation import Rotation

VERSION = 3
_OLDEST_VERSION = 2  # version 1 is a bare state dict of shuffled tensors, with no configuration

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in _formats.VALUE_DTYPES}
_ROTATION = "input_rotation.matrix"
_LAYER_KEYS = ("b_shuffle", "b_scale_sh", "weight", "weight_scale", "_extra_state", _ROTATION)


def describe(model: Any) -> dict[str, Any]:
    """The `quantization_config` for the model's layers as they are now."""
    quantised = layers.named(model, MXFP4Linear)
    return _settings(quantised, _stored_rotations(rotations_of(model)), model.dtype)


def stored_form(
    model: Any, given: Mapping[str, Tensor] | None = None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to save and their `quantization_config`, for the model's state or a given one.

    The codes are called `weight` so that a transformers that has not been told of this format
    fails on their shape. Under another name it would go on with random weights.
    """
    state = dict(model.state_dict() if given is None else given)
    quantised, rotations = layers.named(model, MXFP4Linear), rotations_of(model)
    for name, layer in quantised.items():
        own = {key: state.pop(f"{name}.{key}") for key in _LAYER_KEYS if f"{name}.{key}" in state}
        if given is not None:
            layer = quantised[name] = _with_state(name, layer, own)
            rotations.pop(name, None)
            if hasattr(layer, "input_rotation"):
                rotations[name] = layer.input_rotation
        state[f"{name}.weight"], state[f"{name}.weight_scale"] = whole_tensors(layer)
        if (bias := state.get(f"{name}.bias")) is not None:
            state[f"{name}.bias"] = bias.clone()  # a layer may have two names, a stored tensor one
    for name in rotations:
        if (matrix := state.pop(f"{name}.{_ROTATION}", None)) is not None and given is not None:
            rotations[name] = Rotation(matrix)
    if stray := next((key for key in state if key.endswith(".b_shuffle")), None):
        raise ValueError(f"state_dict has {stray}, but the model has no such MXFP4Linear")
    stored_rotations = _stored_rotations(rotations)
    state |= {key: matrix for key, (matrix, _, _) in stored_rotations.items()}
    return state, _settings(quantised, stored_rotations, model.dtype)


def whole_tensors(layer: MXFP4Linear) -> tuple[Tensor, Tensor]:
    """The layer's codes and scales on the CPU. If it is split, every rank must ask for them."""
    codes, scales = (tensor.cpu() for tensor in layer.to_quantized())
    if not hasattr(layer, "_share"):
        return codes, scales
    shares: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(shares, (layer._share, codes, scales))
    n, blocks = layer.out_features, -(-layer.in_features // BLOCK)
    codes, scales = codes.new_empty(n, blocks * BLOCK // 2), scales.new_empty(n, blocks)
    for share, its_codes, its_scales in shares:
        share.packed(BLOCK // 2).put(codes, its_codes)
        share.packed(1).put(scales, its_scales)
    return codes, scales


def rotations_of(model: nn.Module) -> dict[str, Rotation]:
    """By the name of the layer."""
    found = layers.named(model, Rotation)
    return {name.removesuffix(".input_rotation"): turn for name, turn in found.items()}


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
        known = stored | {layer.stored_name for layer in layers}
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


def _with_state(name: str, layer: MXFP4Linear, state: dict[str, Tensor]) -> MXFP4Linear:
    """A layer that is like this one, but holds the state."""
    n, k = layer.weight.shape
    new = MXFP4Linear(
        k, n, False, "meta", layer.weight.dtype, activations=layer.activations, exact=layer.exact
    )
    if "_extra_state" not in state and hasattr(layer, "input_rotation"):
        state = {_ROTATION: layer.get_buffer(_ROTATION)} | state
    try:
        new.load_state_dict(state, assign=True)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"state_dict does not fit the MXFP4Linear {name}: {error}") from error
    if hasattr(layer, "_share"):
        new._share, new.in_features, new.out_features = (
            layer._share,
            layer.in_features,
            layer.out_features,
        )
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
    quantised: dict[str, MXFP4Linear], rotations: _StoredRotations, model_dtype: torch.dtype
) -> dict[str, Any]:
    groups = defaultdict(list)
    for name, layer in quantised.items():
        dtype = layer.weight.dtype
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
