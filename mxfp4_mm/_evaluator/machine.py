"""The caps that this machine puts on a process, and failures that come from them."""

import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CHIP_BYTES = 288 << 30
_NEAR_THE_CAP = 256 << 20
# What Python, torch, NumPy, LLVM, the loader and the C library say when they are refused.
_REFUSALS = re.compile(
    r"\bMemoryError\b|\bOutOfMemoryError\b|std::bad_alloc|LLVM ERROR: out of memory|"
    r"can't allocate memory|[Cc]annot allocate memory|failed to map segment|"
    r"Memory allocation (still )?failed|can't start new thread|[Tt]hread creation failed|"
    r"No space left on device|Disk quota exceeded|File too large|Too many open files"
)
# A control group's folder, and its files for the cap and for what is in use, in both versions.
_GROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def free_bytes() -> int:
    """How much more memory this process can get, under `ulimit` and in a container too."""
    rooms = [psutil.virtual_memory().available, *_room_in_groups(), *_room(psutil.Process())]
    return max(0, min(rooms))


def is_near_its_cap(pid: int) -> bool:
    with suppress(psutil.Error):
        return min(_room(psutil.Process(pid)), default=_NEAR_THE_CAP) < _NEAR_THE_CAP
    return False


def kills_for_memory() -> int:
    """How many processes Linux has killed for want of memory."""
    return _field(Path("/proc/vmstat"), "oom_kill")


def refusal(text: str) -> str | None:
    """The words in which an error says that this machine ran out of something.

    A request that the MI355X could not meet either is the entry's mistake.
    """
    asked = re.search(r"tried to allocate (\d+) bytes", text)
    found = _REFUSALS.search(text)
    return found[0] if found and not (asked and int(asked[1]) > _CHIP_BYTES) else None


def _room(process: psutil.Process) -> Iterator[int]:
    used = process.memory_info()
    for kind, size in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield cap - size


def _room_in_groups() -> Iterator[int]:
    lines = _text(Path("/proc/self/cgroup")).splitlines()
    for _, controller, group in (line.split(":", 2) for line in lines):
        if controller in _GROUPS:
            root, cap, used = _GROUPS[controller]
            for folder in (Path(f"{root}{it}") for it in (group, *Path(group).parents)):
                reclaimable = _field(folder / "memory.stat", "(?:total_)?inactive_file")
                with suppress(ValueError):  # it has no cap
                    yield int(_text(folder / cap)) - int(_text(folder / used)) + reclaimable


def _field(file: Path, name: str) -> int:
    return max(map(int, re.findall(rf"^{name} (\d+)$", _text(file), re.MULTILINE)), default=0)


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text()
    return ""
