"""Which of Hopper's plans are worth timing for a call, and which is the default."""

import functools
import itertools
from collections.abc import Iterator

from ..call import Call
from ..plan import Plan, cdiv
from ..sources import constants
from .costs import cost_of, tiles_of
from .launches import K_TILE, SLICE

_MOST_SPLITS, _MOST_GROUPED_SPLIT_ROWS = constants(
    "hopper/csrc/pipelined.cuh", "MOST_SPLITS", "MOST_GROUPED_SPLIT_ROWS"
)
_MOST_CLOSE = 7
_CLOSE = 1.2  # times the lowest cost; a plan beyond that has hardly ever been the fastest
_FEW_ROWS = 32  # for which FP8 gains nothing
_MOST_ROUNDS = 2  # splitting k pays only while it gives idle multiprocessors work
_FUSED_ROTATIONS = 32, 64, 128
_STAGED_ROTATION = 32
_ROTATING_WARPS = 8  # more would leave no registers for the matrix


def _plans(kernel: str, *sizes: tuple[int, ...]) -> list[Plan]:
    return [Plan(kernel, rows, columns, tuple(options)) for rows, columns, *options in sizes]


# Rows, columns, warps, and the blocks that a multiprocessor must have registers for.
_WARP_SPLIT = _plans(
    "warp_split",
    *((8, 16, 8, 1), (8, 32, 8, 1), (16, 32, 8, 1), (16, 48, 8, 1), (8, 16, 32, 1), (8, 32, 32, 1)),
)
_BY_PAIR = _plans(
    "warp_split_experts",
    *((8, 32, 4, 8), (8, 32, 8, 4), (8, 32, 16, 2), (8, 32, 32, 1), (8, 64, 4, 6), (8, 64, 8, 3)),
)
# Rows, columns, warps, the blocks that a multiprocessor has registers for, and those that it gets.
_SKINNY = _plans(
    "skinny", *((8, 32, 16, 1, 1), (8, 32, 16, 2, 1), (8, 32, 16, 2, 2), (8, 32, 32, 1, 1), (8, 32, 8, 2, 2), (8, 32, 8, 3, 3), (16, 32, 16, 1, 1), (16, 32, 8, 2, 2))
)
_SKINNY_EXPERTS = _plans(
    "skinny_experts", *((8, 32, 16, 1, 1), (8, 32, 16, 2, 2), (8, 32, 8, 2, 2), (8, 32, 8, 3, 3), (8, 32, 4, 4, 4), (8, 32, 4, 6, 6))
)
_MOST_PAIRS = 32  # that are worth a pass over their expert's weights each
_WARPGROUP = _plans(
    "warpgroup",
    *((16, 64), (16, 128), (16, 192), (32, 64), (32, 128), (32, 192), (64, 128), (64, 192)),
)
# Rows, columns, and the blocks that share a multiprocessor.
_TALL = [(rows, 128, 1) for rows in range(64, 193, 16)]
_LOW = (16, 64, 4), (32, 64, 3), (16, 128, 2), (32, 128, 2), (16, 128, 1), (32, 128, 1)
_WIDE = [(rows, 192, 1) for rows in (16, 32, 64, 96, 128)]
_PIPELINED = _plans("pipelined_bf16", *_LOW, (48, 128, 1), *_TALL, *_WIDE)
_PIPELINED += _plans("pipelined_bf16", (64, 128, 2), (16, 256, 1), (32, 256, 1), (64, 256, 1))
_FUSED = _plans(
    "pipelined_fused", *((16, 64, 2), (16, 128, 1), (16, 128, 2), (16, 192, 1), (16, 256, 1), (32, 64, 2), (32, 128, 1), (32, 192, 1), (32, 256, 1), (48, 128, 1), (64, 128, 1))
)
_FP8 = _plans("pipelined_fp8", *_TALL)
_TRANSPOSED = _plans("pipelined_transposed", *_LOW, *_TALL)
_RAGGED_ROWS = 16, 32, 64, 128, 192  # a ragged tile is only as high as its rows, so few serve


