"""Paste the split-K kernel's source into submission.py, which must stay one file."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENTRY, BACKENDS = ROOT / "submission.py", ROOT / "mxfp4_mm/_backends"
FILES = (
    "csrc/mxfp4.cuh",
    *(f"cdna4/csrc/{name}.cuh" for name in ("gfx950", "fp4_operands", "split_k")),
)
COPY = re.compile(r'^(_HIP_KERNEL = r"""\n).*?(?=^"""$)', re.MULTILINE | re.DOTALL)


def with_current_kernel(entry: str) -> str:
    source = "\n".join((BACKENDS / name).read_text() for name in FILES)
    source = re.sub(r"^#(pragma once|include .*)\n", "", source, flags=re.MULTILINE)
    pasted, count = COPY.subn(lambda copy: copy[1] + source, entry)
    if count != 1:
        sys.exit('submission.py must have one string that begins with _HIP_KERNEL = r"""')
    return pasted


if __name__ == "__main__":
    ENTRY.write_text(with_current_kernel(ENTRY.read_text()))
