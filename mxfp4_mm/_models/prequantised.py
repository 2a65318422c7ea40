"""Finding a quantised checkpoint's layers, and checking their tensors before any is read."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mxfp4_mm._formats import BLOCK
from mxfp4_mm._linear import MXFP4Linear, linear_weight
from mxfp4_mm._models import layers, selection, stored_experts
from mxfp4_mm._models.assembly import Assembly
from mxfp4_mm._models.checkpoint import BYTES, Layer, LayerOptions, Reader, Tensors, unsupported
from mxfp4_mm._models.naming import stored_layers
from mxfp4_mm._models.scaling import ScaledActivation, is_activation
from mxfp4_mm._models.splitting import Share
from mxfp4_mm._weight import Packed

ReadCodes = Callable[[Share, torch.device], tuple[Tensor, Tensor]]  # with their scales

_BARE_KEYS = ("b_shuffle", "b_scale_sh", "_extra_state", "input_rotation.matrix")


def prepare(assembly: Assembly, reader: Reader | None) -> None:
    """Without a reader, the checkpoint must be a bare state dict of `MXFP4Linear` layers."""
    model, tensors = assembly.model, assembly.tensors
    experts = stored_experts.find(model, tensors) if reader else []
    ours = (each.layer.stored_name for each in experts if each.has_scales(tensors))
    found = stored_layers(model, tensors, ours)
    if reader:
        described = [*found, *(layer for each in experts for layer in each.layers)]
        reader.prepare(described, tensors)
        assembly.rotations = reader.rotations(described, tensors)
        for each in experts:
            stored_experts.add(assembly, reader, each)
        _check_rotations(assembly)
        _add_layers(assembly, reader, found)
    else:
        _add_bare_layers(assembly, found)
    _add_scaled_activations(assembly, found)


def packed_reader(tensors: Tensors, prefix: str, codes_name: str, n: int, k: int) -> ReadCodes:
    """Claim the codes and scales of a weight [n, k], and give the function that reads them."""
    codes, scales = tensors.claim_packed(prefix, codes_name, n, k)
    return lambda share, device: (
        tensors.view(codes, share.packed(BLOCK // 2)).to(device),
        tensors.view(scales, share.packed(1)).to(device),
    )


def _shuffled(read: ReadCodes, share: Share, device: torch.device) -> Packed:
    return Packed.from_quantized(*read(share, device), share.shape[1])


def _linear_layers(found: Sequence[Layer]) -> list[tuple[list[str], Layer]]:
    """Each linear layer once, with all its names."""
    linear = {layer.name: layer for layer in found if layers.is_linear(layer.module)}
    groups = layers.names_of_each({name: layer.module for name, layer in linear.items()})
    return [(names, linear[names[0]]) for names in groups]


def _add_layers(assembly: Assembly, reader: Reader, found: Sequence[Layer]) -> None:
    model, tensors = assembly.model, assembly.tensors
    stored_names = {layer.name: layer.stored_name for layer in found}
    tied, routers = selection.tied_weights(model), selection.routers(model)
    for names, layer in _linear_layers(found):
        name, module = layer.stored_name, layer.module
        options = reader.options(layer)
        if not tensors.scales_of(name):
            # Producers do not list what they never saw as a linear layer with a weight of its own.
            is_plain = f"{name}.{reader.codes_name}" not in tensors.dtypes or tensors.is_float(
                f"{name}.weight"
            )
            if options and not (is_plain and (layer.name in tied or module in routers)):
                raise ValueError(
                    f"the configuration calls {name} quantised, but the checkpoint lacks "
                    f"{name}.weight_scale"
                )
            continue
        if not options:
            raise ValueError(f"{name} is quantised, but the configuration does not say how")
        if layers.has_own_forward(module):
            raise unsupported(f"{name} quantised, a {type(module).__name__} with its own forward")
        read, *_ = (
            packed_reader(
                tensors, stored_names[own], reader.codes_name, *linear_weight(module).shape
            )
            for own in names
            if tensors.scales_of(stored_names[own])
        )
        assembly.add_linear(names, options, functools.partial(_shuffled, read))


def _check_rotations(assembly: Assembly) -> None:
    for name, turn in assembly.rotations.items():
        module = assembly.model.get_submodule(name)
        if not layers.is_linear(module):
            raise unsupported(f"a rotation for {name}, which is no linear layer")
        if (k := linear_weight(module).shape[1]) % len(turn.matrix):
            raise ValueError(f"{name} has {k} inputs, but a rotation of {len(turn.matrix)}")


def _add_scaled_activations(assembly: Assembly, found: Sequence[Layer]) -> None:
    for name, stored_name, module, _ in found:
        if (key := f"{stored_name}.scales") in assembly.tensors.dtypes and is_activation(module):
            try:
                scaled = ScaledActivation(module, assembly.tensors.read(key))
            except ValueError as error:
                raise ValueError(f"{key} cannot scale an activation: {error}") from error
            assembly.scaled_activations[name] = scaled


def _add_bare_layers(assembly: Assembly, found: Sequence[Layer]) -> None:
    tensors = assembly.tensors
    for names, (_, name, module, _) in _linear_layers(found):
        if f"{name}.b_shuffle" in tensors.dtypes:
            n, k = linear_weight(module).shape
            layer = MXFP4Linear(k, n, False, "meta")
            for key in _BARE_KEYS[:2]:
                tensors.claim(f"{name}.{key}", layer.get_buffer(key).shape, BYTES)
            keys = [key for key in _BARE_KEYS if f"{name}.{key}" in tensors.dtypes]
            layer.load_state_dict({key: tensors.read(f"{name}.{key}") for key in keys}, assign=True)
            if rotation := getattr(layer, "input_rotation", None):
                assembly.rotations[names[0]] = rotation
            options = LayerOptions(layer.activations, layer.exact)
            assembly.add_linear(
                names, options, functools.partial(_shuffled, functools.partial(_share_of, layer))
            )
        elif tensors.scales_of(name):
            raise ValueError(f"{name} is quantised, but config.json has no quantization_config")
    if not assembly.stand_ins:
        raise ValueError(
            "the checkpoint is not quantised; open it with transformers, and give the model to "
            "mxfp4_mm.convert"
        )


def _share_of(layer: MXFP4Linear, share: Share, device: torch.device) -> tuple[Tensor, Tensor]:
    codes, scales = layer.to_quantized()
    return share.packed(BLOCK // 2).take(codes).to(device), share.packed(1).take(scales).to(device)
