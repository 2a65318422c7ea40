"""The file to which a run's processes add their launches, faults and warnings, as lines of JSON."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

_VARIABLE = "_MXFP4_MM_RUN"

Event = dict[str, Any]


@dataclass(frozen=True)
class Journal:
    """It reaches each process through the environment, with the run's options."""

    path: str
    estimate: bool
    keep_going: bool

    @classmethod
    def inherited(cls) -> Journal | None:
        return cls(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None

    @property
    def variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    def write(self, event: str, **fields: object) -> None:
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
        line = json.dumps({"event": event, "test": test or None, "process": os.getpid(), **fields})
        with open(self.path, "ab", buffering=0) as file:  # one write, so lines never mingle
            file.write(f"{line}\n".encode())

    def read(self, start: int = 0) -> tuple[list[Event], int]:
        """The events from an offset on, and the offset after them."""
        with open(self.path, "rb") as file:
            file.seek(start)
            *lines, unfinished = file.read().split(b"\n")
            return list(map(json.loads, lines)), file.tell() - len(unfinished)
