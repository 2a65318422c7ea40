"""The kernels as a library needs them: on the caller's stream, inside graphs, and never timed.

Only this package of the library imports the entry, and with it Triton.
"""

from contextlib import nullcontext, suppress

import torch
import triton
from torch import Tensor

from mxfp4_mm._hopper import Plan, shortcuts
from mxfp4_mm._hopper.captures import sparing_captures
from mxfp4_mm._problem import submission as entry

from .chip import _Chip, _chip
from .tuning import tune_shapes

__all__ = ["_Chip", "_chip", "check", "multiply", "runs_kernels", "tune_shapes"]

check = entry._check_inputs


def runs_kernels(a: Tensor) -> bool:
    """False for a CPU tensor outside `emulate()`."""
    if not a.is_cpu:
        return True
    driver = triton.runtime.driver._active  # `active` would look for a GPU, and raise without one
    return driver is not None and driver.get_active_torch_device().type == "cpu"


def multiply(
    a: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    out: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    activations: str = "mxfp4",
    exact: bool = True,
) -> Tensor:
    """The product for checked arguments, with a [m, k]; in `out` if that is given."""
    (m, k), n = a.shape, b_shuffle.shape[0]
    entry._check_rows(m)
    chip = _chip(entry._driver(), a.device)
    job = chip.job(m, n, k, activations, exact)
    with sparing_captures() if chip.arch == "sm90" else nullcontext():
        c = a.new_empty((m, n)) if out is None else out
        if isinstance(plan := chip.plan(job), Plan):
            with suppress(entry._BuildError):
                shortcuts.keep(chip, plan, a, b_shuffle, b_scale_sh, activations, exact)
        with suppress(torch.OutOfMemoryError):  # after this, what the launch held is free again
            return chip.launch(plan, a, b_shuffle, b_scale_sh, c, bias)
        return chip.launch(chip.lean_plan(job), a, b_shuffle, b_scale_sh, c, bias)
