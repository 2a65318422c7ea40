"""Reading the configuration of a checkpoint in the compressed-tensors format."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import nn

from mxfp4_mm._formats import BLOCK
from mxfp4_mm._models.checkpoint import (
    Layer,
    LayerOptions,
    Reader,
    Settings,
    Tensors,
    expressions,
    require_settings,
    unsupported,
)
from mxfp4_mm._rotation import Rotation

MXFP4 = {
    "type": "float",
    "num_bits": 4,
    "strategy": "group",
    "group_size": BLOCK,
    "symmetric": True,
}
_E8M0 = (None, "torch.uint8", "torch.float8_e8m0fnu")  # as a `scale_dtype`
PACKED = "mxfp4-pack-quantized"
_HADAMARD_TYPES = ("hadamard", "random-hadamard")
_IN_THE_WEIGHTS = ("weight_input", "weight_output")  # such a transform leaves nothing to run


class CompressedTensorsReader(Reader):
    codes_name = "weight_packed"

    def __init__(self, config: Settings) -> None:
        self._ignored = config.get("ignore") or []
        self._by_target = {
            target: _options(name, group, config.get("format"))
            for name, group in config["config_groups"].items()
            for target in group["targets"]
        }
        if cache := config.get("kv_cache_scheme"):
            require_settings("a KV cache that is not FP8", cache, {"type": "float", "num_bits": 8})
            self.has_fp8_cache = True
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise unsupported(f"sparse weights ({config['sparsity_config']['format']})")
        expressions([*self._ignored, *self._by_target])  # refuses a malformed one now
        self._transforms = []
        transforms = (config.get("transform_config") or {}).get("config_groups") or {}
        for name, scheme in transforms.items():
            if scheme["type"] not in (*_HADAMARD_TYPES, "random-matrix"):
                raise unsupported(f"the transform {scheme['type']!r}")
            for use in scheme["apply"]:
                if use["location"] == "input":
                    self._transforms.append((name, scheme, use))
                elif use["location"] not in _IN_THE_WEIGHTS:
                    raise unsupported(f"the transform {name!r} at {use['location']!r}")

    def options(self, layer: Layer) -> LayerOptions | None:
        targets = _matches(layer, self._by_target)
        if not isinstance(layer.module, nn.Linear) or not targets or _matches(layer, self._ignored):
            return None
        return self._by_target[targets[0]]

    def rotations(self, layers: Sequence[Layer], tensors: Tensors) -> dict[str, Rotation]:
        rotations: dict[str, Rotation] = {}
        for group, scheme, use in self._transforms:
            by_size = defaultdict(list)
            for layer in layers:
                if not _matches(layer, use["targets"]) or _matches(layer, use.get("ignore") or []):
                    continue
                if not isinstance(layer.module, nn.Linear):
                    raise unsupported(f"the transform {group!r} on {layer.name}, no linear layer")
                by_size[scheme.get("head_dim") or layer.module.in_features].append(layer)
            for alike in by_size.values():
                prefixes = {layer.name: f"{layer.stored_name}.{group}_input" for layer in alike}
                stored = [p for p in prefixes.values() if f"{p}.weight" in tensors.dtypes]
                for name, prefix in prefixes.items():
                    if name in rotations:
                        raise unsupported(f"two transforms of the input of {name}")
                    # Layers of one size share a matrix, which may be stored under only one.
                    source = stored[0] if stored and prefix not in stored else prefix
                    rotations[name] = _rotation(source, scheme, use, tensors)
        return rotations


def _options(name: str, group: Settings, model_format: str | None) -> LayerOptions:
    require_settings(f"weights that are not MXFP4 in {name}", group.get("weights") or {}, MXFP4)
    if (stored_as := group.get("format") or model_format) != PACKED:
        raise unsupported(f"weights stored as {stored_as!r} and not {PACKED!r} in {name}")
    if group.get("output_activations"):
        raise unsupported(f"quantised output_activations in {name}")
    if not (inputs := group.get("input_activations")):
        return LayerOptions("bf16")
    what = f"activations that are not MXFP4 (W4A{inputs.get('num_bits')}) in {name}"
    require_settings(what, inputs, MXFP4 | {"dynamic": True})
    if inputs.get("scale_dtype") not in _E8M0:
        raise unsupported(f"{what} (their scales are {inputs['scale_dtype']})")
    return LayerOptions("mxfp4")


def _matches(layer: Layer, targets: Iterable[str]) -> list[str]:
    """The targets that name this layer: first its name, then expressions, then its classes."""
    targets = sorted(targets)
    classes = [cls.__name__ for cls in type(layer.module).__mro__]
    return [
        *(target for target in targets if target in layer.names),
        *(f"re:{e.pattern}" for e in expressions(targets) if any(map(e.match, layer.names))),
        *(target for target in targets if target in classes),
    ]


def _rotation(prefix: str, scheme: Settings, use: Settings, tensors: Tensors) -> Rotation:
    if scheme["type"] not in _HADAMARD_TYPES:
        return tensors.rotation(f"{prefix}.weight", 1.0)  # already inverted, if it should be
    size = tensors.shapes.get(f"{prefix}.weight") or [1]
    stored = tensors.rotation(f"{prefix}.weight", size[0] ** 0.5)
    if not scheme.get("randomize") and not use.get("inverse"):
        return stored
    matrix = stored.matrix
    if scheme.get("randomize"):
        order = tensors.read(f"{prefix}.perm")
        matrix = matrix[order][:, order]
    return Rotation(matrix.T if use.get("inverse") else matrix, 1.0)
