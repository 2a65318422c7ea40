"""Finding a checkpoint's quantised experts: stacked, or stored as linear layers of each expert."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxfp4_mm._experts import plain_weights
from mxfp4_mm._formats import BLOCK
from mxfp4_mm._layer import key_of
from mxfp4_mm._models import layers, naming
from mxfp4_mm._models.assembly import Assembly
from mxfp4_mm._models.checkpoint import (
    BYTES,
    FLOATS,
    SCALES,
    Layer,
    LayerOptions,
    Reader,
    Tensors,
    unsupported,
)
from mxfp4_mm._models.unloaded_experts import UnloadedExperts
from mxfp4_mm._rotation import Rotation
from mxfp4_mm._stacked import Quantized

_STACKED = re.compile(r"(.+)\.down_proj(?:_blocks|_scales?)?")
_OF_ONE_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)\.weight(?:_packed)?")


class StoredExperts(NamedTuple):
    names: list[str]
    layer: Layer
    # For each weight, each expert's linear layers; or a single layer, if it is stacked.
    parts: dict[str, list[list[Layer]]]
    is_stacked: bool

    @property
    def layers(self) -> list[Layer]:
        """These are no modules of the model, but a configuration speaks of them."""
        return [part for experts in self.parts.values() for own in experts for part in own]

    def has_scales(self, tensors: Tensors) -> bool:
        names = (part.stored_name for part in self.layers)
        if not self.is_stacked:
            return any(map(tensors.scales_of, names))
        return any(f"{x}_scale" in tensors.dtypes or f"{x}_scales" in tensors.dtypes for x in names)


def find(model: Any, tensors: Tensors) -> list[StoredExperts]:
    """The model's modules of experts, and how each is stored."""
    modules = layers.experts(model)
    if not modules:
        return []
    rename = naming.renamer(model)
    stacked, by_expert = {}, defaultdict(set)
    for key in tensors.dtypes:
        if match := _STACKED.fullmatch(key):
            stacked[rename(f"{match[1]}.down_proj")[0].removesuffix(".down_proj")] = match[1]
        elif match := _OF_ONE_EXPERT.fullmatch(key):
            by_expert[match[1]].add(match[3])
    separate: dict[str, Any] = {}
    for prefix, stored_names in by_expert.items():
        name, parts = _parts_of_weights(rename, prefix, stored_names)
        separate[name] = prefix, parts
    found = []
    for names in layers.names_of_each(modules):
        module = modules[name := names[0]]
        if (own := next(filter(None, map(separate.get, names)), None)) and name not in stacked:
            layer = Layer(name, own[0], module)
            found.append(StoredExperts(names, layer, _linear_layers(layer, own[1], tensors), False))
        else:
            prefix = next(filter(None, map(stacked.get, names)), name)
            whole = {
                key: [[Layer(f"{name}.{key}", f"{prefix}.{key}", nn.Module())]]
                for key in plain_weights(module)
            }
            found.append(StoredExperts(names, Layer(name, prefix, module), whole, True))
    return found


def add(assembly: Assembly, reader: Reader, stored: StoredExperts) -> None:
    """Claim the tensors, and take these experts' rotations from among the assembly's."""
    name, tensors, module = stored.layer.name, assembly.tensors, stored.layer.module
    described = [stored.layer] if stored.is_stacked else stored.layers
    options, *others = {reader.options(layer) for layer in described}
    rotations = {key: _one_rotation(assembly, name, own) for key, own in stored.parts.items()}
    # Producers do not list what they never saw as linear layers.
    if not stored.has_scales(tensors) and not (stored.is_stacked and options):
        if any(rotations.values()):
            raise unsupported(f"a rotation for {name}, whose experts are not quantised")
        return
    if others:
        raise unsupported(f"experts that are not all quantised in one way ({name})")
    if not options:
        raise ValueError(f"{name} is quantised, but the configuration does not say how")
    reads, biases = {}, {}
    for key, weight in plain_weights(module).items():
        if (turn := rotations[key]) and weight.shape[2] % len(turn.matrix):
            size = len(turn.matrix)
            raise ValueError(f"{name}.{key} has {weight.shape[2]} inputs, but a rotation of {size}")
        if stored.is_stacked:
            reads[key] = _stacked_reader(tensors, reader, stored.parts[key][0][0], weight.shape)
        else:
            join = functools.partial(_joined, not getattr(module, "is_concatenated", True))
            reads[key] = _separate_reader(tensors, reader, stored.parts[key], join)
            if module._parameters.get(bias := key_of(key, "bias")) is not None:
                biases[bias] = _bias_reader(tensors, stored.parts[key], join)
        if turn:
            assembly.experts_rotations[name, key] = turn
    add_stand_in(assembly, stored.names, options, reads, biases)


