"""Which of Hopper's plans are worth timing for a call, and which is the default."""

import functools
from collections.abc import Iterator

from ..call import Call
from ..plan import Plan, cdiv
from ..sources import constants
from .costs import cost_of, tiles_of
from .launches import K_TILE
from .schedules import SLICE

_MOST_SPLITS, _MOST_GROUPED_SPLIT_ROWS = constants(
    "hopper/csrc/pipelined.cuh", "MOST_SPLITS", "MOST_GROUPED_SPLIT_ROWS"
)
_MOST_CLOSE = 7
_CLOSE = 1.2  # times the lowest cost; a plan beyond that has hardly ever been the fastest
_FEW_ROWS = 32  # for which FP8 gains nothing
_MOST_ROUNDS = 2  # splitting k pays only while it gives idle multiprocessors work
_FUSED_ROTATIONS = 32, 64, 128


def _plans(kernel: str, *sizes: tuple[int, ...]) -> list[Plan]:
    return [Plan(kernel, rows, columns, tuple(options)) for rows, columns, *options in sizes]


# Rows, columns, and warps.
_WARP_SPLIT = _plans(
    "warp_split", (8, 16, 8), (8, 32, 8), (16, 32, 8), (16, 48, 8), (8, 16, 32), (8, 32, 32)
)
_WARPGROUP = _plans(
    "warpgroup",
    *((16, 64), (16, 128), (16, 192), (32, 64), (32, 128), (32, 192), (64, 128), (64, 192)),
)
# Rows, columns, and the blocks that share a multiprocessor.
_TALL = [(rows, 128, 1) for rows in range(64, 193, 16)]
_LOW = (16, 64, 4), (32, 64, 3), (16, 128, 2), (32, 128, 2), (16, 128, 1), (32, 128, 1)
_WIDE = [(rows, 192, 1) for rows in (16, 32, 64, 96, 128)]
_PIPELINED = _plans("pipelined_bf16", *_LOW, (48, 128, 1), *_TALL, *_WIDE)
_FP8 = _plans("pipelined_fp8", *_TALL)
_TRANSPOSED = _plans("pipelined_transposed", *_LOW, *_TALL)
_RAGGED_ROWS = 16, 32, 64, 128, 192  # a ragged tile is only as high as its rows, so few serve


def variants(call: Call) -> Iterator[Plan]:
    for plan in _variants(call):
        if not call.mixture:
            yield plan
        elif plan in _variants(call.mixture.down):
            yield plan._replace(then=plan)


def _variants(call: Call) -> list[Plan]:
    width = call.rotation.width if call.rotation else 0
    if width and width not in _FUSED_ROTATIONS:
        return []
    pipelined = _TRANSPOSED if call.transposed else _PIPELINED
    if call.experts:
        return [plan for plan in pipelined if plan.rows in _RAGGED_ROWS]
    if call.transposed:
        return pipelined
    fp8 = _FP8 * (not call.exact and not width)
    return _WARP_SPLIT * (width <= SLICE) + _WARPGROUP + pipelined + fp8


def sensible(call: Call, units: int) -> Iterator[Plan]:
    """Every plan of one product, less those with an empty split or too many."""
    k_tiles = cdiv(call.k, K_TILE)
    for plan in _variants(call):
        if plan.kernel == "pipelined_fp8" and call.m <= _FEW_ROWS:
            continue
        yield plan
        if plan in _WARP_SPLIT or (call.experts and plan.rows > _MOST_GROUPED_SPLIT_ROWS):
            continue
        room = _MOST_ROUNDS * units * int(plan.options[0] if plan.options else 1)
        for splits in range(2, min(int(room // tiles_of(plan, call).count), _MOST_SPLITS) + 1):
            if cdiv(k_tiles, splits) * (splits - 1) < k_tiles:
                yield plan._replace(splits=splits)


def candidates(call: Call, units: int) -> list[Plan]:
    """For a single product, at least one of them needs no scratch."""
    call = call._replace(m=max(call.m, 1))
    costs = _costs(call, units)
    if call.mixture:  # its two products have tiles of one height
        seconds = _costs(call.mixture.down._replace(m=call.m), units)
        best = {plan.rows: plan for plan in sorted(seconds, key=seconds.__getitem__, reverse=True)}
        costs = {
            plan._replace(then=best[plan.rows]): cost + seconds[best[plan.rows]]
            for plan, cost in costs.items()
            if plan.rows in best
        }
    ranked = sorted(costs, key=costs.__getitem__)
    close = [plan for plan in ranked[:_MOST_CLOSE] if costs[plan] < _CLOSE * costs[ranked[0]]]
    without_scratch = [plan for plan in ranked if not plan.kernel.startswith("pipelined")]
    return [*dict.fromkeys(close + without_scratch[:1])]


def _costs(call: Call, units: int) -> dict[Plan, float]:
    cost = functools.partial(cost_of, call=call, units=units)
    return {plan: cost(plan) for plan in sensible(call, units)}
