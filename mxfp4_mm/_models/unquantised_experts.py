"""Quantising a plain checkpoint's experts one at a time, as they are read."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import Transpose

from mxfp4_mm import _formats
from mxfp4_mm._experts import plain_weights
from mxfp4_mm._models import naming, stored_experts
from mxfp4_mm._models.assembly import Assembly
from mxfp4_mm._models.checkpoint import FLOATS, LayerOptions, Tensors
from mxfp4_mm._models.stored_experts import StoredExperts
from mxfp4_mm._models.unloaded_experts import Read
from mxfp4_mm._stacked import Quantized

_Source = tuple[dict[str, list[int]], Callable[[int], Tensor]]  # its tensors' shapes; an expert


def add(
    assembly: Assembly, stored: StoredExperts, options: LayerOptions, rename: naming.Rename
) -> bool:
    """Return False, and do nothing, if only transformers can put these weights together."""
    tensors, module = assembly.tensors, stored.layer.module
    find = _stacked if stored.is_stacked else _separate
    sources = {name: find(tensors, stored, name, rename) for name in plain_weights(module)}
    if not all(sources.values()):
        return False
    reads = {}
    for name, weight in plain_weights(module).items():
        shapes, expert = sources[name]  # type: ignore[misc]
        for key, shape in shapes.items():
            tensors.claim(key, shape, FLOATS)
        is_wide = assembly.keeps_float32(f"{stored.layer.name}.{name}")
        reads[name] = _quantising(expert, torch.float32 if is_wide else weight.dtype)
    stored_experts.add_stand_in(assembly, stored.names, options, reads, {})
    return True


def _stacked(
    tensors: Tensors, stored: StoredExperts, name: str, rename: naming.Rename
) -> _Source | None:
    module: Any = stored.layer.module
    shape = list(getattr(module, name).shape)
    alike = (key for key, own in tensors.shapes.items() if sorted(own) == sorted(shape))
    wanted = f"{stored.layer.name}.{name}"
    if not (key := next((key for key in alike if rename(key)[0] == wanted), None)):
        return None
    is_turned = False
    for step in getattr(rename(key)[1], "operations", ()):
        if not isinstance(step, Transpose) or {step.dim0 % 3, step.dim1 % 3} != {1, 2}:
            return None
        is_turned ^= not (step.check_dims and tensors.shapes[key] == shape)

    def expert(index: int) -> Tensor:
        weight = tensors.view(key)[index]
        return weight.T if is_turned != module.is_transposed else weight

    return {key: [shape[0], shape[2], shape[1]] if is_turned else shape}, expert


def _separate(
    tensors: Tensors, stored: StoredExperts, name: str, rename: naming.Rename
) -> _Source | None:
    keys = [[f"{part.stored_name}.weight" for part in own] for own in stored.parts[name]]
    if not naming.only_stacks(rename(keys[0][0])[1]):
        return None
    shape = list(stored.parts[name][0][0].module.get_parameter("weight").shape)
    shapes = {key: shape for own in keys for key in own}
    return shapes, lambda index: torch.cat([*tensors.views(keys[index])])


def _quantising(expert: Callable[[int], Tensor], dtype: torch.dtype) -> Read:
    def read(indices: Sequence[int], device: torch.device) -> Iterator[Quantized]:
        return (_formats.quantize_padded(expert(index).to(device, dtype)) for index in indices)

    return read
