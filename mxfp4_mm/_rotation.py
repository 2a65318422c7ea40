"""Rotations of a layer's input, which spread a few large values over their neighbours."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn


class Rotation(nn.Module):
    """Multiplies each run of `len(matrix)` input values, as a row vector, by `matrix`.

    The layer's stored weight holds the inverse, so the layer is wrong without it. The matrix given
    is divided by `divisor`, which by default is 1, or the root of its size if it holds only signs.
    """

    matrix: Tensor

    def __init__(self, matrix: Tensor, divisor: float | None = None) -> None:
        super().__init__()
        if matrix.ndim != 2 or not 0 < len(matrix) == matrix.shape[1]:
            raise ValueError(f"a rotation has shape {list(matrix.shape)}; it must be square")
        if divisor is None:
            is_signs = not matrix.is_meta and bool((matrix.abs() == 1).all())
            divisor = math.sqrt(len(matrix)) if is_signs else 1.0
        if not isinstance(divisor, int | float) or not 0 < divisor < math.inf:
            raise ValueError(
                f"a rotation has the divisor {divisor!r}; it must be a positive number"
            )
        matrix = (matrix.detach().float() / divisor).contiguous()
        if not matrix.is_meta and not (matrix.isfinite().all() and matrix.any(1).all()):
            raise ValueError("a rotation's matrix holds NaN, Inf or a row of zeros")
        self.register_buffer("matrix", matrix)

    def forward(self, x: Tensor) -> Tensor:
        return rotate(x, self.matrix)

    def signs(self) -> Tensor | None:
        """The int8 signs of a Hadamard matrix, from which the constructor makes the same one."""
        matrix = self.matrix.cpu()  # a GPU multiplies by the inverse, which may round otherwise
        signs = matrix.sign()
        is_hadamard = signs.all() and matrix.equal(signs / math.sqrt(len(signs)))
        return signs.to(torch.int8) if is_hadamard else None

    def extra_repr(self) -> str:
        return f"size={len(self.matrix)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Once rounded by `model.to(dtype)`, the matrix would not undo the one in the weight."""
        return super()._apply(keeping_dtype(fn), recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "divisor" in state:  # a pickle from the time of format 2
            self.matrix = self.matrix.float() / vars(self).pop("divisor")


def hadamard(size: int) -> Rotation:
    """Sylvester's Hadamard matrix, for a size that is a power of two."""
    signs = torch.ones(1, 1, device="cpu")
    while len(signs) < size:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    return Rotation(signs)


def rotate(x: Tensor, matrix: Tensor) -> Tensor:
    """Multiply each run of x by the matrix. In float64, which TF32 and autocast leave alone."""
    runs = x.unflatten(-1, (-1, len(matrix))).double()
    return (runs @ matrix.to(runs)).flatten(-2).to(x.dtype)


def keeping_dtype(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Make one of `nn.Module`'s moves, such as `to`, leave out any change of dtype."""

    def move(tensor: Tensor) -> Tensor:
        moved = fn(tensor)
        return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

    return move
