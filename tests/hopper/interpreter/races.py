"""Races in shared memory: two threads' accesses to one place that no barrier puts in order.

A thread's time advances whenever it signals. What a thread *knows* is a vector, with the latest
time of each thread in the cluster whose accesses have happened before its own.
"""

import numpy as np

from .values import LANE

_CONFLICTS = {
    "read": ("write", "atomic"),
    "write": ("read", "write", "atomic"),
    "atomic": ("read", "write"),
}


class Clock:
    """Of one warp, which has this index among those of its cluster."""

    def __init__(self, index, warps):
        self.index, self.time = index, 1
        self.known = np.zeros((32, 32 * warps), np.int32)
        self._own = LANE, 32 * index + LANE
        self.known[self._own] = self.time

    def signal(self, lanes):
        """What those lanes know, for whoever waits for them."""
        news = self.known[lanes].max(0)
        self.time += 1
        self.known[self._own] = self.time
        return news

    def learn(self, lanes, news):
        self.known[lanes] = np.maximum(self.known[lanes], news)


class History:
    """Each warp's last access of each kind to each byte of a block's memory, as time and lane."""

    def __init__(self, size, warps):
        self._last = {kind: np.zeros((size, warps), np.int32) for kind in _CONFLICTS}
        self._first_threads = 32 * np.arange(warps)

    def add(self, kind, clock, lanes, where):
        """`lanes` are numbers, and `where` has the addresses of as many bytes for each."""
        lanes = np.reshape(lanes, (-1, 1))
        where = where.reshape(len(lanes), -1)
        for other in _CONFLICTS[kind]:
            last = self._last[other][where]
            known = clock.known[lanes[..., None], self._first_threads + (last & 31)]
            assert (last >> 5 <= known).all(), f"a race: this {kind}, and an earlier {other}"
        self._last[kind][where, clock.index] = clock.time << 5 | lanes
