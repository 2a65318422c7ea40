"""Builds the emulator's own C++ for the host, once, and loads it."""

from __future__ import annotations

import ctypes
import hashlib
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from triton.runtime.cache import get_cache_manager

_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-nostdinc", "-fno-exceptions")


def load_library(name: str, sources: Mapping[str, str], flags: Sequence[str]) -> ctypes.CDLL:
    """`sources` holds the text of `name`.cpp and of its headers, by file name."""
    # Triton's cache writes each file atomically.
    store = get_cache_manager(hashlib.sha256(repr((sources, flags)).encode()).hexdigest())
    file = f"{name}.so"
    return ctypes.CDLL(store.get_file(file) or store.put(_build(name, sources, flags), file))


def _build(name: str, sources: Mapping[str, str], flags: Sequence[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        for file, text in sources.items():
            Path(folder, file).write_text(text, encoding="utf-8")
        for step in (
            ("clang", *_FLAGS, *flags, "-c", f"{name}.cpp", "-o", "object"),
            ("ld.lld", "-shared", "object", "-o", "library"),
        ):
            command = [sys.executable, "-m", "ziglang", *step]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(f"the emulator's {name}.cpp did not build:\n{done.stderr}")
        return Path(folder, "library").read_bytes()
