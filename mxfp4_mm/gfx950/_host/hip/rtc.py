"""hipRTC. The code that it gives is assembly text, which `hipModuleLoadData` takes here."""

from __future__ import annotations

import ctypes
import re
from dataclasses import dataclass, field
from pathlib import Path

from ..._fault import BuildFailure
from . import build
from .abi import Handles, Word, export, read_word, write
from .sources import Flags

_COMPILATION_FAILED, _INVALID_NAME = 6, 10
_IMPLICIT_HEADERS = ("hip/hip_runtime.h", "hip/hip_fp16.h")


@dataclass
class _Program:
    name: str
    source: bytes
    headers: dict[str, bytes]
    expressions: list[bytes] = field(default_factory=list)
    symbols: dict[bytes, ctypes.Array[ctypes.c_char]] = field(default_factory=dict)
    code: bytes = b""
    log: bytes = b""


_programs = Handles()


def _strings(array: int, count: int) -> list[bytes]:
    return [ctypes.string_at(read_word(array + 8 * index)) for index in range(count)]


@export()
def hiprtcCreateProgram(
    program_at: Word, source: bytes, name: bytes, count: int, headers: Word, names: Word
) -> None:
    beside = dict(
        zip(map(bytes.decode, _strings(names, count)), _strings(headers, count), strict=True)
    )
    file = Path((name or b"program").decode()).stem + ".hip"
    write(program_at, _programs.add(_Program(file, source, beside)))


@export()
def hiprtcDestroyProgram(program_at: Word) -> None:
    _programs.pop(read_word(program_at), None)


@export()
def hiprtcAddNameExpression(handle: Word, expression: bytes) -> None:
    _programs[handle].expressions.append(expression)


@export()
def hiprtcCompileProgram(handle: Word, count: int, options: Word) -> int:
    program = _programs[handle]
    implicit = [f"-include{header}" for header in _IMPLICIT_HEADERS]
    flags = Flags.parse([*implicit, *map(bytes.decode, _strings(options, count))])
    # A variable that points at a template's instance makes it exist, and shows its symbol.
    probes = b"".join(
        b'\nextern "C" { __device__ void* rtc_name_%d = (void*)%s; }' % pair
        for pair in enumerate(program.expressions)
    )
    try:
        program.code = build.listing(program.name, program.source + probes, flags, program.headers)
    except BuildFailure as failure:
        program.log = f"{failure}\0".encode()
        return _COMPILATION_FAILED
    for index, symbol in re.findall(rb"^rtc_name_(\d+):\s+\.quad\s+(\w+)", program.code, re.M):
        program.symbols[program.expressions[int(index)]] = ctypes.create_string_buffer(symbol)
    return 0


@export()
def hiprtcGetLoweredName(handle: Word, expression: bytes, name_at: Word) -> int:
    if expression not in _programs[handle].symbols:
        return _INVALID_NAME
    write(name_at, ctypes.addressof(_programs[handle].symbols[expression]))
    return 0


@export()
def hiprtcGetCodeSize(handle: Word, size_at: Word) -> None:
    write(size_at, len(_programs[handle].code) + 1)


@export()
def hiprtcGetCode(handle: Word, to: Word) -> None:
    ctypes.memmove(to, _programs[handle].code, len(_programs[handle].code) + 1)


@export()
def hiprtcGetProgramLogSize(handle: Word, size_at: Word) -> None:
    write(size_at, len(_programs[handle].log))


@export()
def hiprtcGetProgramLog(handle: Word, to: Word) -> None:
    ctypes.memmove(to, _programs[handle].log, len(_programs[handle].log))
