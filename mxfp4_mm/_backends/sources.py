"""The kernels' C++, as text."""

import functools
import hashlib
import re
from pathlib import Path

_ROOT = Path(__file__).parent
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


@functools.cache
def text_of(file: str) -> str:
    """`file` is relative to this folder."""
    return (_ROOT / file).read_text(encoding="utf-8")


def headers_of(file: str) -> dict[str, str]:
    """All that a file includes, by name. A header lies beside what includes it, or in csrc/."""
    headers: dict[str, str] = {}
    pending = [_ROOT / file]
    for includer in pending:
        for name in _INCLUDE.findall(text_of(str(includer))):
            if name not in headers:
                beside = includer.parent / name
                pending.append(beside if beside.exists() else _ROOT / "csrc" / name)
                headers[name] = text_of(str(pending[-1]))
    return headers


@functools.cache
def constants(file: str, *names: str) -> tuple[int, ...]:
    """Sizes that the C++ defines as plain numbers, and that Python must agree on."""
    return tuple(int(re.findall(rf"\b{name} = (\w+)", text_of(file))[0], 0) for name in names)


@functools.cache
def version() -> str:
    """A digest of all the kernels."""
    texts = (path.read_bytes() for path in sorted(_ROOT.glob("**/csrc/*")))
    return hashlib.sha256(b"".join(texts)).hexdigest()[:12]
