"""The files of /opt/rocm, for entries that look for a tool before they use it.

They are empty: the emulator answers for the tools and libraries by their names.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import triton

from mxfp4_mm._evaluator.runner import paths

_FOLDER = "/opt/rocm"
_LLVM = ("clang", "clang++", "amdclang", "amdclang++", "ld.lld", "llvm-mc", "llvm-objdump")
# Using one that the emulator lacks gives no verdict, where its absence would lead to a fallback.
_FILES = (
    *(f"bin/{name}" for name in ("hipcc", "amdclang", "amdclang++", "hipconfig", "rocminfo")),
    *(f"{folder}/bin/{name}" for folder in ("llvm", "lib/llvm") for name in _LLVM),
    *(f"lib/lib{name}.so" for name in ("amdhip64", "hiprtc", "hipblaslt", "hipblas", "rocblas")),
    *(f"lib/lib{name}.so" for name in ("amd_comgr", "hsa-runtime64")),
    *(f"lib/lib{name}.so.7" for name in ("amdhip64", "hiprtc")),
    *(f"include/{name}" for name in ("hip/hip_runtime.h", "hipblaslt/hipblaslt.h", "ck/ck.hpp")),
    *(f"include/{name}" for name in ("ck_tile/core.hpp", "rocwmma/rocwmma.hpp")),
)
_VERSION_FILE, _VERSION = ".info/version", "7.1.0\n"


@contextmanager
def in_place() -> Iterator[None]:
    if os.path.isdir(_FOLDER):  # this machine's own libraries may need the real one
        yield
        return
    root = Path(triton.knobs.cache.dir, "rocm").absolute()
    for file in (*_FILES, _VERSION_FILE):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).touch(mode=0o755)
    if (root / _VERSION_FILE).read_bytes() != _VERSION.encode():  # others may be reading it
        (root / _VERSION_FILE).write_text(_VERSION)
    with paths.redirected(_FOLDER, root.joinpath):
        yield
