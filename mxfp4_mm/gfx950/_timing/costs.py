"""Every constant of the timing model, with its source. None belongs to one kernel or shape.

Where the published times fit two values about as well, the one that somebody measured stands here,
and not a data sheet's peak.
"""

from __future__ import annotations

import csv
import enum
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

Costs = Mapping[str, float]


class Basis(enum.Enum):
    PUBLISHED = "published"
    FITTED = "fitted"
    ASSUMED = "assumed"


class Constant(NamedTuple):
    value: float
    unit: str
    basis: Basis
    meaning: str
    source: str
    bounds: tuple[float, float] = (0, 0)
    """The values that we could believe before seeing any time. A size has none."""

    def within(self, low: float, high: float) -> Constant:
        return self._replace(bounds=(low, high))


def _published(value: float, unit: str, meaning: str, source: str) -> Constant:
    return Constant(value, unit, Basis.PUBLISHED, meaning, source)


def _fitted(value: float, unit: str, meaning: str) -> Constant:
    return Constant(value, unit, Basis.FITTED, meaning, "the measured times")


def _assumed(value: float, unit: str, meaning: str, reason: str) -> Constant:
    return Constant(value, unit, Basis.ASSUMED, meaning, reason)


_SHEET = "AMD's specifications"
_GUIDE = "AMD's CDNA4 ISA guide"
_TUTORIALS = "ROCm/gfx950-gluon-tutorials"
_FETCH = "lijinpei-amd/gfx950-fetch-align-demo"
_AKLR = "AMD-AGI/AKLR"
_FOLD = f"{_AKLR}, wait_free_fold.md"
_MT4G = "caps-tum/mt4g, on the MI300X"
_LOGS = "entrants' logs"
_GUESS = "a guess"
_CYCLES, _BYTES, _RATE, _US = "cycles", "bytes", "bytes a cycle", "us"

# Sizes are built into traces and into the replay, so unlike the costs below they cannot be scaled.
SIZES: Mapping[str, Constant] = {
    "dies": _published(8, "dies", "Each has 32 CUs and an L2", _SHEET),
    "l1_bytes": _published(32 << 10, _BYTES, "A CU's L1, which holds its loads", _TUTORIALS),
    "request_queue": _published(12, "instructions", "The queue before the L1", _TUTORIALS),
    "l2_bytes": _published(4 << 20, _BYTES, "A die's L2", _SHEET),
    "last_level_bytes": _published(256 << 20, _BYTES, "The last-level cache", _SHEET),
    "page_bytes": _assumed(2 << 20, _BYTES, "What one translation covers", "ROCm's large pages"),
    "sector_bytes": _assumed(32, _BYTES, "The least that a write moves", "as on the MI300X"),
    "fetch_bytes": _published(32, _BYTES, "An instruction fetch", _FETCH),
    "lds_queue": _published(8, "instructions", "The LDS's queue for two SIMDs", _TUTORIALS),
    "lds_rate": _published(128, _RATE, "The LDS", _TUTORIALS),
    "lds_wide_read_rate": _published(256, _RATE, "The LDS, reading 8 or 16 bytes", _TUTORIALS),
    "profiled_copies": _published(101, "copies", "Inputs that AITER's tuner rotates", "ROCm/aiter"),
}
SIZE = {name: int(constant.value) for name, constant in SIZES.items()}

