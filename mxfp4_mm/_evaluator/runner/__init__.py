"""What the service's runner puts beside an entry: a ROCm GPU, `utils` and AITER."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
    with (
        _modules(aiter_package.provided(aiter, run_binaries=True)) as served,
        visible_gpu(on_eager=lambda: served.stand_ins.add("torch.compile")),
        rocm.in_place(),
    ):
        yield served


@contextmanager
def on_gpu(aiter: Path | None) -> Iterator[Served]:
    """On a real GPU, adds `utils`, and AITER unless it is installed and no checkout is given."""
    installed = aiter is None and importlib.util.find_spec("aiter")
    provided = nullcontext() if installed else aiter_package.provided(aiter, run_binaries=False)
    with _modules(provided) as served, checked_caches():
        yield served


@contextmanager
def _modules(aiter: AbstractContextManager[None]) -> Iterator[Served]:
    require_writable_caches()  # now, since an entry may answer a failed `mkdir` with a fallback
    sys.modules["utils"] = utils
    try:
        with (
            serving() as served,
            problem.official_names(),
            aiter,
            packages.missing_ones_are_limits(),
        ):
            yield served
    finally:
        sys.modules.pop("utils", None)
