"""What the service's runner puts beside an entry: a ROCm GPU, `utils` and AITER."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from mxfp4_mm._evaluator.runner import aiter as aiter_package
from mxfp4_mm._evaluator.runner import packages, problem, rocm, utils
from mxfp4_mm._evaluator.runner.aiter.folder import check_aiter
from mxfp4_mm._evaluator.runner.stand_ins import Served, serving
from mxfp4_mm.gfx950 import checked_caches, require_writable_caches, visible_gpu

__all__ = ["Served", "check_aiter", "emulated", "on_gpu"]


@contextmanager
def emulated(aiter: Path | None) -> Iterator[Served]:
    """Inside `emulate()`, makes the process look like the runner. `aiter` is a checkout of it."""
    require_writable_caches()  # now, since an entry may answer a failed `mkdir` with a fallback
    with (
        serving() as served,
        visible_gpu(on_eager=lambda: served.stand_ins.add("torch.compile")),
        rocm.in_place(),
        _utils(),
        problem.official_names(),
        aiter_package.provided(aiter, run_binaries=True),
        packages.missing_ones_are_limits(),
    ):
        yield served


@contextmanager
def on_gpu(aiter: Path | None) -> Iterator[Served]:
    """On a real GPU, adds `utils`, and AITER unless it is installed and no checkout is given."""
    require_writable_caches()
    installed = aiter is None and importlib.util.find_spec("aiter")
    with (
        checked_caches(),
        serving() as served,
        _utils(),
        problem.official_names(),
        nullcontext() if installed else aiter_package.provided(aiter, run_binaries=False),
        packages.missing_ones_are_limits(),
    ):
        yield served


@contextmanager
def _utils() -> Iterator[None]:
    sys.modules["utils"] = utils
    try:
        yield
    finally:
        sys.modules.pop("utils", None)
