"""The library's files on disk, which are all caches."""

import os
import tempfile
from pathlib import Path


def cache_folder(variable: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get(variable) or Path(cache, "mxfp4_mm"))


def write_whole(path: Path, data: bytes) -> None:
    """No reader ever sees a part of the file, whoever else writes it and whenever we are killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft") as folder:
        (draft := Path(folder, path.name)).write_bytes(data)
        draft.replace(path)
