"""Builds HIP and C++ into objects and libraries for the host, and assembly for the chip."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from . import device_code, limits, support, toolchain
from .sources import DEVICE_SUFFIXES, Flags, headers

_STANDARD_LIBRARY = re.compile(rb"_Z\w*St\d")  # a name in namespace std, as mangled


def host_object(name: str, source: bytes, flags: Flags, level: str = "0") -> bytes:
    """A file's host code, optimised at `level`. As under hipcc, it carries its device code."""

    def make(scratch: Path, folder: Path) -> None:
        (path,) = _keep({name: source}, scratch, folder)
        options = [*flags.for_host, "-Wno-narrowing"]  # as gcc allows
        if name.endswith(DEVICE_SUFFIXES):
            device_code.compile_to_listing(scratch, path, flags, "device.s")
            (binary := scratch / "binary").write_bytes((scratch / "device.s").read_bytes() + b"\0")
            options = [*device_code.HIP, *flags.front_end, "--cuda-host-only"]
            options += ["-Xclang", "-fcuda-include-gpubinary", "-Xclang", str(binary)]
        # With the macro, torch's Half would include all of x86's intrinsics, which is slow.
        options += [*flags.includes, f"-O{level}", "-mf16c", "-U__F16C__"]
        toolchain.clang(scratch, *options, "-c", path, "-o", "host.o")

    with reporting():
        folder = toolchain.cached((_recipe({name: source}, flags), level), ["host.o"], make)
    return (folder / "host.o").read_bytes()


def library(objects: Sequence[bytes], runtime: Path, program: bool = False) -> Path:
    """A shared library. Only a program's runs its destructors at exit."""
    needed = [*support.start_up(program), runtime]
    if any(map(_STANDARD_LIBRARY.search, objects)):
        needed.append(support.standard_library(runtime))
    return _linked(objects, "host.so", *toolchain.SHARED, *needed)


def merged(objects: Sequence[bytes]) -> bytes:
    """Objects and archives as one object."""
    return _linked(objects, "host.o", "--relocatable").read_bytes()


def _linked(objects: Sequence[bytes], product: str, *options: str | Path) -> Path:
    def make(scratch: Path, _: Path) -> None:
        names = [f"{index}.o" for index in range(len(objects))]
        for name, content in zip(names, objects, strict=True):
            (scratch / name).write_bytes(content)
        toolchain.zig(scratch, "ld.lld", *names, *options, "-o", product)

    with reporting():
        digests = [hashlib.sha256(content).digest() for content in objects]
        return toolchain.cached((digests, options), [product], make) / product


def listing(name: str, source: bytes, flags: Flags, beside: Mapping[str, bytes]) -> bytes:
    """The assembly of one file's device code. `beside` holds headers that are in no folder."""
    sources = {name: source, **beside}

    def make(scratch: Path, folder: Path) -> None:
        path, *_ = _keep(sources, scratch, folder)
        searching = replace(flags, folders=(folder, *flags.folders))
        device_code.compile_to_listing(scratch, path, searching, "device.s")

    with reporting():
        folder = toolchain.cached(("listing", _recipe(sources, flags)), ["device.s"], make)
    return (folder / "device.s").read_bytes()


def _recipe(sources: Mapping[str, bytes], flags: Flags) -> object:
    included = sorted(headers(sources, flags.folders).items())
    return sources, flags.front_end, flags.llvm, flags.targets, included, toolchain.hip_compiler()


def _keep(sources: Mapping[str, bytes], scratch: Path, folder: Path) -> list[Path]:
    """Sources are compiled where they stay, so that a fault can quote their lines."""
    for name, text in sources.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"{path.name}.{scratch.name}")
        unfinished.write_bytes(text)
        unfinished.replace(path)
    return [folder / name for name in sources]


@contextmanager
def reporting() -> Iterator[None]:
    try:
        yield
    except toolchain.ToolError as error:
        raise limits.failed_build(str(error)) from None