def variants(call: Call) -> Iterator[Plan]:
    if not call.mixture:
        yield from _variants(call)
        return
    seconds = _variants(call.mixture.down, in_layer=True)
    yield from (it._replace(then=it) for it in _variants(call, in_layer=True) if it in seconds)


def _variants(call: Call, in_layer: bool = False) -> list[Plan]:
    width = call.rotation.width if call.rotation else 0
    if width and width not in _FUSED_ROTATIONS:
        return []
    pipelined = _TRANSPOSED if call.transposed else _PIPELINED
    if call.experts:
        ragged = [plan for plan in pipelined if plan.rows in _RAGGED_ROWS and plan.columns < 256]
        return (_BY_PAIR + _SKINNY_EXPERTS) * (in_layer and width <= _STAGED_ROTATION) + ragged
    if call.transposed:
        return pipelined
    fp8 = _FP8 * (not call.exact and not width)
    by_warp = [it for it in _WARP_SPLIT if not width or it.options[0] == _ROTATING_WARPS]
    fused = [it for it in _FUSED if not width or it.rows <= _FEW_ROWS]
    roomy = [it for it in _SKINNY if not width or int(it.options[0]) * int(it.options[1]) <= 16]
    by_warp = by_warp * (width <= SLICE) + (roomy + fused) * (width <= _STAGED_ROTATION)
    return by_warp + _WARPGROUP + pipelined + fp8


def _of_product(call: Call, units: int, in_layer: bool = False) -> Iterator[Plan]:
    """Every plan, less those with an empty split or too many."""
    k_tiles = cdiv(call.k, K_TILE)
    for plan in _variants(call, in_layer):
        is_fp8, is_by_warp = plan.kernel == "pipelined_fp8", plan.kernel.startswith(("warp_split", "skinny"))
        if (is_fp8 and call.m <= _FEW_ROWS) or (is_by_warp and call.experts and call.m > _MOST_PAIRS):
            continue
        if plan.kernel == "skinny" and call.m > plan.rows:
            continue
        yield plan
        if is_by_warp or (call.experts and plan.rows > _MOST_GROUPED_SPLIT_ROWS):
            continue
        room = _MOST_ROUNDS * units * int(plan.options[0] if plan.options else 1)
        for splits in range(2, min(int(room // tiles_of(plan, call).number), _MOST_SPLITS) + 1):
            if cdiv(k_tiles, splits) * (splits - 1) < k_tiles:
                yield plan._replace(splits=splits)


def sensible(call: Call, units: int) -> dict[Plan, float]:
    """Plans with their costs. A layer's two products have tiles of one height."""
    cost = functools.partial(cost_of, units=units)
    if not call.mixture:
        return {plan: cost(plan, call) for plan in _of_product(call, units)}
    up, down = call._replace(mixture=None), call.mixture.down._replace(m=call.m)
    firsts, seconds = (
        {it: cost(it, own) for it in _of_product(own, units, True)} for own in (up, down)
    )
    return {
        first._replace(then=second): firsts[first] + seconds[second]
        for first, second in itertools.product(firsts, seconds)
        if (first.kernel, first.rows) == (second.kernel, second.rows)
    }


def candidates(call: Call, units: int) -> list[Plan]:
    """For a single product, at least one of them needs no scratch."""
    costs = sensible(call._replace(m=max(call.m, 1)), units)
    ranked = sorted(costs, key=costs.__getitem__)
    close = [plan for plan in ranked[:_MOST_CLOSE] if costs[plan] < _CLOSE * costs[ranked[0]]]
    without_scratch = [plan for plan in ranked if plan.kernel in ("warp_split", "warpgroup")]
    return [*dict.fromkeys(close + without_scratch[:1])]
