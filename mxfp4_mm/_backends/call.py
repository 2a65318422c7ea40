"""The description of a call: all that decides which kernels run, and with what sizes."""

import math
from typing import NamedTuple

import torch

from mxfp4_mm._formats import Activations

LONGEST = 1 << 23  # n, k and A's pitch, so that offsets within a workgroup's share fit 31 bits
MOST_ROWS = 1 << 31
MOST_EXPERTS = 4096  # a workgroup counts their rows in its shared memory
FUSED_ROTATIONS = 32, 64, 128  # the widths that kernels take
_FEWEST_ROWS, _ROW_UNIT = 8, 16  # the height of the smallest tile, and the unit of every other's


class Rotation(NamedTuple):
    width: int
    dtype: torch.dtype


class Gate(NamedTuple):
    """A gated activation: f(min(g, limit)) * (clamp(u, -limit, limit) + offset).

    f is "gelu", "gelu_tanh", "relu", or "silu", which is g * sigmoid(alpha * g). The first half
    of a row holds g and the second u, unless they are `interleaved`.
    """

    function: str = "silu"
    interleaved: bool = False
    alpha: float = 1.0
    limit: float = math.inf
    offset: float = 0.0


class Call(NamedTuple):
    """C [m, n] = A [m, k] times the weights transposed."""

    m: int
    n: int
    k: int
    activations: Activations = "mxfp4"
    exact: bool = True
    bias: bool = False
    rotation: Rotation | None = None
    padding: int = 0  # values between the end of a row of A and the start of the next
    transposed: bool = False  # the weights are [k, n], as for the input's gradient; see Mixture too
    experts: int = 0  # if not 0, each run of rows has weights of its own
    mixture: "Mixture | None" = None

    @property
    def a_pitch(self) -> int:
        return (self.k + self.padding) * torch.bfloat16.itemsize

    def for_choosing(self) -> "Call":
        """The call that stands for all which every kernel divides into the same tiles."""
        m = self.m if self.experts else whole_rows(self.m)
        return self._replace(m=m, bias=False, padding=0)

    def for_gradient(self) -> "Call":
        """The product that takes the gradient of C back through the weights."""
        return Call(self.m, self.k, self.n, "bf16", transposed=True, experts=self.experts)

    @property
    def products(self) -> list["Call"]:
        """Those that it takes, in order. A layer's keep its mixture, for the number of choices."""
        if not self.mixture:
            return [self]
        up, down = self._replace(transposed=False), self.mixture.down._replace(m=self.m)
        later = [down.for_gradient(), up.for_gradient()] if self.transposed else [down]
        return [up, *(it._replace(mixture=self.mixture) for it in later)]


class Mixture(NamedTuple):
    """Makes a call the first product of a layer of experts. Its m is tokens times choices.

    If that call is `transposed`, it asks for the layer's backward pass, which starts the same way.
    """

    choices: int
    gate: Gate
    index_dtype: torch.dtype
    weight_dtype: torch.dtype
    down: Call  # the second product, whose m is left 0


def whole_rows(m: int) -> int:
    return _FEWEST_ROWS if m <= _FEWEST_ROWS else -(-m // _ROW_UNIT) * _ROW_UNIT


def range_top(m: int) -> int:
    """The top of m's range. There are four ranges from one power of two to the next."""
    width = 1 << max((m - 1).bit_length() - 3, 0)
    return whole_rows(-(-m // width) * width)
