"""`tune`, which finds out what its caller wants timed."""

import operator
from collections.abc import Iterable, Sequence
from typing import SupportsIndex

import torch
from torch import nn
from tqdm.auto import tqdm

from mxfp4_mm import _backends, _formats
from mxfp4_mm._backends import tuner
from mxfp4_mm._backends.call import LONGEST, MOST_ROWS, Call, range_top
from mxfp4_mm._formats import Activations
from mxfp4_mm._linear import MXFP4Linear

_MOST_TUNED_ROWS = 8192

Shape = tuple[int, int, int, Activations, bool]  # m, n, k, activations and exact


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
    _formats.require_options(activations or "mxfp4", True if exact is None else exact)
    place = None if device is None else torch.device(device)
    work: dict[torch.device | None, list[Shape]] = {}
    if isinstance(target, nn.Module):
        layers = [layer for layer in target.modules() if isinstance(layer, MXFP4Linear)]
        if not layers:
            raise ValueError("the model has no MXFP4Linear layer; convert it first")
        every_range = sorted({*map(range_top, range(1, _MOST_TUNED_ROWS + 1))})
        counts = every_range if m is None else _integers("m", m if isinstance(m, Iterable) else [m])
        for layer in layers:
            n, k = len(layer.b_shuffle), 2 * layer.b_shuffle.shape[1]
            options = activations or layer.activations, layer.exact if exact is None else exact
            shapes = work.setdefault(place or layer.b_shuffle.device, [])
            shapes += [(rows, n, k, *options) for rows in counts]
    elif m is not None:
        raise ValueError("m is for a model; a shape (m, n, k) has its own")
    else:
        work[place] = [(*mnk, activations or "mxfp4", exact is not False) for mnk in _sizes(target)]

    winners: dict[Shape, str] = {}
    for where, shapes in work.items():
        winners |= _tune_on(where, shapes, progress)
    return winners


def _tune_on(device: torch.device | None, shapes: list[Shape], progress: bool) -> dict[Shape, str]:
    calls = {shape: _call(*shape) for shape in shapes}
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if (gpu := _backends.gpu_of(torch.empty(0, device=device).device)) is None:
        raise RuntimeError("no GPU was found, and on a CPU there is nothing to tune")
    for call in tqdm(dict.fromkeys(calls.values()), "Tuning", disable=not progress, unit="shape"):
        gpu.prefer(call, tuner.winner(gpu, call))
    return {shape: str(gpu.plan(call)) for shape, call in calls.items()}


def _call(m: int, n: int, k: int, activations: Activations, exact: bool) -> Call:
    if not 0 <= m < MOST_ROWS or max(n, k) >= LONGEST:
        sizes = f"m = {m}, n = {n} and k = {k}"
        raise ValueError(f"a shape has {sizes}; m must be from 0 to 2^31, and n and k below 2^23")
    _formats.require_sizes(n, k)
    return Call(m, n, k, activations, exact or activations == "bf16").for_choosing()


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
