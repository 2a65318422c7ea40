"""Putting a checkpoint's quantised layers into a model, around transformers' loading of it.

The model starts on the meta device, where each quantised layer is replaced by a stand-in.
transformers places and splits the model, and loads the tensors that we have not claimed. Then each
stand-in reads its own, so that no quantised weight ever exists in bfloat16.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightRenaming
from transformers.integrations.accelerate import get_device

from mxfp4_mm._layer import key_of
from mxfp4_mm._models import layers, rotation, unused
from mxfp4_mm._models.checkpoint import LayerOptions, Tensors, unsupported
from mxfp4_mm._models.scaling import ScaledActivation
from mxfp4_mm._models.splitting import Share
from mxfp4_mm._models.unloaded import Read, UnloadedLinear
from mxfp4_mm._rotation import Rotation

_CLAIMED = "mxfp4_mm_claimed"
_LARGEST_UNSHARED_ROTATION = 256  # safetensors cannot save a state in which layers share one


class Assembly:
    """Collects what a model needs beyond transformers' loading, and adds it at the right moment."""

    def __init__(self, model: Any, tensors: Tensors) -> None:
        self.model, self.tensors = model, tensors
        self.stand_ins: dict[str, Any] = {}  # by name; each has `fill(device)` until it is filled
        self.rotations: dict[str, Rotation] = {}  # by the name of the layer
        self.experts_rotations: dict[tuple[str, str], Rotation] = {}  # and of its weight
        self.scaled_activations: dict[str, ScaledActivation] = {}
        self._kept_in_float32 = list(model._get_dtype_plan(model.dtype))
        self._shapes: dict[str, torch.Size] = {}

    def add(self, names: Sequence[str], stand_in: nn.Module) -> None:
        layers.replace(self.model, names, stand_in)
        self.stand_ins[names[0]] = stand_in

    def add_linear(self, names: Sequence[str], options: LayerOptions, read: Read | None) -> None:
        if self.keeps_float32(f"{names[0]}.weight"):
            options = dataclasses.replace(options, dtype=torch.float32)
        linear = self.model.get_submodule(names[0])
        self.add(names, UnloadedLinear(names[0], linear, options, read))

    def keeps_float32(self, parameter_name: str) -> bool:
        """Whether the model would keep this in float32, as its results overflow a narrower type."""
        patterns = (pattern.replace("*", ".*") for pattern in self._kept_in_float32)
        return any(re.search(pattern, parameter_name) for pattern in patterns)

    def start(self, *, allow_unused: bool) -> None:
        """Call this once all is added, and before transformers loads anything."""
        model = self.model
        layers.untie(model, self.stand_ins.values())
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _CLAIMED}
        # A quantiser has no hook between the loading and the dispatch to devices.
        _after(model, "_move_missing_keys_from_meta_to_device", self._fill)
        if not allow_unused:
            _after(
                model,
                "_adjust_missing_and_unexpected_keys",
                lambda report: unused.require_harmless(model, report.unexpected_keys),
            )

    def renaming(self) -> WeightRenaming:
        """The step that keeps transformers from the tensors that we read ourselves."""
        return _HideClaimed(self.tensors.claimed)

    def require_complete(self) -> None:
        # Some versions of transformers check no shapes once a quantiser is involved.
        for name, tensor in self.model.state_dict().items():
            if tensor.shape != (shape := self._shapes.get(name, tensor.shape)):
                raise ValueError(
                    f"the checkpoint's {name} has shape {list(tensor.shape)}, "
                    f"but its configuration calls for {list(shape)}"
                )
        for name, layer in layers.named(self.model, layers.QUANTISED).items():
            if any(tensor.is_meta for tensor in layer.buffers()):
                raise ValueError(f"{name} was offloaded; do not give offload_buffers=True")

    def _fill(self, missing_keys: Any, device_map: Any, *unused: Any) -> None:
        def device(name: str) -> torch.device:
            return torch.device(get_device(device_map, f"{name}.weight", valid_torch_device=True))

        present = layers.named(self.model, nn.Module)  # a stage of a pipeline has only some
        # The largest weights are read while the others' memory is still free.
        for name, stand_in in sorted(self.stand_ins.items(), key=lambda it: -_read_at_once(it[1])):
            if name in present and hasattr(stand_in, "fill"):
                stand_in.fill(device(name))
        placed: list[Rotation] = []
        for name in filter(present.__contains__, self.rotations):
            layer, turn = present[name], _placed(self.rotations[name], device(name), placed)
            share = getattr(layer, "_share", None) or Share.of(layer.weight)
            share.require_whole_blocks(name, layer.in_features, len(turn.matrix))
            rotation.attach(layer, turn)
        for (name, weight), wanted in self.experts_rotations.items():
            if layer := present.get(name):
                if share := getattr(layer, "_shares", {}).get(weight):
                    share.require_whole_blocks(name, 0, len(wanted.matrix))
                turn = _placed(wanted, device(name), placed)
                setattr(layer, key_of(weight, "input_rotation"), turn)
        for name in filter(present.__contains__, self.scaled_activations):
            if (getattr(self.model, "_tp_size", None) or 1) > 1:
                raise unsupported(f"scales for the output of {name}, under tensor parallelism")
            layers.replace(self.model, [name], self.scaled_activations[name].to(device(name)))


class _HideClaimed(WeightRenaming):
    def __init__(self, claimed: set[str]) -> None:
        super().__init__(_CLAIMED, _CLAIMED)
        self._claimed = claimed

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return _CLAIMED if source_key in self._claimed else source_key, None


def _after(model: Any, method_name: str, callback: Callable[..., None]) -> None:
    """After the model's next call of this method, call back with the same arguments."""
    method = getattr(model, method_name)

    def wrapped(*arguments: Any) -> None:
        delattr(model, method_name)
        method(*arguments)
        callback(*arguments)

    setattr(model, method_name, wrapped)


def _read_at_once(stand_in: nn.Module) -> int:
    """Experts are read one at a time, and count as small."""
    return stand_in.weight.numel() if isinstance(stand_in, UnloadedLinear) else 0


def _placed(wanted: Rotation, device: torch.device, placed: list[Rotation]) -> Rotation:
    """A copy on the device. Of a large matrix there is only one, however many layers use it."""
    matrix: Tensor = wanted.matrix.to(device)
    if len(matrix) <= _LARGEST_UNSHARED_ROTATION:
        return Rotation(matrix, 1.0)
    same = (x for x in placed if x.matrix.device == matrix.device and x.matrix.equal(matrix))
    if not (found := next(same, None)):
        placed.append(found := Rotation(matrix, 1.0))
    return found