TABLE: Mapping[str, Constant] = {
    "clock": _published(2400, "MHz", "The clock", _SHEET).within(2200, 2400),
    # A SIMD
    "issue": _published(4, _CYCLES, "An instruction, or a matrix pass", _GUIDE).within(4, 4.4),
    "transcendental": _published(8, _CYCLES, "exp, log, rcp and the like", _AKLR).within(8, 16),
    "scaled_convert": _assumed(4, _CYCLES, "An FP4 convert", "as other converts").within(4, 8),
    "matrix_issue": _published(
        8, _CYCLES, "Vector issue that a matrix instruction blocks", "llvm-project PR 233721"
    ).within(4, 16),
    "branch": _published(24, _CYCLES, "A taken branch", _FETCH).within(16, 32),
    "straddle": _published(4, _CYCLES, "An instruction across two fetches", _FETCH).within(2, 8),
    "code_miss": _fitted(31, _CYCLES, "The first fetch of 128 bytes of code").within(12, 96),
    "barrier": _assumed(32, _CYCLES, "A barrier, after its last wave", _GUESS).within(16, 128),
    "dispatch": _fitted(7, _CYCLES, "A die's time to start a wave").within(3, 14),
    # A CU
    "lds_latency": _published(60, _CYCLES, "An LDS access", _TUTORIALS).within(50, 70),
    "scalar_latency": _published(48, _CYCLES, "A scalar load that hits", _MT4G).within(36, 64),
    "argument_latency": _published(
        600, _CYCLES, "The first load of an argument", f"{_AKLR}, small_m.md E101"
    ).within(450, 800),
    "wide_access": _published(
        16, _CYCLES, "The L1's time for over 4 bytes a lane", _TUTORIALS
    ).within(14, 24),
    "narrow_access": _published(
        4, _CYCLES, "The L1's time for up to 4 bytes a lane", _TUTORIALS
    ).within(4, 8),
    "tag_lookup": _fitted(1, _CYCLES, "The L1's time for a line that 4 lanes touch").within(1, 2),
    "l1_latency": _published(116, _CYCLES, "A load that hits the L1", _MT4G).within(90, 150),
    "l1_fill_bandwidth": _assumed(64, _RATE, "From L2 to a CU", "as on the MI300X").within(40, 80),
    # A die
    "l2_latency": _published(288, _CYCLES, "An access that hits the L2", _MT4G).within(200, 380),
    "l2_bandwidth": _published(920, _RATE, "A die's L2", _MT4G).within(700, 2048),
    "translation": _assumed(200, _CYCLES, "A call's first touch of a page", _GUESS).within(50, 800),
    "atomic_latency": _published(2400, _CYCLES, "An atomic's round trip", f"{_FOLD} E14").within(
        1400, 3400
    ),
    "atomic_interval": _published(
        34, _CYCLES, "Between atomics on one line", f"{_FOLD} E13, small_m.md E34"
    ).within(14, 56),
    "fence": _published(
        190, _CYCLES, "A die's time for buffer_wbl2 or _inv", f"{_FOLD} E11"
    ).within(80, 380),
    # The chip
    "last_level_latency": _fitted(705, _CYCLES, "A hit in the last level").within(450, 1100),
    "last_level_bandwidth": _published(2760, _RATE, "The last level", _MT4G).within(2400, 7000),
    "memory_latency": _fitted(1280, _CYCLES, "A load from idle memory").within(800, 2000),
    "loaded_latency": _fitted(195, _CYCLES, "What busy memory adds to that").within(50, 800),
    "memory_bandwidth": _published(
        2575, _RATE, "Reading memory with `nt`", f"{_AKLR}, small_m.md E19: 5.8 TB/s without"
    ).within(2300, 3333),
    "allocation": _published(
        0.065, "times", "Memory's added time without `nt`", "entrants' notes: 4% to 9%"
    ).within(0.03, 0.3),
    "write_bandwidth": _published(2600, _RATE, "Writing out of the L2s", _MT4G).within(1800, 5000),
    # The timers
    "launch_gap": _fitted(1.66, _US, "From a launch's last store to the next's start").within(1, 3),
    "timer_offset": _fitted(3.36, _US, "What the leaderboard's timer adds").within(2.5, 4.5),
    "profiler_offset": _fitted(1.63, _US, "What a profiler's kernel time adds").within(1, 2.5),
    "timer_floor": _published(6.04, _US, "The leaderboard's least time", _LOGS).within(5.95, 6.2),
    "profiler_floor": _published(
        4.1, _US, "A profiler's least time", f"{_AKLR}, small_m.md E110"
    ).within(3.5, 4.4),
    "timer_rounding": _assumed(0.2, _US, "How gently times meet a floor", _GUESS).within(0.1, 0.4),
    "empty_call": _published(5.8, _US, "A call that launches nothing", _LOGS).within(5.7, 5.9),
    "ranked": _published(1.045, "times", "A ranked run over a benchmark", _LOGS).within(1.03, 1.06),
}

DEFAULT: Costs = MappingProxyType({name: constant.value for name, constant in TABLE.items()})

VALIDATED_ERROR = 0.054
"""The mean error on leaderboard times left out of the fit, by the harder split."""
ROUGH_ERROR = 0.236
"""The mean error on published calls with torch's operations, in the group where it is largest."""
PLAUSIBLE_FILE = Path(__file__).with_name("plausible.csv")


@cache
def plausible_sets() -> tuple[Costs, ...]:
    """Other values for all the constants, which fit the published times about as well."""
    rows = csv.DictReader(PLAUSIBLE_FILE.read_text(encoding="utf-8").splitlines())
    return tuple({name: float(row[name]) for name in TABLE} for row in rows)
