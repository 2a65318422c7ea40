"""submission.py's kernels, on the caller's stream.

The leaderboard forbids that file to name streams. Its Triton launches follow torch's current one
anyway. For its C++ launches, the package's own instance of the file is built with a prelude.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import triton
from torch import Tensor

from mxfp4_mm import _project
from mxfp4_mm._exact import exact_gemm

_PRELUDE = """
#ifdef __HIP_PLATFORM_AMD__
using CallersStream = hipStream_t;
#else
using CallersStream = cudaStream_t;
#endif
static thread_local CallersStream callers_stream;
extern "C" void set_stream(CallersStream stream) { callers_stream = stream; }
#define LAUNCH_QUEUE callers_stream
"""
_MODULE_NAME = "_mxfp4_mm_kernels"
_loading = threading.Lock()


@functools.cache
def _entry() -> ModuleType:
    with _loading:  # the cache lets several threads make the first call
        if _MODULE_NAME not in sys.modules:
            entry = _project.load_file(_project.path("submission"), _MODULE_NAME)
            vars(entry)["_CPP_PRELUDE"] = _PRELUDE
        return sys.modules[_MODULE_NAME]


def check(a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor) -> None:
    """Raise an error that names the argument, unless `multiply` can take these."""
    _entry()._check(a, b_shuffle, b_scale_sh)


def multiply(a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor, out: Tensor | None = None) -> Tensor:
    """The product for checked arguments, with a [m, k]; in `out` if that is given."""
    if a.is_cpu and not _emulating():
        c = exact_gemm(a, b_shuffle, b_scale_sh)
        return c if out is None else out.copy_(c)
    entry = _entry()
    driver = entry._driver()
    _stream_setter(driver, a.device)(driver.get_current_stream(a.get_device()))
    plan = entry._remembered_plan(a, b_shuffle) or _first_call_plan(a, b_shuffle, b_scale_sh)
    return entry._launch(plan, a, b_shuffle, b_scale_sh, out)


def _emulating() -> bool:
    driver = triton.runtime.driver._active  # `active` would look for a GPU, and raise without one
    return driver is not None and driver.get_active_torch_device().type == "cpu"


@functools.cache
def _stream_setter(driver: Any, device: torch.device) -> Callable[[int], None]:
    entry = _entry()
    arch = entry._chip(driver, device).arch
    if not entry._cpp_builds(arch):
        return lambda stream: None  # only Triton plans are left
    setter = entry._extension(arch).set_stream
    setter.argtypes, setter.restype = [ctypes.c_void_p], None
    return setter


def _first_call_plan(a: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor) -> Any:
    """Tune, unless a graph is being captured: tuning waits for the device, which would end that."""
    with torch.cuda.device_of(a):
        if a.is_cuda and torch.cuda.is_current_stream_capturing():
            return _entry()._usable_plans(a, b_shuffle)[0]
    return _entry().best_plan(a, b_shuffle, b_scale_sh)
