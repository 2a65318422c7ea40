"""Builds the replay in `csrc/`, once, and runs it on a trace."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from .. import _hardware
from .._native import load_library
from . import records
from .costs import SIZE, TABLE, Costs
from .trace import TensorUse, Trace

_SOURCES = Path(__file__).with_name("csrc")
_COSTS = np.dtype([(name, "f8") for name in TABLE])
_SIZES = {
    **{name.upper(): size for name, size in SIZE.items()},
    "CUS_PER_DIE": _hardware.COMPUTE_UNITS // SIZE["dies"],
    "SIMDS_PER_CU": _hardware.SIMDS_PER_CU,
    "WAVES_PER_CU": _hardware.SIMDS_PER_CU * _hardware.WAVES_PER_SIMD,
    "CACHE_LINE": _hardware.CACHE_LINE,
    "TENSOR_SHIFT": records.TENSOR_SHIFT,
}


@dataclass(frozen=True)
class Caches:
    """The last level as a launch begins. Each L2 is emptied between launches."""

    cached: float = 0.0
    """The fraction of every tensor that it held as the call began."""
    touched: Sequence[TensorUse] = ()
    """What the call's earlier launches have left in it."""

    def after(self, trace: Trace) -> Caches:
        kept, size = [], 0
        for use in dict.fromkeys([*trace.tensors.values(), *self.touched]):
            size += use.end - use.start
            if size <= SIZE["last_level_bytes"]:
                kept.append(use)
        return Caches(self.cached, kept)

    def holds(self, use: TensorUse) -> bool:
        return any(old.start <= use.start and use.end <= old.end for old in self.touched)


@dataclass(frozen=True)
class Replay:
    trace: Trace
    costs: Costs
    caches: Caches
    outcome: np.void
    """A `records.OUTCOME`."""

    @classmethod
    def of(cls, trace: Trace, costs: Costs, caches: Caches) -> Replay:
        if trace.defect:
            raise RuntimeError(f"{trace.launch.kernel} cannot be estimated: {trace.defect}")
        return cls(trace, costs, caches, _run(trace, costs, caches, -1, np.zeros(0, records.EVENT)))

    @property
    def microseconds(self) -> float:
        return float(self.outcome["end"]) / self.costs["clock"]

    def events(self) -> np.ndarray:
        """Every stretch of every wave's time on the CU that finishes last."""
        log = np.zeros(self.outcome["events"], records.EVENT)
        _run(self.trace, self.costs, self.caches, int(self.outcome["cu"]), log)
        return log


def _run(trace: Trace, costs: Costs, caches: Caches, logged_cu: int, log: np.ndarray) -> np.void:
    tensors = np.zeros(trace.regions + 1, records.TENSOR)
    for number, use in trace.tensors.items():
        held = caches.holds(use)
        tensors[number] = use.end - use.start, 1.0 if held else caches.cached, held, use.written
    arrays = {**trace.arrays, "tensors": tensors}
    fields = {name: array.ctypes.data for name, array in arrays.items()} | {
        "access_count": len(arrays["accesses"]),
        "tensor_count": len(tensors),
        "code_lines": arrays["code"]["code_line"][-1] + 1,
        "logged_cu": logged_cu,
        "workgroups": len(trace.workgroups),
        "waves_each": trace.waves_each,
        "workgroups_per_cu": max(1, trace.launch.resident_workgroups // _hardware.COMPUTE_UNITS),
        "dies": trace.launch.workgroups / len(trace.workgroups),
    }
    job = np.array([tuple(fields[name] for name in records.JOB.names or ())], records.JOB)
    values = np.array([costs[name] for name in TABLE], np.float64)
    outcome = np.zeros(1, records.OUTCOME)
    _function()(values.ctypes.data, job.ctypes.data, outcome.ctypes.data, log.ctypes.data)
    return outcome[0]


@cache
def _function() -> Callable[..., None]:
    header = [
        *(f"constexpr int {name} = {value};" for name, value in _SIZES.items()),
        records.declaration("Costs", _COSTS),
        *records.declarations(),
    ]
    sources = {path.name: path.read_text(encoding="utf-8") for path in sorted(_SOURCES.iterdir())}
    sources["records.h"] = "\n".join(header)
    function = load_library("replay", sources, ["-ffp-contract=off"]).replay
    function.argtypes, function.restype = [ctypes.c_void_p] * 4, None
    return function
