"""ROCm's compiler, assembler and linker. Each takes a command line and returns what it prints."""

from __future__ import annotations

import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import current
from . import build, executables, limits, runtime, toolchain
from .sources import Flags
from .toolchain import hip_compiler

_SOURCE_SUFFIXES = (".hip", ".cu", ".cpp", ".cc", ".cxx", ".c")
_ASSEMBLY_SUFFIXES, _OBJECT_SUFFIXES = (".s", ".S", ".asm"), (".o", ".a")
_IGNORED_WITH_A_VALUE = ("-x", "-target", "-L", "-l", "-Xlinker", "-MF", "-MT")
_DEVICE_ONLY = {"--genco", "--cuda-device-only", "--offload-device-only"}


def hipcc(words: Sequence[str], folder: Path) -> str:
    """Does what the command line asks, and returns what hipcc would print."""
    if "--version" in words:
        return f"HIP version: 7.1 (emulated with {hip_compiler()})\n"
    if any(word.endswith(_ASSEMBLY_SUFFIXES) for word in _inputs(words)) or (
        "amdgcn" in " ".join(words) and any(word.endswith(".o") for word in _inputs(words))
    ):
        return _assemble(words, folder)
    files, options, output = [], [], None
    rest = iter([*words, *shlex.split(os.environ.get("HIPCC_COMPILE_FLAGS_APPEND", ""))])
    for word in rest:
        if word == "-o":
            output = next(rest, None)
        elif word in _IGNORED_WITH_A_VALUE:
            next(rest, None)
        elif searched := re.match("(?:-I|-isystem)(.*)", word):
            options.append(f"-I{folder / (searched[1] or next(rest, ''))}")
        elif word.endswith(_SOURCE_SUFFIXES + _OBJECT_SUFFIXES) and not word.startswith("-"):
            files.append(folder / word)
        elif word not in ("-shared", "-c", "-S", "-xhip", "--no-gpu-bundle-output", *_DEVICE_ONLY):
            options.append(word)

    def source(file: Path) -> tuple[str, bytes, Flags]:
        if b"PYBIND11_MODULE" in (text := file.read_bytes()):
            limits.python_module()
        flags = Flags.parse(map(shlex.quote, options), [file.parent])
        return f"{file.name.removesuffix('.hip')}.hip", text, flags  # hipcc takes all for HIP

    def compiled(file: Path) -> bytes:
        is_object = file.suffix in _OBJECT_SUFFIXES
        return file.read_bytes() if is_object else build.host_object(*source(file), level="1")

    if _DEVICE_ONLY & {*words} and len(files) == 1:
        products = {output or "a.out": build.listing(*source(files[0]), {})}
    elif not files or {"-S", "-E", *_DEVICE_ONLY} & {*words}:
        raise current.not_emulated(f"the emulator's hipcc cannot do `hipcc {shlex.join(words)}`")
    elif "-c" in words and "-shared" not in words:
        products = {output or f"{file.stem}.o": compiled(file) for file in files}
    elif "-shared" in words:
        library = build.library(list(map(compiled, files)), runtime.path())
        products = {output or "a.out": library.read_bytes()}
    else:
        products = {output or "a.out": executables.wrap(build.merged(list(map(compiled, files))))}
    for name, content in products.items():
        if (folder / name).is_file():
            (folder / name).unlink()  # it may be loaded
        with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT), "wb") as product:
            product.write(content)
    return ""


def linker(words: Sequence[str], folder: Path) -> str:
    with build.reporting():
        toolchain.zig(folder, "ld.lld", *words)
    return ""


def _assemble(words: Sequence[str], folder: Path) -> str:
    """From assembly or objects to an object with -c, and otherwise to a code object."""
    if not any("amdgcn" in word for word in words):
        raise current.not_emulated("the emulator takes assembly and objects for amdgcn only")
    output = folder / (words[words.index("-o") + 1] if "-o" in words[:-1] else "a.out")
    files = [word for word in _inputs(words) if word.endswith((*_ASSEMBLY_SUFFIXES, ".o"))]
    objects: list[str | Path] = [file for file in files if file.endswith(".o")]
    options = [word for word in words if word not in (*files, "-shared")]
    with tempfile.TemporaryDirectory() as scratch, build.reporting():
        for index, source in enumerate(file for file in files if not file.endswith(".o")):
            objects.append(output if "-c" in words else Path(scratch, f"{index}.o"))
            toolchain.zig(folder, "clang", *options, "-nogpulib", "-c", source, "-o", objects[-1])
        if "-c" not in words:
            toolchain.zig(folder, "ld.lld", "-shared", *objects, "-o", output)
    return ""


def _inputs(words: Sequence[str]) -> list[str]:
    return [word for before, word in zip(("", *words), words, strict=False) if before != "-o"]
