"""Activation functions whose output is scaled, as Quark's AWQ leaves them."""

from torch import Tensor, nn


class ScaledActivation(nn.Module):
    """Divides an activation's output by `scales`, which the next layer's weight makes up for."""

    scales: Tensor

    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        if scales.ndim != 1 or not scales.is_floating_point():
            raise ValueError(f"they are {scales.dtype} {list(scales.shape)}, not a row of floats")
        if not (scales.isfinite().all() and scales.all()):
            raise ValueError("they hold NaN, Inf or zero")
        self.activation = activation
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation(x)
        return (y / self.scales).to(y.dtype)


def is_activation(module: nn.Module) -> bool:
    """Whether the module holds nothing, so that stored scales can only be meant for its output."""
    return not module._modules and not module._parameters and not module._buffers
