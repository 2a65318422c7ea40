"""Which plans are worth timing for a shape, and which is the default."""

import functools
from collections.abc import Iterator

from .costs import MOST_SPLITS, cost_of
from .plans import FAMILIES, KINDS, STEP, Family, Mode, Plan, SplitK

_MOST_CLOSE = 7
_CLOSE = 1.2  # times the lowest cost; a plan beyond that has hardly ever been the fastest
_FEW_ROWS = 32
_MOST_ROUNDS = 2  # splitting k pays only while it gives idle multiprocessors work


def families(activations: str = "mxfp4", exact: bool = True) -> tuple[Family, ...]:
    """Those that may serve a product with these options of `gemm`."""
    modes: list[Mode] = ["UNROUNDED"] if activations == "bf16" else ["ROUNDED"]
    if activations != "bf16" and not exact:
        modes.append("NARROWED")
    return tuple(family for family in FAMILIES if family.mode in modes)


@functools.cache
def _plans_by_size(among: tuple[Family, ...]) -> list[list[Plan]]:
    """For each kernel, its plans with 1, 2, ... splits."""
    return [
        [kind(*variant, *splits, mode=family.mode) for splits in _splits_of(kind)]
        for kind in KINDS
        for family in kind.families.values()
        if family in among
        for variant in family.variants
    ]


def _splits_of(kind: type[Plan]) -> list[tuple[int, ...]]:
    return [()] if kind is SplitK else [(count + 1,) for count in range(MOST_SPLITS)]


def sensible(m: int, n: int, k: int, units: int, among: tuple[Family, ...]) -> Iterator[Plan]:
    """Every plan, less those with an empty split or with too many, and FP8's for few rows."""
    steps = -(-k // STEP)
    for whole, *split in _plans_by_size(among):
        if whole.mode == "NARROWED" and m <= _FEW_ROWS:
            continue
        yield whole
        pieces = -(-m // whole.rows) * -(-n // whole.columns)
        for plan in split[: max(_MOST_ROUNDS * units // max(pieces, 1) - 1, 0)]:
            if -(-steps // plan.cluster) * (plan.cluster - 1) < steps:
                yield plan


def candidates(
    m: int, n: int, k: int, units: int, among: tuple[Family, ...] = families()
) -> list[Plan]:
    """The likely fastest first, and at least one that needs no scratch if `among` has any.

    `units` is the number of multiprocessors.
    """
    costs = {plan: cost_of(plan, m, n, k, units) for plan in sensible(m, n, k, units, among)}
    ranked = sorted(costs, key=costs.__getitem__)
    close = [plan for plan in ranked[:_MOST_CLOSE] if costs[plan] < _CLOSE * costs[ranked[0]]]
    lean = [plan for plan in ranked if not plan.scratch_bytes(m, n, k)]
    return list(dict.fromkeys([*close, *lean[:1]]))
