"""Which of gfx950's plans are worth timing for a call, and which is the default."""

import functools
import itertools
from collections.abc import Iterator

from mxfp4_mm._formats import BLOCK

from ..call import FUSED_ROTATIONS, Call
from ..plan import Plan, cdiv
from ..sources import constants
from . import mixture_plans, tiled
from .launches import (
    BF16_BYTES,
    DIES,
    K_TILE,
    PAIR_N,
    fits_registers,
    rotation_widths,
)
from .schedules import split_k_tiles

_PHASES, _MOST_PAIRS, _MOST_SPLITS = constants(
    "cdna4/csrc/split_k.cuh", "PHASES", "MOST_PAIRS", "MOST_SPLITS"
)
# Rows, k-tiles in a stage, the cache policies of B and C, and how splits are added. Where costs
# tie, the earlier one is the default.
_SPLIT_K = [
    (16, 4, "ONCE", "ONCE", "Unsplit"),
    (16, 4, "CACHED", "ONCE", "Unsplit"),
    (16, 4, "CACHED", "CACHED", "Unsplit"),
    (16, 8, "ONCE", "ONCE", "Unsplit"),
    (16, 8, "CACHED", "ONCE", "Unsplit"),
    (16, 4, "ONCE", "ONCE", "WriteThrough"),
    (16, 4, "CACHED", "ONCE", "WriteThrough"),
    (16, 4, "CACHED", "ONCE", "Fenced"),
    (32, 4, "CACHED", "ONCE", "Unsplit"),
    (32, 4, "CACHED", "CACHED", "Unsplit"),
]
_WIDEST_PAIRS, _SHORT_STAGE, _MEDIUM_PHASES = constants(
    "cdna4/csrc/medium.hip", "WIDEST_PAIRS", "STAGE_K_TILES", "MEDIUM_PHASES"
)
_MEDIUM = [Plan("medium", rows, _WIDEST_PAIRS * PAIR_N) for rows in (32, 48, 64)]
_REDUCTION_COSTS = {"Unsplit": 0, "WriteThrough": 2.3, "Fenced": 5.4}
_PARTIAL_SUM_COST = 1e-6
_ROTATED_ROW_COSTS = {"mxfp4": 0.005, "bf16": 0.007}
_NARROW, _WIDE = Plan("large", 128, 128), Plan("large", 128, 256)
_LARGE_ROWS = 128  # with fewer, a launch of its own for quantising A costs more than it saves
_LARGE_COST, _LARGE_COST_PER_K = 5.0, 0.0028  # of one round of its tiles, in `_cost`'s terms
_L2_COST, _L2_UNNOTICED = 0.025e-6, 30e6  # for each byte that the workgroups read, beyond so many
_OVERFLOW_COST, _L2_ROOM = 4.3e-6, 4.5e6  # for each byte of A, if a die reads more than so many
_OUTPUTS_AT_ONCE = 2 * 32 * 128  # on a CU, of split-K in W4A16; with more, the tiled kernel wins
_ROTATED_APART = 5e9  # m x n x k, from which the tiled kernel repays a launch that rotates A
_MOST_CLOSE, _CLOSE = 5, 1.25  # plans, and times the lowest cost


def variants(call: Call) -> Iterator[Plan]:
    if not call.transposed and _fuses_rotations(call):
        yield from mixture_plans.variants(call) if call.experts else _dense_variants(call)
    yield from tiled.variants(call)


def candidates(call: Call, units: int) -> list[Plan]:
    large = tiled.candidates(call, units)
    if call.transposed or not _fuses_rotations(call):
        return large
    usual = mixture_plans.candidates(call) if call.experts else _dense_candidates(call, units)
    is_large = call.m * call.n > units * _OUTPUTS_AT_ONCE
    repays_a_launch = not call.rotation or call.m * call.n * call.k > _ROTATED_APART
    return large + usual if is_large and repays_a_launch else usual + large


def _fuses_rotations(call: Call) -> bool:
    return rotation_widths(call) <= {*FUSED_ROTATIONS}


def _dense_variants(call: Call) -> Iterator[Plan]:
    for rows, k_tiles, *rest in _SPLIT_K:
        fits_lds = k_tiles == _SHORT_STAGE or call.activations == "mxfp4"
        if fits_lds and fits_registers(call, rows, k_tiles):
            yield Plan("split_k", rows, PAIR_N, (k_tiles, *rest))
    if call.activations == "mxfp4":
        yield from (it for it in _MEDIUM if fits_registers(call, it.rows, _SHORT_STAGE))
        yield from (_NARROW, _WIDE)


