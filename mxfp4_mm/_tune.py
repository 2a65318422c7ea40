"""`tune`, which finds out what its caller wants timed."""

import operator
from collections.abc import Iterable, Sequence
from typing import SupportsIndex

import torch
from torch import nn

from mxfp4_mm import _formats
from mxfp4_mm._formats import Activations
from mxfp4_mm._linear import MXFP4Linear

_MOST_ROWS = 8192

Shape = tuple[int, int, int, str, bool]  # m, n, k, activations and exact


def tune(
    target: nn.Module | Sequence[int] | Iterable[Sequence[int]],
    *,
    m: int | Iterable[int] | None = None,
    activations: Activations | None = None,
    exact: bool | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> dict[Shape, str]:
    """Time the plans for a model, a shape (m, n, k) or several, and store the winners for `gemm`.

    For a model, `m` gives the numbers of rows; by default, all up to 8,192. Its layers know their
    options and their device. Returns each winner's name by (m, n, k, activations, exact).
    """
    from mxfp4_mm import _runtime  # imports Triton, which `import mxfp4_mm` does without
    from mxfp4_mm._runtime.job import range_top

    _formats.require_options(activations or "mxfp4", True if exact is None else exact)
    place = None if device is None else torch.device(device)
    work: dict[torch.device | None, list[Shape]] = {}
    if isinstance(target, nn.Module):
        layers = [layer for layer in target.modules() if isinstance(layer, MXFP4Linear)]
        if not layers:
            raise ValueError("the model has no MXFP4Linear layer; convert it first")
        every_range = sorted({*map(range_top, range(1, _MOST_ROWS + 1))})
        counts = every_range if m is None else _integers("m", m if isinstance(m, Iterable) else [m])
        for layer in layers:
            n, k = _formats.padded_sizes(layer.out_features, layer.in_features)
            options = activations or layer.activations, layer.exact if exact is None else exact
            shapes = work.setdefault(place or layer.b_shuffle.device, [])
            shapes += [(rows, n, k, *options) for rows in counts]
    elif m is not None:
        raise ValueError("m is for a model; a shape (m, n, k) has its own")
    else:
        work[place] = [(*mnk, activations or "mxfp4", exact is not False) for mnk in _sizes(target)]

    winners: dict[Shape, str] = {}
    for where, shapes in work.items():
        winners |= _runtime.tune_shapes(shapes, where, progress)
    return winners


def _sizes(target: object) -> list[tuple[int, int, int]]:
    if not isinstance(target, Iterable) or isinstance(target, str):
        raise TypeError(f"target is {target!r}; it must be a model, a shape (m, n, k) or several")
    shapes = list(target)
    if shapes and not isinstance(shapes[0], Iterable):
        shapes = [shapes]
    sizes = []
    for shape in shapes:
        if not isinstance(shape, Iterable) or len(numbers := _integers("a shape", shape)) != 3:
            raise ValueError(f"a shape is {shape!r}; it must be (m, n, k)")
        sizes.append((numbers[0], numbers[1], numbers[2]))
    return sizes


def _integers(name: str, values: Iterable[object]) -> list[int]:
    integers = []
    for value in values:
        if not isinstance(value, SupportsIndex):
            raise TypeError(f"{name} holds {value!r}; it must hold whole numbers")
        integers.append(operator.index(value))
    return integers
