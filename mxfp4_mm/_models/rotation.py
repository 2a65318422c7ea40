"""Giving a model's layers their rotations."""

from torch import Tensor, nn

from mxfp4_mm._linear import MXFP4Linear
from mxfp4_mm._rotation import Rotation


def attach(layer: nn.Module, rotation: Rotation) -> None:
    """Make a linear layer, quantised or not, rotate its input first."""
    layer.input_rotation = rotation
    if not isinstance(layer, MXFP4Linear):
        layer.register_forward_pre_hook(_rotate_input)


def detach(layer: nn.Module) -> None:
    """Undo `attach` for a layer that is not quantised."""
    del layer.input_rotation
    for key, hook in list(layer._forward_pre_hooks.items()):
        if hook is _rotate_input:
            del layer._forward_pre_hooks[key]


def _rotate_input(layer: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    return layer.get_submodule("input_rotation")(*arguments)
