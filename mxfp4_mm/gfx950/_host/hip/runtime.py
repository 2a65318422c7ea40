"""The library that takes the place of libamdhip64.so, and loading what is linked with it."""

from __future__ import annotations

import ctypes
import os
import re
import threading
from pathlib import Path

from .. import current
from . import abi, files, kernels, limits, memory, rtc, streams, support

# Importing these modules exports their functions.
_PARTS = (kernels, memory, rtc, streams)

_RUNTIME = re.compile(r"lib(amdhip64|hiprtc)\.so")
_OTHER_LIBRARY = re.compile(r"lib(hipblaslt|hipblas|rocblas|hsa-runtime64|amd_comgr)\.so")

_handed_to_c = threading.local()
_loaded: dict[str, ctypes.CDLL] = {}
_runtimes: set[str] = set()  # one for each cache folder that has been used


@abi.export()
def hipPeekAtLastError() -> int:
    return abi.last_errors.get(threading.get_ident(), abi.Status.SUCCESS)


@abi.export("hipExtGetLastError")
def hipGetLastError() -> int:
    return abi.last_errors.pop(threading.get_ident(), abi.Status.SUCCESS)


@abi.export()
def emulator_lacks(what: bytes) -> None:
    raise current.not_emulated(f"the emulator's HIP runtime lacks {what.decode()}")


@abi.export()
def emulator_library(name: bytes) -> int:
    return _for_c(library_for(os.fsdecode(name)))


@abi.export()
def emulator_file(name: bytes) -> int:
    return _for_c(str(files.locate(os.fsdecode(name))))


def _for_c(text: str) -> int:
    """The address of a string that lasts until the same thread asks for another."""
    _handed_to_c.text = ctypes.create_string_buffer(os.fsencode(text))
    return ctypes.addressof(_handed_to_c.text)


def library_for(name: str) -> str:
    """What to open when a program asks for this library."""
    file = os.path.basename(name)
    if _OTHER_LIBRARY.match(file):
        raise limits.out_of_scope(file)
    return str(path()) if _RUNTIME.match(file) else name


def path() -> Path:
    """Where the runtime lies. It is then loaded, and ready for calls."""
    names = sorted(abi.callbacks)
    file = support.runtime_library(names)
    if str(file) not in _runtimes:
        table = (ctypes.c_void_p * len(names)).in_dll(load(file), "emulator_table")
        table[:] = [ctypes.cast(abi.callbacks[name], ctypes.c_void_p) for name in names]
        _runtimes.add(str(file))
    return file


def hip_runtime() -> ctypes.CDLL:
    """The emulator's HIP runtime and hipRTC, as one library. Use it inside `emulate()`."""
    return load(path())


def load(file: Path) -> ctypes.CDLL:
    """A library stays loaded, and its owner keeps it, from one `emulate()` to the next."""
    if str(file) not in _loaded:
        ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)  # for `new` and exceptions
        try:
            _loaded[str(file)] = ctypes.CDLL(str(file), os.RTLD_NOW)
        except OSError as error:
            raise limits.failed_load(error) from None
    return _loaded[str(file)]


def is_ours(library: ctypes.CDLL) -> bool:
    """Whether a library is the runtime or is linked with it, under whatever name."""
    try:
        ctypes.c_void_p.in_dll(library, "emulator_table")
    except ValueError:
        return False
    return True


def is_the_runtime(library: ctypes.CDLL) -> bool:
    return library._name in _runtimes
