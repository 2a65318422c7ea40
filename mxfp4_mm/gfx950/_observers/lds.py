"""Follows a batch's LDS accesses, for races and bank conflicts.

Workgroups nearly always use their LDS alike. Those with the same past share one record, which is
copied when they part ways.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from .._fault import Violation
from .._hardware import LANES
from .._isa import Step
from .._waves import Array, Rows
from .banks import extra_cycles
from .races import READ, UPDATE, WRITE, Access, Workgroup
from .waits import MAX_VECTOR_MEMORY

_ABSENT = np.iinfo(np.int32).min
_Alike = tuple[Workgroup, Array, list[tuple[int, Array]]]


class _Clash(NamedTuple):
    rows: Array
    """The waves concerned, one from each workgroup that shares the record."""
    addresses: Array
    new: Access
    old: Access
    unfinished: bool

    def shared(self, size: int) -> Array:
        """Which bytes of each lane's access the two have in common, as [parts, lanes, size]."""
        length = (int(self.addresses.max()) + size) // 8 + 1
        packed = np.frombuffer(self.old.touched.to_bytes(length, "little"), np.uint8)
        bits = np.unpackbits(packed, bitorder="little").view(bool)
        return bits[self.addresses[..., None] + np.arange(size)] & (self.addresses >= 0)[..., None]

    def violation(self, wrong: Array) -> Violation:
        """`wrong` is [workgroups, parts, lanes, size]."""
        index, part, lane, byte = np.unravel_index(wrong.argmax(), wrong.shape)
        new, old = self.new, self.old
        whose = "the same wave's" if old.wave == new.wave else f"wave {old.wave}'s"
        lacking = (
            "no s_waitcnt has covered" if self.unfinished else "no barrier has followed the end of"
        )
        why = (
            f"it {new.kind}s LDS byte {self.addresses[part, lane] + byte:,}, and {lacking} "
            f"{whose} {old.kind} of that byte, {old.step.instruction}"
        )
        too_early = self.unfinished and old.step.to_lds and new.kind == READ
        kind = "missing wait" if too_early else "LDS race"
        return Violation(kind, why, int(self.rows[index]), int(lane))


@lru_cache(maxsize=4096)
def _footprint(pattern: bytes, size: int, reads: bool) -> tuple[int, int]:
    """The bytes that one wave's access touches, and its bank conflicts."""
    addresses = np.frombuffer(pattern, np.int32).reshape(-1, LANES)
    used = addresses[addresses >= 0]
    if not used.size:
        return 0, 0
    low = int(used.min())
    bits = np.zeros(int(used.max()) - low + size, bool)
    bits[(used - low)[:, None] + np.arange(size)] = True
    touched = int.from_bytes(np.packbits(bits, bitorder="little").tobytes(), "little") << low
    return touched, sum(extra_cycles(part, size, reads) for part in addresses)


