"""What programs reach for by name: ROCm's commands, and the libraries that ctypes opens."""

from __future__ import annotations

import ctypes
import ctypes.util
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from ..._fault import BuildFailure
from .. import current
from . import limits, runtime, tools
from .sources import ROCM

_Tool = Callable[[Sequence[str], Path], str]

_COMPILERS = ("hipcc", "amdclang", "amdclang++")
_LIBRARIES = ("amdhip64", "hiprtc")
_OTHER_TOOL = re.compile(rf"{ROCM}\S*|(rocminfo|rocm-smi|amd-smi|hipconfig|rocprof\w*)\b")
_FOR_THE_CHIP = re.compile(r"amdgcn|--offload-arch")
_RUNNERS_OWN = ("cc", "c++", "gcc", "g++", "clang", "clang++", "cmake", "make")
_SHELLS = ("sh", "bash")
_SHELL_SYNTAX = re.compile(r"[|&;<>$`\n]")


def _tool(words: Sequence[str]) -> _Tool | None:
    """What stands in for the command, if it is one of ROCm's."""
    program, name = words[0], os.path.basename(words[0])
    if name == "ld.lld":
        return tools.linker
    is_clang = name in ("clang", "clang++") and (
        program.startswith(ROCM) or any(map(_FOR_THE_CHIP.search, words))
    )
    if name in _COMPILERS or is_clang:
        return tools.hipcc
    if name == "which" and len(words) == 2 and words[1] in _COMPILERS:
        return lambda names, _: f"{ROCM}/bin/{names[0]}\n"
    if other := _OTHER_TOOL.match(program):
        raise current.not_emulated(
            f"of ROCm's commands the emulator has hipcc, clang and ld.lld, and not {other[0]}"
        )
    return None


def _script_words(script: str) -> list[str]:
    """The words of a shell's script if that is one command of ROCm's, and otherwise none."""
    script = script.replace("2>&1", "").strip()
    commands = [words for part in _SHELL_SYNTAX.split(script) if (words := part.split())]
    if not any(map(_tool, commands)):
        return []
    if _SHELL_SYNTAX.search(script):
        raise current.not_emulated(f"the emulator runs ROCm's commands one at a time: {script}")
    return shlex.split(script)


def _instead(tool: _Tool, words: Sequence[str], folder: Path) -> list[str]:
    """Builds at once, and gives a command that only reports the outcome."""
    try:
        return ["printf", "%s", tool(words, folder)]
    except (BuildFailure, FileNotFoundError) as error:
        return ["sh", "-c", 'printf %s "$0" >&2; exit 1', str(error)[:100_000]]


@current.process_wide
def installed() -> Iterator[None]:
    real_start, real_open = subprocess.Popen.__init__, ctypes.CDLL.__init__
    real_system, real_which, real_find = os.system, shutil.which, ctypes.util.find_library

    def start(process: subprocess.Popen, args: Any, *rest: Any, **options: Any) -> None:
        args = args if isinstance(args, str | bytes | os.PathLike) else list(args)
        words = list(map(os.fsdecode, args if isinstance(args, list) else [args]))
        if options.get("shell"):
            words = ["sh", "-c", *words]
        if len(words) > 2 and os.path.basename(words[0]) in _SHELLS and words[1] in ("-c", "-lc"):
            words = _script_words(words[2])
        if words and (tool := _tool(words)):
            args = _instead(tool, words[1:], Path(options.get("cwd") or ".").resolve())
            options |= {"shell": False, "executable": None}
        elif words and words[0] in _RUNNERS_OWN and not real_which(words[0]):
            raise current.not_emulated(f"the runner has {words[0]}: put one on this machine's PATH")
        real_start(process, args, *rest, **options)

    def system(command: str) -> int:
        if _script_words(os.fsdecode(command)):
            return subprocess.call(command, shell=True) << 8
        return real_system(command)

    def which(command: Any, *rest: Any, **options: Any) -> Any:
        ours = command in _COMPILERS
        return f"{ROCM}/bin/{command}" if ours else real_which(command, *rest, **options)

    def find_library(name: str) -> str | None:
        return f"lib{name}.so" if name in _LIBRARIES else real_find(name)

    def open_library(library: ctypes.CDLL, name: Any, *rest: Any, **options: Any) -> None:
        try:
            real_open(library, name and runtime.library_for(os.fsdecode(name)), *rest, **options)
        except OSError as error:
            if "undefined symbol: hip" in str(error):
                raise limits.failed_load(error) from None
            raise

    with (
        mock.patch.object(subprocess.Popen, "__init__", start),
        mock.patch.object(os, "system", system),
        mock.patch.object(shutil, "which", which),
        mock.patch.object(ctypes.util, "find_library", find_library),
        mock.patch.object(ctypes.CDLL, "__init__", open_library),
    ):
        yield
