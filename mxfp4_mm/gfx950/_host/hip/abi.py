"""How Python functions become those of the HIP runtime."""

from __future__ import annotations

import ctypes
import enum
import threading
import typing
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from .. import current, queues
from ..placement import unseen

Word = Annotated[int, ctypes.c_size_t]
"""A pointer, a handle or a size."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Dim3(ctypes.Structure):
    _fields_ = (("x", ctypes.c_uint), ("y", ctypes.c_uint), ("z", ctypes.c_uint))

    def sizes(self) -> tuple[int, int, int]:
        return self.x, self.y, self.z


class Status(enum.IntEnum):
    SUCCESS = 0
    INVALID_VALUE = 1
    INVALID_CONFIGURATION = 9
    INVALID_SYMBOL = 13
    INVALID_FUNCTION = 98
    INVALID_IMAGE = 200
    FILE_NOT_FOUND = 301
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    LAUNCH_FAILURE = 719
    CAPTURE_UNSUPPORTED = 900


class HipError(Exception):
    """Makes a call return an error code, as the real runtime would."""

    def __init__(self, status: Status) -> None:
        super().__init__(status.name)
        self.status = status


last_errors: dict[int, Status] = {}  # by thread: one of C++ loses its `local` between calls
callbacks: dict[str, Any] = {}


def export(*aliases: str, blocking: str = "") -> Callable[[_Function], _Function]:
    """Gives C the function, under its own name and the aliases. Its annotations are its C types.
    Parameters that do not matter here are left off its end, which the calling convention allows.
    `blocking` names its forms that lack the last parameter, a stream, and take the default one.

    A `KernelFault` or other exception is raised once Python has control again. C sees success,
    as it does when a real GPU faults later.
    """

    def register(function: _Function) -> _Function:
        hints = typing.get_type_hints(function, include_extras=True)
        del hints["return"]

        def call(*arguments: Any) -> int:
            try:
                with unseen():
                    return function(*arguments) or 0
            except HipError as error:
                if current.has_deferred():  # its echo, for which C might end the process
                    return Status.SUCCESS
                last_errors[threading.get_ident()] = error.status
                return error.status
            except BaseException as error:
                current.defer(error)
                return Status.SUCCESS

        types = [ctypes.c_size_t, *map(_c_type, hints.values())]
        for name in (function.__name__, *aliases):
            callbacks[name] = ctypes.CFUNCTYPE(*types)(call)
        for name in blocking.split():
            callbacks[name] = ctypes.CFUNCTYPE(*types[:-1])(lambda *it: call(*it, queues.DEFAULT))
        return function

    return register


def _c_type(hint: Any) -> Any:
    if typing.get_origin(hint) is Annotated:
        return hint.__metadata__[0]
    return {int: ctypes.c_int, bytes: ctypes.c_char_p}.get(hint, hint)


def read_word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def write(address: int, value: float, c_type: Any = ctypes.c_size_t) -> None:
    """Fills an output parameter, unless the caller passed null for it."""
    if address:
        c_type.from_address(address).value = value


class Handles(dict[int, Any]):
    """Objects by the numbers that C knows them by."""

    def add(self, value: object) -> int:
        self[handle := queues.new_handle()] = value
        return handle

    def __missing__(self, handle: int) -> Any:
        raise HipError(Status.INVALID_HANDLE)