def add_stand_in(
    assembly: Assembly, names: Sequence[str], options: LayerOptions, reads: Any, biases: Any
) -> None:
    if assembly.keeps_float32(f"{names[0]}.down_proj"):
        options = dataclasses.replace(options, dtype=torch.float32)
    module = assembly.model.get_submodule(names[0])
    assembly.add(names, UnloadedExperts.of(names[0], module, options, reads, biases))


def _parts_of_weights(
    rename: naming.Rename, prefix: str, stored_names: set[str]
) -> tuple[str, dict[str, Sequence[str]]]:
    """The module's name in the model, and for each of its weights the layers that make it up."""
    name = rename(f"{prefix}.down_proj")[0].removesuffix(".down_proj")
    parts: dict[str, Sequence[str]] = {key: [key] for key in stored_names}
    parts |= {key: own for key, own in naming.USUAL_PARTS.items() if stored_names.issuperset(own)}
    for stored_name in sorted(stored_names):
        renamed, converter = rename(f"{prefix}.0.{stored_name}.weight")
        if converter and len(converter.target_patterns) == 1:
            name, _, key = renamed.rpartition(".")
            sources = (pattern.removesuffix("$") for pattern in converter.source_patterns)
            parts[key] = [re.findall(r"\w+", source)[-2] for source in sources]
    return name, parts


def _linear_layers(
    experts: Layer, names: dict[str, Sequence[str]], tensors: Tensors
) -> dict[str, list[list[Layer]]]:
    parts = {}
    for key, weight in plain_weights(experts.module).items():
        own_names, (count, n, k) = names.get(key, [key]), weight.shape
        if tensors.scales_of(extra := f"{experts.stored_name}.{count}.{own_names[0]}"):
            raise ValueError(f"the checkpoint has {extra}, but {experts.name} has {count} experts")
        linear = nn.Linear(k, n // len(own_names), device="meta")
        parts[key] = [
            [
                Layer(f"{experts.name}.{i}.{own}", f"{experts.stored_name}.{i}.{own}", linear)
                for own in own_names
            ]
            for i in range(count)
        ]
    return parts


def _one_rotation(assembly: Assembly, name: str, experts: list[list[Layer]]) -> Rotation | None:
    turn, *others = {assembly.rotations.pop(part.name, None) for own in experts for part in own}
    if not all(turn and other and turn.matrix.equal(other.matrix) for other in others):
        raise unsupported(f"experts whose inputs are not all rotated in one way ({name})")
    return turn


def _stacked_reader(tensors: Tensors, reader: Reader, weight: Layer, shape: Sequence[int]) -> Any:
    count, n, k = shape
    blocks = -(-k // BLOCK)
    codes, scales = (weight.stored_name + ending for ending in reader.stacked_names)
    row = [blocks, BLOCK // 2] if len(tensors.shapes.get(codes, ())) == 4 else [blocks * BLOCK // 2]
    tensors.claim(codes, [count, n, *row], BYTES)
    tensors.claim(scales, [count, n, blocks], SCALES)

    def read(indices: Sequence[int], device: torch.device) -> Iterator[Quantized]:
        all_codes, all_scales = tensors.views([codes, scales])
        return ((all_codes[i].flatten(1), all_scales[i].view(torch.uint8)) for i in indices)

    return read


def _separate_reader(
    tensors: Tensors, reader: Reader, experts: list[list[Layer]], join: Callable[..., Tensor]
) -> Any:
    keys = [
        [
            key
            for part in own
            for key in tensors.claim_packed(
                part.stored_name, reader.codes_name, *part.module.get_parameter("weight").shape
            )
        ]
        for own in experts
    ]

    def read(indices: Sequence[int], device: torch.device) -> Iterator[Quantized]:
        views = tensors.views([key for index in indices for key in keys[index]])
        for index in indices:
            own = [next(views).view(torch.uint8) for _ in keys[index]]
            yield join(own[::2]), join(own[1::2])

    return read


def _bias_reader(
    tensors: Tensors, experts: list[list[Layer]], join: Callable[..., Tensor]
) -> Callable[[], Tensor]:
    shape = experts[0][0].module.get_parameter("bias").shape
    keys = [[tensors.claim(f"{x.stored_name}.bias", shape, FLOATS) for x in own] for own in experts]
    return lambda: torch.stack([join([*tensors.views(own)]) for own in keys])


def _joined(interleaved: bool, parts: list[Tensor]) -> Tensor:
    """Gate's rows and up's, in the order that the model wants."""
    return torch.stack(parts, 1).flatten(0, 1) if interleaved else torch.cat(parts)
