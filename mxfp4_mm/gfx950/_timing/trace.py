"""What the timing model is given: a trace of each launch, and a note of any other work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from .._instruction import Instruction
from .._launch import Launch
from .records import TENSOR_SHIFT, Kind


class TensorUse(NamedTuple):
    start: int
    """Its address on the host, by which one launch's tensor is known in the next."""
    end: int
    written: bool


@dataclass(frozen=True, eq=False)
class Trace:
    """All that the waves of one die did. The other dies are taken to do much the same."""

    launch: Launch
    """The facts that are known without running it."""
    limits: Mapping[str, int]
    """How many workgroups each of a CU's resources holds."""
    reserved_registers: int
    instructions: Sequence[Instruction]
    workgroups: Sequence[int]
    """The numbers of the die's."""
    arrays: Mapping[str, np.ndarray]
    """Those of `records.ARRAYS`, but for the tensors."""
    regions: int
    """How many stretches of memory it touched: tensors, the arguments, the kernel's tables."""
    tensors: Mapping[int, TensorUse]
    """Those that are tensors, by their number."""

    @property
    def waves_each(self) -> int:
        return self.launch.waves // self.launch.workgroups

    @cached_property
    def defect(self) -> str | None:
        """What would lead the replay, which checks no index, outside the arrays."""
        code, waves, runs, accesses = itemgetter("code", "waves", "runs", "accesses")(self.arrays)
        last_runs = np.append(waves["run"][1:], len(runs)) - 1
        if (code["kind"][runs["end"][last_runs] - 1] != Kind.END).any():
            return "a wave does not end"
        before = np.append(0, code["addressed"].cumsum())
        executed = np.append(0, (before[runs["end"]] - before[runs["start"]]).cumsum())
        if executed[-1] != len(accesses) or (executed[waves["run"]] != waves["access"]).any():
            return "a wave's accesses are not those of its instructions"
        addressed = accesses[accesses["line"] != 0]
        patterns, offsets = self.arrays["patterns"], self.arrays["parts"]["offset"]
        own = patterns[addressed["pattern"]]
        for part in (own["first"], own["first"] + own["lines"] - 1):  # they are in order
            numbers = addressed["line"] + offsets[part] >> TENSOR_SHIFT
            if ((numbers < 1) | (numbers > self.regions)).any():
                return "an access is in none of the launch's tensors"
        return None


class Operation(NamedTuple):
    """Work that the chip would launch but the CPU has done, such as one of torch's operations."""

    name: str
    bytes_read: int
    bytes_written: int


Work = Trace | Operation
