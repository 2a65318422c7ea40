"""The folders in which builds are kept.

A damaged file is built again, and a folder that cannot be written is a limit of the machine.
"""

from __future__ import annotations

import errno
import fcntl
import functools
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.runtime.cache import FileCacheManager

from .current import block, not_emulated, process_wide

# Each cache goes by its variable. Triton's also holds the emulator's HIP builds.
KERNELS, _EXTENSIONS = "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR"

_UNWRITABLE = {
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
    *(errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENOENT),  # something else is in the way
}
_DIGEST = ".sha256"
# A tuner's stored winner would spare an emulated run its checks, or mislead a real chip.
_WINNER = ".autotune.json"


def _digest(*files: Path) -> str:
    return hashlib.sha256(
        b"".join(os.fsencode(it.name) + it.read_bytes() for it in files)
    ).hexdigest()


def _is_whole(record: Path, *files: Path) -> bool:
    with suppress(OSError):
        return record.read_bytes() == _digest(*files).encode()
    return False


class _CheckedCache(FileCacheManager):
    """Triton's cache, in which a file counts only if it matches the digest beside it."""

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        if filename.endswith(_WINNER) and block():
            return ""
        path: str = super().put(data, filename)
        super().put(_digest(Path(path)), filename + _DIGEST)
        return path

    def has_file(self, filename: str) -> bool:
        if filename.endswith(_WINNER) and block():
            return False
        return _is_whole(Path(self.cache_dir, filename + _DIGEST), Path(self.cache_dir, filename))

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        super().put_group(filename, group)
        return self.put("\n".join(group), f"{filename}.members")

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Triton's own passes over a missing member, and follows paths out of a copied cache."""
        if not (members := self.get_file(f"{filename}.members")):
            return None
        group = {name: self.get_file(name) for name in Path(members).read_text().split("\n")}
        return group if all(group.values()) else None


@functools.cache
def torchs_builder() -> Any:
    # Slow to import, and a GPU build of torch then warns that it has no GPU, which we know.
    log = logging.getLogger("torch.utils.cpp_extension")
    log.addFilter(lambda record: "runtime is found" not in record.getMessage())
    from torch.utils import cpp_extension

    return cpp_extension


def _products(folder: Path) -> list[Path]:
    return sorted(it for it in folder.iterdir() if it.is_file() and it.name != _DIGEST)


@process_wide
def checked_caches() -> Iterator[None]:
    """Within the block, Triton and `load_inline` build again what is damaged in their caches."""
    builder, in_use, folders = torchs_builder(), ExitStack(), set()
    real_folder, real_import = builder._get_build_directory, builder._import_module_from_library

    def build_folder(*args: Any, **kwargs: Any) -> str:
        with writing(_EXTENSIONS):
            folders.add(folder := Path(real_folder(*args, **kwargs)))
            lock = in_use.enter_context(open(f"{folder}.lock", "w"))  # noqa: SIM115
            with suppress(BlockingIOError):  # whoever is using the folder has checked it
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not _is_whole(folder / _DIGEST, *_products(folder)):
                    shutil.rmtree(folder)
            fcntl.flock(lock, fcntl.LOCK_SH)
            return real_folder(*args, **kwargs)

    def import_built(name: str, path: str, *rest: Any) -> Any:
        if (folder := Path(path)) in folders:
            with suppress(OSError):  # another process is building there
                (folder / _DIGEST).write_text(_digest(*_products(folder)))
        return real_import(name, path, *rest)

    knobs = triton.knobs.cache
    in_use.callback(setattr, knobs, "manager_class", knobs.manager_class or triton.knobs.env)
    knobs.manager_class = _CheckedCache
    with (
        in_use,
        mock.patch.multiple(
            builder, _get_build_directory=build_folder, _import_module_from_library=import_built
        ),
    ):
        yield


def require_writable_caches() -> None:
    """Raises `NotEmulated` unless Triton's cache and that of torch's extensions can be written."""
    require_writable(KERNELS)
    require_writable(_EXTENSIONS)


def require_writable(cache: str) -> None:
    with writing(cache) as folder:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def writing(cache: str) -> Iterator[str]:
    """Gives the cache's folder."""
    folder = triton.knobs.cache.dir
    if cache == _EXTENSIONS:
        folder = os.environ.get(cache) or torchs_builder().get_default_build_root()
    try:
        yield folder
    except OSError as error:
        # The error names a file in the folder, a parent that could not be made, or nothing.
        paths = [os.path.abspath(path) for path in (folder, error.filename or folder)]
        if error.errno not in _UNWRITABLE or os.path.commonpath(paths) not in paths:
            raise
        raise not_emulated(
            f"the cache folder {folder} cannot be written ({error.strerror}): "
            f"set {cache} to one that can"
        ) from None
