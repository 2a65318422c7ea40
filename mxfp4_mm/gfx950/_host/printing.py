"""Shows what kernels print. hip/native/printing.c has the device's side."""

from __future__ import annotations

import ctypes
import enum
import re
import struct
import sys
from collections import defaultdict
from dataclasses import replace

import torch

from .._dispatch import Dispatch
from .._span import Span

_CAPACITY = 4 << 20
_BUFFER_HEADER = struct.Struct("<QII")  # bytes asked for, messages begun, capacity
_RECORD_HEADER = struct.Struct("<IIQ")  # message, kind, bytes that follow
_CONVERSION = re.compile(rb"%[-+ #0]*[\d*]*(?:\.[\d*]*)?(?:hh|ll|[hljzt])?([diouxXcpsfFeEgGaA%])")
_LONGEST_FIELD = 1 << 16
_libc = ctypes.CDLL(None)


class _Kind(enum.IntEnum):
    TO_STDERR = 0
    STRING = 1
    NUMBERS = 2  # plus their count


class Printout:
    """Gives a kernel that can print a buffer, in place of ROCm's channel to the host."""

    def __init__(self, dispatch: Dispatch) -> None:
        self.dispatch, self._buffer = dispatch, bytearray(_BUFFER_HEADER.pack(0, 0, _CAPACITY))
        for offset, size, kind in dispatch.kernel.arguments:
            if kind == "hidden_hostcall_buffer":
                self._buffer += bytes(_CAPACITY)
                self._tensor = torch.frombuffer(self._buffer, dtype=torch.uint8)
                span, arguments = Span.of(self._tensor), bytearray(dispatch.arguments)
                arguments[offset : offset + size] = span.start.to_bytes(size, "little")
                self.dispatch = replace(
                    dispatch,
                    arguments=bytes(arguments),
                    pointers=[*dispatch.pointers, (offset, "the print buffer", span)],
                )

    def show(self, errors: bool) -> None:
        for is_error, text in self._messages():
            if errors or not is_error:
                _libc.fflush(None)  # what the host's C code printed comes first
                print(text, end="", file=sys.stderr if is_error else sys.stdout, flush=True)
        if self._bytes_wanted() > _CAPACITY:
            name = self.dispatch.kernel.name
            print(f"{name} printed over {_CAPACITY >> 20} MiB; the rest is lost", file=sys.stderr)

    def assertion(self) -> str | None:
        """The first failed assertion's text."""
        return next((text.strip() for is_error, text in self._messages() if is_error), None)

    def _bytes_wanted(self) -> int:
        return _BUFFER_HEADER.unpack_from(self._buffer)[0]

    def _messages(self) -> list[tuple[bool, str]]:
        data = bytes(self._buffer[_BUFFER_HEADER.size :][: self._bytes_wanted()])
        parts: dict[int, list[bytes | int]] = defaultdict(list)
        errors, at = set(), 0
        while at + _RECORD_HEADER.size <= len(data):
            message, kind, length = _RECORD_HEADER.unpack_from(data, at)
            at += _RECORD_HEADER.size
            content = data[at : at + length]
            if not message:  # the first record that did not fit
                break
            if kind == _Kind.TO_STDERR:
                errors.add(message)
            elif kind == _Kind.STRING:
                parts[message].append(content.partition(b"\0")[0])
            else:
                parts[message] += struct.unpack_from(f"<{kind - _Kind.NUMBERS}Q", content)
            at += -(-length // 8) * 8
        return [(message in errors, _format(*parts[message])) for message in sorted(parts)]


def _format(template: bytes | int, *values: bytes | int) -> str:
    """C's printf. Every number arrives as 64 bits, and a float as a double."""
    remaining = list(values)
    snprintf, field = _libc.snprintf, ctypes.create_string_buffer(_LONGEST_FIELD)

    def convert(match: re.Match[bytes]) -> bytes:
        specifier, letter = match[0], match[1]
        count = specifier.count(b"*") + 1
        if letter == b"%" or len(remaining) < count:
            return b"%" if letter == b"%" else specifier
        *widths, value = (remaining.pop(0) for _ in range(count))
        if isinstance(value, bytes) != (letter == b"s"):
            return specifier
        argument: object = value
        if isinstance(value, int):
            number = ctypes.c_double if letter in b"fFeEgGaA" else ctypes.c_uint64
            argument = number.from_buffer_copy(value.to_bytes(8, "little"))
        snprintf(field, _LONGEST_FIELD, specifier, *widths, argument)
        return field.value

    assert isinstance(template, bytes)
    return _CONVERSION.sub(convert, template).decode(errors="backslashreplace")
