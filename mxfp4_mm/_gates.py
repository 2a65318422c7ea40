"""Finding out whether a function is one of the gated activations that the kernels compute."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mxfp4_mm._backends import plain
from mxfp4_mm._ops import Gate

Activation = Callable[[Tensor], Tensor]  # from the first product's rows to the second's

NAMED = {name: Gate(name) for name in plain.GATE_FUNCTIONS}
NAMED["gpt-oss"] = Gate("silu", interleaved=True, alpha=1.702, limit=7.0, offset=1.0)

_SMALL, _HUGE = 0.25, 2.0**60  # below any limit, and above
_DIGITS = 6  # the function may compute in float32
_TOLERANCE = 1e-5  # a fiftieth of what tells GELU from its approximation
_TRIALS = 1 << 14


def checked(gate: object) -> Gate | Activation:
    if isinstance(gate, Gate) and gate.function not in plain.GATE_FUNCTIONS:
        raise ValueError(f"gate is {gate}; its function must be in {[*plain.GATE_FUNCTIONS]}")
    if isinstance(gate, Gate) or callable(gate):
        return gate
    if not isinstance(gate, str) or gate not in NAMED:
        raise ValueError(f"gate is {gate!r}; it must be a function, or one of {[*NAMED]}")
    return NAMED[gate]


@torch.no_grad()
def recognised(function: Activation, width: int) -> Gate | None:
    """The gate that gives what the function does, on rows of 2 * width values of all sizes."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        generator, shape = torch.Generator().manual_seed(0), (_TRIALS // width + 1, 2 * width)
        sizes = 2 ** torch.randint(-4, 14, shape, generator=generator)
        rows = torch.randn(shape, generator=generator, dtype=torch.float64) * sizes
        try:
            wanted = function(rows.clone())
        except (RuntimeError, NotImplementedError):  # it may need a GPU, and then runs as it is
            return None
        for gate in _guesses(function, width):
            # Where f(g) all but vanishes, the error of float32 is still in proportion to g.
            scale = plain.gated_exactly(rows.abs(), gate._replace(offset=abs(gate.offset)))
            if ((plain.gated_exactly(rows, gate) - wanted).abs() <= _TOLERANCE * scale).all():
                return gate
    return None


def _guesses(function: Activation, width: int) -> Iterator[Gate]:
    """Three values of u at one small g give the offset and the limit, and f(g) gives alpha."""
    pairs = torch.tensor([[_SMALL, u] for u in (0, _SMALL, _HUGE)], dtype=torch.float64)
    for interleaved in (False, True):
        rows = pairs.repeat(1, width) if interleaved else pairs.repeat_interleave(width, 1)
        at_zero, at_small, at_huge = function(rows)[:, 0].tolist()
        activated = (at_small - at_zero) / _SMALL
        if not 0 < activated <= _SMALL * (1 + _TOLERANCE):
            continue
        offset = _rounded(at_zero / activated)
        limit = _rounded(at_huge / activated - offset)
        limit = limit if limit < _HUGE / 2 else math.inf
        for name in plain.GATE_FUNCTIONS:
            yield Gate(name, interleaved, 1.0, limit, offset)
        if activated < _SMALL:
            alpha = _rounded(math.log(activated / (_SMALL - activated)) / _SMALL)
            yield Gate("silu", interleaved, alpha, limit, offset)


def _rounded(x: float) -> float:
    return float(f"{x:.{_DIGITS}g}")
