"""The programs that hipcc builds here: a line of shell, and then one object with all their code."""

from __future__ import annotations

import ctypes
import os
import shlex
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..._fault import BuildFailure, KernelFault
from .. import current
from . import build, runtime

_START = b"#!/bin/sh\n# For the virtual MI355X.\n"


def script(program: str) -> bytes:
    """Shell that runs a program, which is given as shell, with the script's own arguments."""
    root, python = (shlex.quote(str(it)) for it in (Path(__file__).parents[4], sys.executable))
    path = f'PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{root}'
    return _START + os.fsencode(f'{path} exec {python} -P -m mxfp4_mm.gfx950 {program} "$@"\n')


def wrap(code: bytes) -> bytes:
    return script('"$0"') + b"\0" + code


def unwrap(path: Path) -> bytes:
    """Nothing, unless hipcc built this file."""
    with path.open("rb") as file:
        return file.read().partition(b"\0")[2] if file.read(len(_START)) == _START else b""


def run(code: bytes, arguments: Sequence[str]) -> NoReturn:
    """Calls `main` and ends this process as C does. A fault ends it at once, as a GPU's would."""
    libc = ctypes.CDLL(None)

    def stop(error: BaseException) -> NoReturn:
        if not isinstance(error, KernelFault):
            traceback.print_exception(error)
        libc.fflush(None)
        os._exit(1)

    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    block = current.block()
    assert block
    block.on_error = stop
    library = runtime.load(build.library([code], runtime.path(), program=True))
    if not hasattr(library, "main"):
        raise current.recorded(BuildFailure(f"{arguments[0]} has no function main"))
    words = (ctypes.c_char_p * (len(arguments) + 1))(*map(os.fsencode, arguments))
    libc.exit(library.main(len(arguments), words, ctypes.c_void_p.in_dll(libc, "environ")))
    raise AssertionError("exit returned")
