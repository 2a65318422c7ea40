"""A program's source files and flags, as torch on ROCm would hand them to the compiler."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .files import locate
from .toolchain import TORCH

DEVICE_SUFFIXES = (".cu", ".hip")
ROCM = "/opt/rocm"

_INCLUDE = re.compile(rb'^\s*#\s*include\s*[<"]([^>"\n]+)', re.MULTILINE)
_TAKES_A_VALUE = ("-mllvm", "-I", "-D", "-U", "-isystem", "-include")
_TARGETS = re.compile(r"--(?:offload-arch|amdgpu-target|cuda-gpu-arch)=(.*)")
_FITS_THE_CHIP = ("gfx950", "gfx9-4-generic", "native")
# Nothing is linked but what we supply, and no file is left behind.
_IGNORED = re.compile(
    r"-.*-arch|--?save-temps|-f(no-)?gpu-rdc|--rocm-path|-[lL]|-Wl,|-MM?D|--hip-link"
)
_HOST_FLAGS = ("-D", "-U", "-I", "-isystem", "-include", "-std=")


@dataclass(frozen=True)
class Flags:
    front_end: tuple[str, ...]
    llvm: tuple[str, ...]
    """What followed each -mllvm."""
    folders: tuple[Path, ...]
    """Where to look for headers."""
    targets: tuple[str, ...] = ()
    """The chips to build for. With none, a compiler takes the machine's."""

    @classmethod
    def parse(cls, flags: Iterable[str], folders: Iterable[str | Path] = ()) -> Flags:
        """torch puts flags on a shell's command line, so one may hold several words."""
        words = iter(shlex.split(" ".join(flags)))
        front_end, llvm, searched = [], [], list(folders)
        targets: list[str] = []
        for word in words:
            if word in _TAKES_A_VALUE:
                word += "=" * (word == "-mllvm") + next(words, "")
            if word.startswith("-mllvm="):
                llvm.append(word.removeprefix("-mllvm="))
            elif word.startswith("-I"):
                searched.append(word.removeprefix("-I"))
            elif named := _TARGETS.match(word):
                targets += named[1].split(",")
            elif not _IGNORED.match(word):
                front_end.append(word)
        for variable in ("CPATH", "CPLUS_INCLUDE_PATH"):  # so that a change there is noticed
            searched += filter(None, os.environ.get(variable, "").split(":"))
        own = [locate(it) for it in searched if not _is_stood_in_for(os.fspath(it))]
        return cls(tuple(front_end), tuple(llvm), tuple(own), tuple(targets))

    @property
    def fits_the_chip(self) -> bool:
        return not self.targets or any(it.startswith(_FITS_THE_CHIP) for it in self.targets)

    @property
    def level(self) -> str:
        """hipcc optimises at -O3 unless told otherwise."""
        levels = [flag[2] for flag in self.front_end if re.fullmatch(r"-O[0-3]", flag)]
        return levels[-1] if levels else "3"

    @property
    def for_host(self) -> list[str]:
        """A C++ file's flags may be gcc's, so only those that change its meaning are kept."""
        return [flag for flag in self.front_end if flag.startswith(_HOST_FLAGS)]

    @property
    def includes(self) -> list[str]:
        return [f"-I{folder}" for folder in self.folders]


def _is_stood_in_for(folder: str) -> bool:
    """ROCm's and torch's real headers must not come before our stand-ins for some of them."""
    return folder.startswith((ROCM, str(TORCH)))


def headers(sources: Mapping[str, bytes], folders: Sequence[Path]) -> dict[Path, bytes]:
    """The program's own headers that the sources include, directly or not."""
    found: dict[Path, bytes] = {}

    def included(text: bytes, places: Sequence[Path]) -> Iterator[Path]:
        for name in _INCLUDE.findall(text):
            paths = (place / name.decode(errors="replace") for place in places)
            yield from (path.resolve() for path in paths if path.is_file())

    waiting = [path for text in sources.values() for path in included(text, folders)]
    while waiting:
        if (path := waiting.pop()) not in found:
            found[path] = path.read_bytes()
            waiting += included(found[path], [path.parent, *folders])
    return found


def needs_runtime_header(source: bytes) -> bool:
    """Whether torch would put hip_runtime.h at the head of this file."""
    from torch.utils.hipify import hipify_python

    text = source.decode(errors="replace")
    return bool(hipify_python.hip_header_magic(text) != text)


def hipify(source: bytes) -> bytes:
    """CUDA's names as HIP's, by torch's own table. Every line stays where it was."""
    from torch.utils.hipify import hipify_python

    text = source.decode(errors="surrogateescape")
    names = hipify_python.PYTORCH_MAP
    text = hipify_python.RE_PYTORCH_PREPROCESSOR.sub(lambda match: str(names[match[0]]), text)
    return text.encode(errors="surrogateescape")
