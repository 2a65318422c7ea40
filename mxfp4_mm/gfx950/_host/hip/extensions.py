"""Stands in for torch's extension builder: `load` and `load_inline`."""

from __future__ import annotations

import ctypes
import inspect
import os
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from .. import caches, current
from . import bindings, build, limits, runtime
from .sources import DEVICE_SUFFIXES, ROCM, Flags, hipify, needs_runtime_header

_ROCM_DEFINES = ("-DUSE_ROCM=1", "-DHIPBLAS_V2")
_DEVICE_DEFINES = ("-D__HIP_NO_HALF_OPERATORS__=1", "-D__HIP_NO_HALF_CONVERSIONS__=1")


def _build(options: dict[str, Any], files: list[Path]) -> Any:
    if options.get("is_standalone"):
        raise current.not_emulated("the emulator builds a program of its own only with hipcc")
    os.stat(options["build_directory"])  # torch fails on a folder that is not there
    sources = [(file.name, file.read_bytes()) for file in files]
    folders = [*(options["extra_include_paths"] or []), *dict.fromkeys(it.parent for it in files)]
    defines = [*_ROCM_DEFINES, "-DTORCH_EXTENSION_NAME=extension"]
    host_flags = Flags.parse([*defines, *(options["extra_cflags"] or [])], folders)
    # On ROCm, torch gives the flags of C++ files to HIP files too.
    given = [*map(shlex.quote, host_flags.for_host), *(options["extra_cuda_cflags"] or [])]
    if any(needs_runtime_header(text) for name, text in sources if name.endswith(DEVICE_SUFFIXES)):
        given.append("-includehip/hip_runtime.h")
    flags = Flags.parse([*_DEVICE_DEFINES, *given], host_flags.folders)
    flags = replace(flags, targets=_targets(flags, host_flags))

    def compiled(name: str, text: bytes) -> bytes:
        chosen = flags if name.endswith(DEVICE_SUFFIXES) else host_flags
        return build.host_object(name, hipify(text), chosen)

    caches.require_writable(caches.KERNELS)  # or each thread would put that on the chip's record
    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compiled, *zip(*sources, strict=True)))
    path = build.library(objects, runtime.path())
    library = runtime.load(path)
    current.raise_deferred()
    return bindings.module(options["name"], library) if options["is_python_module"] else str(path)


def _targets(flags: Flags, host_flags: Flags) -> tuple[str, ...]:
    """torch adds the chips of its variable, or else this one, to those that the flags name."""
    if not current.is_visible():  # the variable is then meant for the machine's real GPU
        return ()
    named = os.environ.get("PYTORCH_ROCM_ARCH", "").replace(";", " ").split()
    return tuple(dict.fromkeys([*(host_flags.targets or named or ["gfx950"]), *flags.targets]))


def _is_for_the_gpu(files: list[Path]) -> bool:
    return current.is_visible() or any(
        file.suffix in DEVICE_SUFFIXES or b"<hip/" in file.read_bytes() for file in files
    )


def _raise_deferred(result: Any, *_: Any) -> Any:
    current.raise_deferred()
    return result


@current.process_wide
def as_on_rocm() -> Iterator[None]:
    """What programs, and `torch.cuda._compile_kernel`, ask in order to find the toolkit."""
    facts: dict[str, Any] = {"ROCM_HOME": ROCM, "HIP_HOME": f"{ROCM}/hip", "IS_HIP_EXTENSION": True}
    with (
        mock.patch.multiple(caches.torchs_builder(), **facts, CUDAExtension=limits.python_module),
        mock.patch.dict(os.environ, ROCM_PATH=ROCM),
    ):
        os.environ.pop("PYTORCH_ROCM_ARCH", None)  # it was meant for this machine's real GPU
        yield


@current.process_wide
def builder() -> Iterator[None]:
    cpp_extension = caches.torchs_builder()

    # `load` and `load_inline` both end in this function, however their caller imported them.
    real_build = cpp_extension._jit_compile
    real_lookup, signature = ctypes.CDLL.__getitem__, inspect.signature(real_build)

    def build_extension(*args: Any, **kwargs: Any) -> Any:
        options = signature.bind(*args, **kwargs).arguments
        files = [Path(file) for file in options["sources"]]
        return _build(options, files) if _is_for_the_gpu(files) else real_build(*args, **kwargs)

    def lookup(library: ctypes.CDLL, name: str) -> Any:
        """A fault is on the chip's record at once. This raises it too, as the call returns."""
        try:
            function = real_lookup(library, name)
        except AttributeError:
            if library._name is None and name.startswith("hip") and current.is_visible():
                # On the runner torch has loaded the runtime for the whole process.
                return lookup(runtime.load(runtime.path()), name)
            if runtime.is_the_runtime(library) and name.startswith("hip"):
                raise limits.missing_function(name) from None
            raise
        if runtime.is_ours(library):
            function.errcheck = _raise_deferred
        return function

    with (
        mock.patch.object(cpp_extension, "_jit_compile", build_extension),
        mock.patch.object(ctypes.CDLL, "__getitem__", lookup),
    ):
        yield
