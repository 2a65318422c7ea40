"""The compilers: clang and lld from `ziglang`, and ROCm's back end where it is installed."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import triton
from triton.runtime.cache import get_cache_manager

from .. import caches
from ..current import not_emulated
from . import headers

AMD = Path(triton.__file__).parent / "backends" / "amd"
TORCH = Path(torch.__file__).with_name("include")
HERE = Path(__file__).parent
NATIVE = HERE / "native"

# The unwinder finds a library's frames by the header, or no exception is caught.
SHARED = ("-shared", "-Bsymbolic", "--eh-frame-hdr")

_HEADERS = "headers"
_VARIABLE = "MXFP4_MM_HIP_COMPILER"
_ROCM, _BUILT_IN_HEADER = "rocm-llvm-python", "rocm/amd_comgr/hiprtc_runtime.h"
_LIBC_HEADERS = ("x86-linux-gnu", "generic-glibc", "x86-linux-any", "any-linux-any")
# What `zig c++` would define for its libc and libc++. Only `zig clang` takes HIP.
_DEFINES = (
    "__GLIBC_MINOR__=31",
    "_LIBCPP_ABI_VERSION=1",
    "_LIBCPP_ABI_NAMESPACE=__1",
    "_LIBCPP_HAS_THREADS=1",
    "_LIBCPP_HAS_MONOTONIC_CLOCK",
    "_LIBCPP_HAS_LOCALIZATION",
    "_LIBCPP_HAS_WIDE_CHARACTERS",
    "_LIBCPP_HAS_FILESYSTEM",
    "_LIBCPP_HAS_RANDOM_DEVICE",
    "_LIBCPP_PSTL_BACKEND_SERIAL",
    "_LIBCPP_HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE",
    "_LIBCPP_ASSERTION_SEMANTIC_DEFAULT=_LIBCPP_ASSERTION_SEMANTIC_IGNORE",
    "__HIP_PLATFORM_AMD__=1",
)


class ToolError(Exception):
    """What a compiler or linker printed as it failed."""


def hip_compiler() -> str:
    """The name of the compiler that generates the emulator's gfx950 code from HIP.

    That is ROCm's own, or the clang in `ziglang` if MXFP4_MM_HIP_COMPILER is "zig".
    """
    if rocm_library():
        return f"ROCm {'.'.join(_installed(_ROCM).version.split('.')[:3])}'s LLVM"
    return f"clang from ziglang {_installed('ziglang').version}"


def rocm_library() -> Path | None:
    """ROCm's LLVM, if that is the compiler in use."""
    choice = os.environ.get(_VARIABLE, "").strip().lower()
    if choice not in ("", "rocm", "zig"):
        raise not_emulated(f"{_VARIABLE} is {choice!r}: set it to rocm or zig, or unset it")
    return None if choice == "zig" else _file(_ROCM, "rocm/llvm/librocmllvm.so")


def zig_folder() -> Path:
    return _file("ziglang", "ziglang")


def _file(package: str, path: str) -> Path:
    return Path(str(_installed(package).locate_file(path)))


@functools.cache
def _installed(package: str) -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        raise not_emulated(f"building HIP for the emulator needs `pip install {package}`") from None


def run(folder: Path, *command: str | Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", check=False)
    if -done.returncode in (signal.SIGKILL, signal.SIGXCPU, signal.SIGXFSZ):
        raise not_emulated(f"this machine stopped a compiler: {signal.strsignal(-done.returncode)}")
    if done.returncode:
        raise ToolError(done.stderr)


def zig(folder: Path, *arguments: str | Path) -> None:
    run(folder, zig_folder() / "zig", *arguments)


def clang(folder: Path, *arguments: str | Path) -> None:
    """clang for the host, with libc, libc++, our headers, Triton's copy of HIP's, and torch's."""
    library = zig_folder() / "lib"
    zig(
        folder,
        *("clang", "--target=x86_64-linux-gnu", "-std=c++17", "-fPIC", "-nostdlibinc"),
        *("-resource-dir", str(library), f"-isystem{folder}/{_HEADERS}"),
        *(f"-isystem{HERE}/include", f"-isystem{AMD}/include", f"-isystem{TORCH}"),
        *(f"-isystem{library}/{name}/include" for name in ("libcxx", "libcxxabi")),
        *(f"-idirafter{library}/libc/include/{name}" for name in _LIBC_HEADERS),
        f"-idirafter{AMD}/include/hip/amd_detail",
        *(f"-D{define}" for define in _DEFINES),
        *arguments,
    )


def device_clang(folder: Path, *arguments: str | Path) -> None:
    zig(folder, "clang", "--target=amdgcn-amd-amdhsa", "-mcpu=gfx950", "-nogpulib", *arguments)


def cached(recipe: object, products: Sequence[str], make: Callable[[Path, Path], None]) -> Path:
    """The folder that holds the products, which `make(scratch, that folder)` writes if need be.

    It lies in Triton's cache, which takes each file from the scratch folder atomically.
    """
    key = (recipe, triton.knobs.cache.dir, str(zig_folder()), _fingerprint())
    with caches.writing(caches.KERNELS):
        cache = get_cache_manager(hashlib.sha256(repr(key).encode()).hexdigest())
        if not all(map(cache.get_file, products)):
            with tempfile.TemporaryDirectory() as scratch:
                headers.write(Path(scratch, _HEADERS), _file(_ROCM, _BUILT_IN_HEADER))
                make(Path(scratch), Path(cache.cache_dir).absolute())
                for name in products:
                    cache.put(Path(scratch, name).read_bytes(), name)
    return Path(cache.cache_dir).absolute()


@functools.cache
def _fingerprint() -> str:
    """Changes with anything of ours or of the tools that goes into a build."""
    scripts = "toolchain build device_code rocm_back_end support sources headers"
    files = [HERE / f"{name}.py" for name in scripts.split()]
    files += sorted(
        it for part in (HERE / "include", NATIVE) for it in part.rglob("*") if it.is_file()
    )
    packages = (_installed(name).version for name in ("ziglang", _ROCM))
    versions = " ".join([*packages, triton.__version__, torch.__version__]).encode()
    return hashlib.sha256(b"".join([versions, *map(Path.read_bytes, files)])).hexdigest()
