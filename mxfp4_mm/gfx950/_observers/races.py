"""Finds LDS races in one workgroup. A set of LDS bytes is an integer with a bit for each.

An access is open from its issue until a wait has covered it and a barrier has followed. Another
wave's access to its bytes in that time is a race, unless both read or both are atomic. A wave's
own LDS instructions keep their order, but its loads from memory to LDS may land at any time.

Such a load cannot overtake a read that was issued before it, in its own wave or before a barrier,
even if no wait has covered that read. AMD's own GEMM kernels count on this.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .._isa import Step
from .waits import MAX_LDS, MAX_VECTOR_MEMORY, newest

READ, WRITE, UPDATE, _EARLIER_READ = "read", "write", "update", "earlier read"
_CLASHES = {
    READ: (WRITE, UPDATE),
    WRITE: (READ, _EARLIER_READ, WRITE, UPDATE),
    UPDATE: (READ, _EARLIER_READ, WRITE),
}
_LOAD_CLASHES = (READ, WRITE, UPDATE)


class Access(NamedTuple):
    wave: int
    step: Step
    kind: str
    touched: int
    ticket: int = 0
    """For a load to LDS, its place among the wave's vector memory instructions."""


@dataclass
class Workgroup:
    lds_queues: dict[int, tuple[Access | None, ...]] = field(default_factory=dict)
    """By wave, the LDS instructions that no wait has covered. None for one that moves lanes."""
    arriving: dict[int, tuple[Access, ...]] = field(default_factory=dict)
    """The same for loads to LDS."""
    open_bytes: dict[str, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """By kind and wave."""
    open_accesses: dict[tuple[int, Step, str], int] = field(default_factory=dict)
    """The same bytes by instruction, which is slower to search but names the other party."""

    def copy(self) -> Workgroup:
        by_kind = defaultdict(dict, {kind: dict(it) for kind, it in self.open_bytes.items()})
        return Workgroup(
            dict(self.lds_queues), dict(self.arriving), by_kind, dict(self.open_accesses)
        )

    @property
    def idle(self) -> bool:
        return not any(self.lds_queues.values()) and not any(self.arriving.values())

    def clashes(self, new: Access) -> Iterator[Access]:
        """The accesses that race with the new one, each cut down to the bytes that they share."""
        own = self.lds_queues if new.step.to_lds else self.arriving
        for old in own.get(new.wave, ()):
            if old and old.kind != READ and old.touched & new.touched:
                yield old._replace(touched=old.touched & new.touched)
        for kind in _LOAD_CLASHES if new.step.to_lds else _CLASHES[new.kind]:
            for wave, touched in self.open_bytes[kind].items():
                if wave != new.wave and touched & new.touched:
                    for (owner, step, its_kind), its_bytes in self.open_accesses.items():
                        if (owner, its_kind) == (wave, kind) and its_bytes & new.touched:
                            yield Access(wave, step, kind, its_bytes & new.touched)

    def is_outstanding(self, old: Access) -> bool:
        queue = (self.arriving if old.step.to_lds else self.lds_queues).get(old.wave, ())
        return any(it and it.step is old.step and it.touched & old.touched for it in queue)

    def issue(self, wave: int, access: Access | None) -> None:
        if access and access.step.to_lds:
            queue = (*self.arriving.get(wave, ()), access)
            self.arriving[wave] = newest(queue, MAX_VECTOR_MEMORY)
        else:
            self.lds_queues[wave] = newest((*self.lds_queues.get(wave, ()), access), MAX_LDS)
        if access:
            self._open(access)

    def wait(self, wave: int, finished_ticket: int, lgkmcnt: int | None) -> None:
        self.lds_queues[wave] = newest(self.lds_queues.get(wave, ()), lgkmcnt)
        queue = self.arriving.get(wave, ())
        self.arriving[wave] = tuple(it for it in queue if it.ticket > finished_ticket)

    def pass_barrier(self) -> None:
        self.open_bytes.clear()
        self.open_accesses.clear()
        for queue in (*self.lds_queues.values(), *self.arriving.values()):
            for access in filter(None, queue):
                self._open(access._replace(kind=_EARLIER_READ) if access.kind == READ else access)

    def _open(self, access: Access) -> None:
        wave, step, kind, touched, _ = access
        by_wave, key = self.open_bytes[kind], (wave, step, kind)
        by_wave[wave] = by_wave.get(wave, 0) | touched
        self.open_accesses[key] = self.open_accesses.get(key, 0) | touched
