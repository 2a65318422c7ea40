"""Compiles a kernel with NVRTC or hipRTC, whose interfaces differ in little but their prefix."""

import ctypes
import hashlib
import warnings
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from . import files, sources
from .plan import Kernel

CACHE_VARIABLE = "MXFP4_MM_CACHE_DIR"
_DIGEST_BYTES = hashlib.sha256().digest_size


class Binary(NamedTuple):
    symbol: bytes
    code: bytes


class CompileError(RuntimeError):
    pass


class Compiler:
    def __init__(self, library: ctypes.CDLL, prefix: str, options: Sequence[str]) -> None:
        self._library, self._prefix, self._options = library, prefix, ("-std=c++17", *options)
        self._output = "CUBIN" if prefix == "nvrtc" else "Code"

    def compile(self, kernel: Kernel) -> tuple[Binary, str]:
        """Returns the compiler's messages too."""
        headers, program = sources.headers_of(kernel.file), c_void_p()
        source = "".join(f"#define {name} {value}\n" for name, value in kernel.macros)
        source += f"#line 1\n{sources.text_of(kernel.file)}"
        name, function = Path(kernel.file).name.encode(), kernel.function.encode()
        included = len(headers), _strings([*headers.values()]), _strings([*headers])
        self._call("CreateProgram", byref(program), source.encode(), name, *included)
        try:
            self._call("AddNameExpression", program, function)
            compile_program = self._library[f"{self._prefix}CompileProgram"]
            failed = compile_program(program, len(self._options), _strings(self._options))
            log = self._read("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
            if failed:
                raise CompileError(f"{self._prefix} could not compile {kernel}:\n{log}")
            self._call("GetLoweredName", program, function, byref(symbol := c_char_p()))
            return Binary(symbol.value or b"", self._read(self._output, program)), log
        finally:
            self._call("DestroyProgram", byref(program))

    def cached(self, kernel: Kernel) -> Binary:
        """From the cache on disk. A file that is not as it was written is compiled again."""
        self._call("Version", byref(major := c_int()), byref(minor := c_int()))
        texts = sources.text_of(kernel.file), sources.headers_of(kernel.file)
        recipe = repr((self._prefix, major.value, minor.value, self._options, kernel, texts))
        key = hashlib.sha256(recipe.encode())
        path = files.cache_folder(CACHE_VARIABLE) / "kernels" / key.hexdigest()
        with suppress(OSError):
            stored = path.read_bytes()
            digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
            if hashlib.sha256(key.digest() + payload).digest() == digest:
                return Binary(*payload.split(b"\0", 1))
        binary, _ = self.compile(kernel)
        payload = b"\0".join(binary)
        try:
            files.write_whole(path, hashlib.sha256(key.digest() + payload).digest() + payload)
        except OSError as error:
            trouble = f"{path.parent} cannot be written ({error.strerror})"
            advice = f"so each process compiles its kernels anew. Set {CACHE_VARIABLE}."
            warnings.warn(f"{trouble}, {advice}", stacklevel=1)
        return binary

    def _read(self, what: str, program: c_void_p) -> bytes:
        self._call(f"Get{what}Size", program, byref(size := c_size_t()))
        self._call(f"Get{what}", program, buffer := ctypes.create_string_buffer(size.value + 1))
        return buffer.raw[: size.value]

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._library[self._prefix + name](*arguments):
            raise CompileError(f"{self._prefix}{name} failed with status {status}")


def _strings(texts: Sequence[str]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(texts))(*(text.encode() for text in texts))
