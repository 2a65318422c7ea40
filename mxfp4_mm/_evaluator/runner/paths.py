"""Makes a folder of the runner's appear at its path, in Python's file functions."""

import builtins
import functools
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

# The functions that take paths, with how many of their first arguments are paths.
_FILE_FUNCTIONS = [
    *((module, "open", 1) for module in (builtins, io, os)),
    *((os, name, 1) for name in ("stat", "lstat", "access", "listdir", "scandir", "chmod")),
    *((os, name, 1) for name in ("mkdir", "makedirs", "remove", "unlink", "rmdir", "utime")),
    *((os, name, 2) for name in ("rename", "replace")),
]


@contextmanager
def redirected(folder: str, find: Callable[[str], Path]) -> Iterator[None]:
    """`find` is given a path relative to `folder`, and says where that file lies here."""

    def translate(path: Any) -> Any:
        if not isinstance(path, str | bytes | os.PathLike):
            return path
        name = os.fsdecode(path)
        if not f"{name}/".startswith(f"{folder}/"):
            return path
        return str(find(os.path.relpath(name, folder)))

    def translating(function: Callable[..., Any], paths: int) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*map(translate, args[:paths]), *args[paths:], **kwargs)

        return functools.partial(call)  # like a built-in, it is no method when put in a class

    with ExitStack() as stack:
        for module, name, paths in _FILE_FUNCTIONS:
            real = getattr(module, name)
            stack.callback(setattr, module, name, real)
            setattr(module, name, functools.update_wrapper(translating(real, paths), real))
        yield
