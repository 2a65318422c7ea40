"""Writing a checkpoint's folder whole, or not at all."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

_WEIGHTS = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?\.safetensors(?:\.index(\.\w+)?\.json)?")


@contextlib.contextmanager
def staged(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Give an empty folder of the same name, whose files then replace their namesakes in `folder`.

    Weights that they outdate go too, and other files stay. After an error all is as it was.
    """
    target = Path(folder).absolute()
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{folder} is a file; give a folder to save into")
    made = [path for path in (target, *target.parents) if not path.exists()]
    try:
        target.mkdir(parents=True, exist_ok=True)
        # Inside the target, which is the one place that is writable and on its file system.
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target) as scratch:
            new, old = Path(scratch, "new", target.resolve().name), Path(scratch, "old")
            new.mkdir(parents=True)
            old.mkdir()
            yield new
            _swap(target, new, old)
    except BaseException:
        for path in made:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


def _swap(target: Path, new: Path, old: Path) -> None:
    """config.json leaves first and arrives last, so no reader opens a mix of two checkpoints."""
    names = sorted(os.listdir(new), key=lambda name: name == "config.json")
    stems = set(map(_weights_stem, names)) - {None}
    outdated = [x for x in os.listdir(target) if x not in names and _weights_stem(x) in stems]
    leaving = [name for name in (*reversed(names), *outdated) if os.path.lexists(target / name)]
    moves = [(target / name, old / name) for name in leaving]
    moves += [(new / name, target / name) for name in names]
    try:
        for source, destination in moves:
            os.replace(source, destination)
    except BaseException:
        for source, destination in reversed(moves):
            if os.path.lexists(destination) and not os.path.lexists(source):
                os.rename(destination, source)
        raise


def _weights_stem(name: str) -> str | None:
    """What a file of weights, its shards and their index have in common, with any variant."""
    match = _WEIGHTS.fullmatch(name)
    return match[1] + (match[2] or "") if match else None