class LdsWatch:
    """`waves` is always the executing waves' indices in the batch."""

    def __init__(self, workgroups: int, waves_each: int, conflicts: Counter[Step]) -> None:
        self._shape = (workgroups, waves_each)
        self._conflicts = conflicts
        self._records = [(Workgroup(), np.arange(workgroups))]
        self._tickets = np.zeros((workgroups * waves_each, 1), np.int32)

    def count_vector_memory(self, rows: Rows) -> None:
        self._tickets[rows] += 1

    def read(self, waves: Array, step: Step, addresses: Array, size: int) -> None:
        self._access(waves, step, READ, addresses, size)

    def update(self, waves: Array, step: Step, addresses: Array, size: int) -> None:
        self._access(waves, step, UPDATE, addresses, size)

    def write(
        self, waves: Array, step: Step, addresses: Array, size: int
    ) -> Callable[[Array, Array], None] | None:
        """Waves may write the same value to one place, and Triton's often do.

        If these do share a place, the result must be called with where their data differs from
        what LDS held before the write, and from what it holds afterwards.
        """
        clashes = self._access(waves, step, WRITE, addresses, size)
        return partial(_check_values, clashes, size) if clashes else None

    def bypass(self, waves: Array) -> None:
        """An instruction that counts as an LDS access but touches no byte of it."""
        for record, _, events in self._concerned(waves):
            for wave, _ in events:
                record.issue(wave, None)

    def wait(self, waves: Array, vmcnt: int | None, lgkmcnt: int | None) -> None:
        if all(record.idle for record, _ in self._records):
            return
        finished = self._tickets[waves] - (MAX_VECTOR_MEMORY if vmcnt is None else vmcnt)
        for record, _, events in self._alike(waves, finished):
            for wave, ticket in events:
                record.wait(wave, int(ticket[0]), lgkmcnt)

    def pass_barrier(self, waves: Array) -> None:
        for record, _, _ in self._concerned(waves):
            record.pass_barrier()

    def _concerned(self, waves: Array) -> Iterator[_Alike]:
        """For an event with no details, which matters only while some access is open."""
        if any(record.open_accesses for record, _ in self._records):
            yield from self._alike(waves, np.zeros((len(waves), 1), np.int32))

    def _access(
        self, waves: Array, step: Step, kind: str, addresses: Array, size: int
    ) -> list[tuple[_Clash, bool]]:
        """Raises at a race. Returns the clashes of two writes, and whether both are this one."""
        details = addresses.reshape(len(waves), -1)
        if step.to_lds:
            details = np.concatenate([details, self._tickets[waves]], axis=1)
        overlaps = []
        for record, workgroups, events in self._alike(waves, details):
            written_now = 0
            for wave, detail in events:
                pattern, ticket = (detail[:-1], int(detail[-1])) if step.to_lds else (detail, 0)
                touched, conflicts = _footprint(pattern.tobytes(), size, kind == READ)
                new = Access(wave, step, kind, touched, ticket)
                for old in record.clashes(new):
                    rows = waves.searchsorted(workgroups * self._shape[1] + wave)
                    lanes = pattern.reshape(-1, LANES)
                    clash = _Clash(rows, lanes, new, old, record.is_outstanding(old))
                    if (kind, old.kind) != (WRITE, WRITE) or old.wave == wave:
                        raise clash.violation(clash.shared(size)[None])
                    overlaps.append((clash, old.step is step and bool(old.touched & written_now)))
                record.issue(wave, new)
                written_now |= touched if kind == WRITE else 0
                if conflicts and not step.to_lds:
                    self._conflicts[step] += conflicts * len(workgroups)
        return overlaps

    def _alike(self, waves: Array, details: Array) -> Iterator[_Alike]:
        """Each record, its workgroups, and the details for each of their waves that takes part."""
        table = details
        if len(waves) < len(self._tickets):
            table = np.full((len(self._tickets), details.shape[1]), _ABSENT, np.int32)
            table[waves] = details
        table = table.reshape(*self._shape, -1)
        records = []
        for record, workgroups in self._records:
            own = table if len(workgroups) == len(table) else table[workgroups]
            if (own == own[0]).all():
                records.append((record, workgroups))
                continue
            parted = defaultdict(list)
            for workgroup in workgroups:
                parted[table[workgroup].tobytes()].append(workgroup)
            records += [(record.copy(), np.array(members)) for members in parted.values()]
        self._records = records
        for record, workgroups in records:
            rows = table[workgroups[0]]
            if events := [(wave, row) for wave, row in enumerate(rows) if row[0] != _ABSENT]:
                yield record, workgroups, events


def _check_values(
    clashes: list[tuple[_Clash, bool]], size: int, unlike_before: Array, unlike_after: Array
) -> None:
    for clash, at_once in clashes:
        differs = unlike_after if at_once else unlike_before
        if (wrong := differs[clash.rows] & clash.shared(size)).any():
            raise clash.violation(wrong)
