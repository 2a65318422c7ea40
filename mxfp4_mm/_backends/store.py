"""The winners that `tune` found, as a JSON file for each GPU and version of the kernels."""

import fcntl
import json
import re
import warnings
from collections.abc import Sequence

from . import files, sources
from .call import Call
from .plan import Plan

FOLDER_VARIABLE = "MXFP4_MM_PLANS_DIR"


class Store:
    """It is read once, so another process's `tune` changes no bits in this one."""

    def __init__(self, gpu: str) -> None:
        name = f"{re.sub(r'[^A-Za-z0-9]+', '-', gpu).strip('-')}-{sources.version()}.json"
        self.path = files.cache_folder(FOLDER_VARIABLE) / name
        self._warned = False
        self.winners = self._read()

    def has(self, call: Call) -> bool:
        return _key(call) in self.winners

    def winner(self, call: Call, candidates: Sequence[Plan]) -> Plan | None:
        """Only a candidate is taken from the file, which may hold anything."""
        for plan in candidates:
            if json.loads(json.dumps(plan)) == self.winners[_key(call)]:
                return plan
        self._warn(f"names an unknown plan for {call.m} x {call.n} x {call.k}, so the default runs")
        return None

    def add(self, call: Call, plan: Plan) -> None:
        """Keeps what other processes have stored meanwhile."""
        own = {_key(call): json.loads(json.dumps(plan))}
        self.winners |= own
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path.with_suffix(".lock"), "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                files.write_whole(self.path, json.dumps(self._read() | own).encode())
        except OSError as error:
            self._warn(f"cannot be written, so tuned plans last only for this process: {error}")

    def _warn(self, trouble: str) -> None:
        if not self._warned:
            self._warned = True
            advice = f"Set {FOLDER_VARIABLE} to use another folder."
            warnings.warn(f"the store of plans {self.path} {trouble}. {advice}", stacklevel=2)

    def _read(self) -> dict[str, object]:
        try:
            winners = json.loads(self.path.read_bytes())
            if not isinstance(winners, dict) or {*map(type, winners.values())} - {list}:
                raise ValueError("it is not a table of plans")
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, RecursionError) as error:
            self._warn(f"cannot be read, so default plans run until `tune` rewrites it: {error}")
            return {}
        return winners


def _key(call: Call) -> str:
    return json.dumps(call, default=str)
