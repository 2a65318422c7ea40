"""Reading the configuration of a checkpoint from AMD's Quark."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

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

_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": BLOCK, "scale_format": "e8m0"}
_OUR_ROUNDING = {"is_dynamic": True, "scale_calculation_mode": "even", "round_method": "half_even"}
# These only choose better weights. AWQ may also store scales for an activation's output.
_OFFLINE_ALGORITHMS = ("autoround", "autosmoothquant", "awq", "gptaq", "gptq", "qronos", "smooth")
_SHARED_ROTATION = re.compile(r"(?:^|\.)shared_input_rotation_(\d+)$")


class QuarkReader(Reader):
    def __init__(self, config: Settings) -> None:
        export = config.get("export") or {}
        require_settings("weights that are not packed", export, {"weight_format": "real_quantized"})
        cached = config.get("kv_cache_quant_config") or {}
        for pattern, scheme in cached.items():
            if not _has_fp8_output(scheme):
                raise unsupported(f"a KV cache that is not FP8 ({pattern})")
        cached = {*cached, *(export.get("kv_cache_group") or ())}
        self.has_fp8_cache = bool(cached)
        if config.get("softmax_quant_spec"):
            raise unsupported("a quantised softmax")
        self._excluded = config.get("exclude") or []
        self._excluded_expressions = expressions(self._excluded)  # vLLM reads these too
        self._default = _options("its layers", config["global_quant_config"])
        self._by_name, self._by_type = (
            {
                key: _options(key, scheme, is_cached=key in cached)
                for key, scheme in (config.get(table) or {}).items()
            }
            for table in ("layer_quant_config", "layer_type_quant_config")
        )
        self._rotation: Settings = {}
        algorithms = config.get("algo_config") or []
        for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
            if algorithm["name"] == "rotation":
                self._rotation = algorithm
            elif algorithm["name"] == "quarot":  # the older name, with other defaults
                self._rotation = {"r1": True, "r4": True} | algorithm
            elif algorithm["name"] not in _OFFLINE_ALGORITHMS:
                raise unsupported(f"the transform {algorithm['name']!r}")
        if self._rotation.get("r3"):
            raise unsupported("the rotation r3, of queries and keys")

    def options(self, layer: Layer) -> LayerOptions | None:
        if not isinstance(layer.module, nn.Linear) or any(map(self._is_excluded, layer.names)):
            return None
        exact = [name for name in layer.names if name in self._by_name]
        wild = [key for key in self._by_name for name in layer.names if fnmatchcase(name, key)]
        if keys := exact or wild:
            return self._by_name[keys[0]]
        return self._by_type.get("Linear", self._default)

    def _is_excluded(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self._excluded) or any(
            expression.match(name) for expression in self._excluded_expressions
        )

    def rotations(self, layers: Sequence[Layer], tensors: Tensors) -> dict[str, Rotation]:
        shared = {int(m[1]): m.string for m in map(_SHARED_ROTATION.search, tensors.dtypes) if m}
        tensors.claimed.update(shared.values() if self._rotation else ())
        rotations, due = {}, self._rotated_layers()
        for layer in layers:
            key = f"{layer.stored_name}.input_rotation"
            is_due = any(fnmatchcase(name, pattern) for name in layer.names for pattern in due)
            if key in tensors.dtypes:
                rotations[layer.name] = tensors.rotation(key)
            elif is_due and self.options(layer):
                size = self._rotation.get("rotation_size") or layer.module.in_features
                rotations[layer.name] = tensors.rotation(shared.get(size, key))  # type: ignore[arg-type]
        has_online_r1 = self._rotation.get("r1") and self._rotation.get("online_r1_rotation")
        if (shared or has_online_r1) and not rotations:
            raise ValueError("the checkpoint calls for rotations, but no layer has input_rotation")
        return rotations

    def _rotated_layers(self) -> list[str]:
        """Patterns for the layers whose input is rotated at run time."""
        settings = self._rotation
        if listed := (settings.get("online_config") or {}).get("online_rotation_layers"):
            return listed
        patterns = ["*down_proj"] if settings.get("r4") else []
        if settings.get("r1") and settings.get("online_r1_rotation"):
            for part, index in (("first_layer", "0"), ("middle_layers", "[1-9]*")):
                for group in (settings.get("scaling_layers") or {}).get(part) or ():
                    targets = group.get("target_modules") or group.get("next_modules") or ()
                    patterns += [name.replace("layer_id", index) for name in targets]
        return patterns


def _has_fp8_output(scheme: Settings) -> bool:
    return str((scheme.get("output_tensors") or {}).get("dtype")).startswith("fp8")


def _options(where: str, scheme: Settings, *, is_cached: bool = False) -> LayerOptions | None:
    if scheme.get("bias"):
        raise unsupported(f"quantised bias in {where}")
    if scheme.get("output_tensors") and not (is_cached and _has_fp8_output(scheme)):
        raise unsupported(f"quantised output_tensors in {where}")
    weight, inputs = scheme.get("weight"), scheme.get("input_tensors")
    if not weight and not inputs:
        return None
    _require_mxfp4(f"weights that are not MXFP4 in {where}", weight or {})
    if not inputs:
        return LayerOptions("bf16")
    recipe = " (W4A8)" if isinstance(inputs, dict) and "8" in inputs["dtype"][:4] else ""
    _require_mxfp4(f"activations that are not MXFP4{recipe} in {where}", inputs)
    rounding = {**inputs, "scale_calculation_mode": inputs.get("scale_calculation_mode") or "even"}
    require_settings(f"another rounding of activations in {where}", rounding, _OUR_ROUNDING)
    return LayerOptions("mxfp4")


def _require_mxfp4(what: str, specification: Settings | list[Settings]) -> None:
    if isinstance(specification, list):
        raise unsupported(f"{what} (they are quantised in {len(specification)} stages)")
    require_settings(what, specification, _MXFP4)
    if specification.get("ch_axis", -1) not in (-1, 1):
        raise unsupported(f"{what} (the blocks run along axis {specification['ch_axis']})")
