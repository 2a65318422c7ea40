"""Which of Hopper's plans are worth timing for a call, and which is the default."""

import functools
import itertools
import math
from collections.abc import Iterator

from ..call import FUSED_ROTATIONS, Call
from ..plan import Plan, chained
from ..sources import constants
from .costs import cost_of, tiles_of
from .launches import FRAG_N, divided, is_paired

(_MOST_SPLITS,) = constants("hopper/csrc/splits.cuh", "MOST_SPLITS")
(_MOST_GROUPED_SPLIT_ROWS,) = constants("hopper/csrc/pipelined.cuh", "MOST_GROUPED_SPLIT_ROWS")
_MOST_CLOSE = 7
_CLOSE = 1.2  # times the lowest cost; a plan beyond that has hardly ever been the fastest
_FEW_ROWS = 32  # whose time goes on reading B, so that FP8 and fuller rounds gain nothing
_MOST_ROUNDS = 2  # splitting k pays only while it gives idle multiprocessors work
_MOST_ROUNDS_IN_TWO = 3  # clusters of two can fill the whole chip, which larger ones cannot
_MOST_ROTATING_ROWS = 176  # of a tile; a taller one leaves no shared memory for the matrix
_MOST_ROTATING_WARPS = 24  # of a multiprocessor


def _plans(kernel: str, *sizes: tuple[int, ...]) -> list[Plan]:
    return [Plan(kernel, rows, columns, tuple(options)) for rows, columns, *options in sizes]


# Rows, columns, warps, and the blocks that a multiprocessor must have registers for.
_WARP_SPLIT = _plans(
    "warp_split",
    *((8, 16, 8, 4), (8, 32, 8, 4), (8, 48, 16, 1), (8, 32, 24, 1), (8, 16, 32, 1), (8, 32, 32, 1)),
    *((16, 32, 8, 2), (16, 48, 8, 2), (16, 32, 16, 1), (16, 48, 16, 1)),
)
_BY_PAIR = _plans(
    "warp_split_experts", *((8, 32, 8, 4), (8, 64, 8, 3), (8, 32, 16, 2), (8, 32, 32, 1))
)
_ONLY_SECOND = _BY_PAIR[:2]  # a first product has no time to fetch ahead, and needs more warps
_MOST_PAIRS = 64  # that are worth a pass over their expert's weights each
_WARPGROUP = _plans(
    "warpgroup", (16, 64), (32, 64), *itertools.product((16, 32, 48, 64), (128, 192))
)
# For many rows on a narrow layer, whose blocks could not prepare A as fast as they use it.
_TALL_WARPGROUP = _plans("warpgroup", *itertools.product((80, 96, 128), (128, 192, 256)))
_ONLY_ROUNDED = Plan("warpgroup", 80, 192)  # unrounded rows would take more registers than it has
_MOST_TALL_SPLITS = 4  # more leave those no shared memory for the sums
_MOST_SPLIT_SUMS = 96 << 10  # of such a cluster; adding up more has always cost more than it gained
# Rows, columns, and the blocks that share a multiprocessor.
_TALL = [(rows, 128, 1) for rows in range(64, 193, 16)]
_TALLEST = [(rows, 128, 1) for rows in range(208, 257, 16)]
_LOW = (16, 128, 1), (32, 128, 1)
_CROWDED = (16, 64, 4), (32, 64, 3), (16, 128, 2), (32, 128, 2)  # these need many tiles
_WIDE = [(rows, 192, 1) for rows in (16, 32, 64, 96, 128)]
_WIDEST = (16, 256, 1), (32, 256, 1)
_PREPARED = _plans("pipelined_bf16", *_LOW, *_TALL, *_TALLEST, *_WIDE, *_WIDEST)
_BY_ALL = _plans("pipelined_all", *_LOW, *_TALL, *_TALLEST, *_WIDE, *_WIDEST)
_BY_EACH = _plans("pipelined_each", *_LOW, _TALL[0], *_WIDE[:3])
_MOST_ROUNDED_BY_EACH = 16  # rows; more are better rounded once, for all blocks
_MOST_ROTATED_BY_ALL = 256  # rows; with more the spare warps fall behind, as mma waits for wgmma
_LOWEST_PREPARED = 96  # rows; unless A is rotated, a launch of its own pays only if it is large
_WITHOUT_SCRATCH = "warp_split", "warpgroup", "pipelined_each"
_RAGGED_TALL = [it for it in _TALL if it[0] % 64 == 0]  # a ragged tile is only as high as its rows
_GROUPED = _plans("pipelined_bf16", *_CROWDED, *_LOW, *_RAGGED_TALL, *_WIDE[:3], _WIDE[-1])
_PREDECODED = _plans(
    "predecoded", *itertools.product((128, 192), (128, 144, 160, 192)), (128, 224), (128, 256)
)
_WIDEST_PREDECODED = 2560  # columns of a layer; with more, A is the cheaper operand to prepare
_FP8 = _plans("pipelined_fp8", *_TALL)
_TRANSPOSED = _plans("pipelined_transposed", *_CROWDED, *_LOW, *_TALL, *_TALLEST)
_GROUPED_TRANSPOSED = _plans("pipelined_transposed", *_CROWDED, *_LOW, *_RAGGED_TALL)