def _dense_candidates(call: Call, units: int) -> list[Plan]:
    kernels = [*_dense_variants(call)]
    fused = _close_plans([it for it in kernels if it.kernel != "large"], call, units)
    if _WIDE not in kernels or call.m < _LARGE_ROWS:
        return fused
    # With two workgroups for each CU, one computes while the other waits.
    is_full = call.m * call.n >= 2 * units * _WIDE.rows * _WIDE.columns
    large = [_WIDE, _NARROW] if is_full else [_NARROW, _WIDE]
    a_bytes = call.m * call.k * BF16_BYTES
    overflows = a_bytes + call.n * call.k / 2 / DIES > _L2_ROOM
    cost = max(_cost(fused[0], call, units), overflows * _OVERFLOW_COST * a_bytes)
    is_faster = cost > _LARGE_COST + _LARGE_COST_PER_K * call.k
    return large + fused if is_faster else fused + large


def _close_plans(kernels: list[Plan], call: Call, units: int) -> list[Plan]:
    """Each kernel at its best sizes, less those that cannot win."""
    cost = functools.partial(_cost, call=call, units=units)
    # With the policy ONCE, the workgroups further down would have to fetch B again.
    usable = (it for it in kernels if _options(it)[1] == "CACHED" or call.m <= it.rows)
    ranked = sorted((min(_sizes(plan), key=cost) for plan in usable), key=cost)
    close = [plan for plan in ranked[:_MOST_CLOSE] if cost(plan) < _CLOSE * cost(ranked[0])]
    # This one needs no scratch, nor the write-through that AMD does not promise in words.
    unsplit = next(plan for plan in ranked if plan.splits == 1)
    return [*dict.fromkeys([*close, unsplit])]


def _options(plan: Plan) -> tuple[int, str, str]:
    """The k-tiles in a stage, B's cache policy, and how splits are added."""
    if plan.kernel == "medium":
        return _SHORT_STAGE, "CACHED", "Unsplit"
    k_tiles, b_policy, _, reduction = plan.options
    return int(k_tiles), str(b_policy), str(reduction)


def _sizes(plan: Plan) -> Iterator[Plan]:
    k_tiles, _, reduction = _options(plan)
    most_pairs = _MOST_PAIRS if k_tiles == _SHORT_STAGE else 1  # more fill the queue of loads
    widest = plan.columns if plan.kernel == "medium" else most_pairs * PAIR_N
    splits = [1] if reduction == "Unsplit" else range(2, _MOST_SPLITS + 1)
    sizes = itertools.product(range(PAIR_N, widest + 1, PAIR_N), splits)
    return (plan._replace(columns=columns, splits=count) for columns, count in sizes)


def _cost(plan: Plan, call: Call, units: int) -> float:
    """Rough microseconds, fitted to the project's timing model. They only rank the plans."""
    (k_tiles, _, reduction), is_medium = _options(plan), plan.kernel == "medium"
    across, down = split_k_tiles(call, plan)
    stages = cdiv(call.k, plan.splits * k_tiles * K_TILE)
    phases = _MEDIUM_PHASES if is_medium else _PHASES
    from_memory = cdiv(stages, min(phases, down))  # the others find B in L2
    rounds = cdiv(across * down * plan.splits, units)
    overlap = 0.92 if rounds == 2 and not is_medium else 1  # two on a CU hide each other's waits
    per_row = _ROTATED_ROW_COSTS[call.activations] if call.rotation else 0.004
    per_k_tile = per_row * plan.rows + 0.02 * plan.columns / PAIR_N
    work = overlap * rounds * stages * k_tiles * per_k_tile
    # As if every die read as much as the busiest.
    read = call.k * across * (BF16_BYTES * call.m + (1 / 2 + 1 / BLOCK) * plan.columns * down)
    adding = _REDUCTION_COSTS[reduction] * cdiv(rounds, 2)
    if plan.splits > 1 and call.activations == "mxfp4":  # W4A16 gains that back in its main loop
        adding += _PARTIAL_SUM_COST * plan.splits * down * plan.rows * call.n
    waiting = 0.28 * from_memory + 0.08 * stages + _L2_COST * max(read - _L2_UNNOTICED, 0)
    return work + waiting + adding