def variants(call: Call) -> Iterator[Plan]:
    if not call.mixture:
        yield from (own := _variants(call))
        yield from (pair for it in own if is_paired(call, pair := it._replace(splits=2)))
    elif not call.transposed:
        seconds = _variants(call.mixture.down, in_layer=True)
        yield from (chained(it, it) for it in _variants(call, in_layer=True) if it in seconds)
    elif _has_backward_pass(call):
        for first, later in itertools.product(_GROUPED, _GROUPED_TRANSPOSED):
            if first.rows == later.rows:
                yield chained(first, later, later)


def _has_backward_pass(layer: Call) -> bool:
    """No kernel takes a gradient back through a rotation."""
    assert layer.mixture
    return not layer.rotation and not layer.mixture.down.rotation


def _variants(call: Call, in_layer: bool = False) -> list[Plan]:
    width = call.rotation.width if call.rotation else 0
    if width and width not in FUSED_ROTATIONS:
        return []
    if call.transposed:
        return _GROUPED_TRANSPOSED if call.experts else _TRANSPOSED
    if call.experts:
        return _BY_PAIR * (in_layer and width <= FUSED_ROTATIONS[0]) + _GROUPED
    is_plain = call.activations == "bf16" and not width
    by_each = [it for it in _BY_EACH if is_plain or it.rows <= _MOST_ROUNDED_BY_EACH]
    tall = [it for it in _TALL_WARPGROUP if call.activations == "mxfp4" or it != _ONLY_ROUNDED]
    in_one_launch = _WARP_SPLIT + _WARPGROUP + tall + by_each + _BY_ALL
    in_two = [it for it in _PREPARED if width or it.rows >= _LOWEST_PREPARED]
    in_two += _PREDECODED * (not width)
    in_two += _FP8 * (not call.exact and not width)
    return [it for it in in_one_launch if _can_rotate(it, width)] + in_two


def _can_rotate(plan: Plan, rotation_width: int) -> bool:
    """These kernels rotate A themselves, if they have the registers."""
    if not rotation_width:
        return True
    is_narrowest = rotation_width == FUSED_ROTATIONS[0]
    if plan.kernel == "warp_split":
        return is_narrowest and math.prod(map(int, plan.options)) <= _MOST_ROTATING_WARPS
    if plan.kernel.startswith("pipelined"):
        return is_narrowest and plan.columns <= 128 and plan.rows <= _MOST_ROTATING_ROWS
    return plan.rows * plan.columns <= (64 * 128 if is_narrowest else 32 * 128)


def most_splits(plan: Plan, call: Call) -> int:
    """That its kernel can add up, and with profit."""
    is_tall_and_grouped = call.experts and plan.rows > _MOST_GROUPED_SPLIT_ROWS
    has_no_halves = plan in _PREDECODED and plan.columns % (2 * FRAG_N)
    if plan.kernel.startswith("warp_split") or is_tall_and_grouped or has_no_halves:
        return 1
    if plan in _TALL_WARPGROUP + _PREDECODED:
        return min(_MOST_TALL_SPLITS, _MOST_SPLIT_SUMS // (plan.rows * plan.columns))
    return _MOST_SPLITS


def _of_product(call: Call, units: int, in_layer: bool = False) -> Iterator[Plan]:
    """Every plan, less those with an empty split or too many."""
    for plan in _variants(call, in_layer):
        is_fp8 = plan.kernel == "pipelined_fp8"
        if (is_fp8 and call.m <= _FEW_ROWS) or (plan in _BY_PAIR and call.m > _MOST_PAIRS):
            continue
        if plan.kernel == "pipelined_all" and call.rotation and call.m > _MOST_ROTATED_BY_ALL:
            continue
        if plan.kernel == "predecoded" and (call.n >= call.m or call.n > _WIDEST_PREDECODED):
            continue  # so no plan takes more scratch than a copy of A
        yield plan
        room = units * int(plan.options[0] if plan.options else 1) / tiles_of(plan, call).number
        most = int(_MOST_ROUNDS * room)
        if plan.rows > _FEW_ROWS:
            most = max(most, min(int(_MOST_ROUNDS_IN_TWO * room), 2))
        for splits in range(2, min(most, most_splits(plan, call)) + 1):
            if divided(call, split := plan._replace(splits=splits))[1] == splits:
                yield split


def sensible(call: Call, units: int) -> dict[Plan, float]:
    """Plans with their costs. A layer's products have tiles of one height."""
    cost = functools.partial(cost_of, units=units)
    if not call.mixture:
        return {plan: cost(plan, call) for plan in _of_product(call, units)}
    if call.transposed and not _has_backward_pass(call):
        return {}
    each = [{it: cost(it, own) for it in _of_product(own, units, True)} for own in call.products]
    return {
        chained(*parts): sum(costs[it] for costs, it in zip(each, parts, strict=True))
        for rows in dict.fromkeys(it.rows for it in each[0])
        for parts in itertools.product(*([it for it in own if it.rows == rows] for own in each))
        if parts[0] not in _ONLY_SECOND
    }


def candidates(call: Call, units: int) -> list[Plan]:
    """For a single product, at least one of them needs no scratch."""
    costs = sensible(call._replace(m=max(call.m, 1)), units)
    ranked = sorted(costs, key=costs.__getitem__)
    close = [plan for plan in ranked[:_MOST_CLOSE] if costs[plan] < _CLOSE * costs[ranked[0]]]
    without_scratch = [plan for plan in ranked if plan.kernel in _WITHOUT_SCRATCH]
    return [*dict.fromkeys(close + without_scratch[:1])]
