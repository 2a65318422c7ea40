"""A plan's time on an H100 with cold caches, as a formula. It serves only to rank plans."""

from typing import Any, NamedTuple

from ..call import Call
from ..plan import Plan, cdiv
from .launches import K_TILE
from .preparers import chunks_and_head, has_spare_warps

# The share of the multiprocessors that clusters of each size can fill, as a cluster must lie
# within one of the chip's groups of up to 18. It is no question to the driver, so that all GPUs of
# one kind choose the same plans and give the same bits.
_USABLE = {1: 1, 2: 1, 3: 0.89, 4: 0.91, 5: 0.84, 6: 0.78, 7: 0.8, 8: 0.85}
_NARROWEST_ROTATION = 32
# Microseconds that a kind of plan must gain to be chosen. A second launch costs the caller's thread
# 4, and the first copies by TMA are slower on an idle chip than the fit has them on average.
_HANDICAPS = {"pipelined_bf16": 1.5, "pipelined_fp8": 1.5, "pipelined_each": 0.25}
_UNEVEN = 1.25  # the rows of a busy expert over the mean


class Work(NamedTuple):
    """What a plan asks of the chip. The fit puts a column of numbers in each field."""

    rows: Any
    columns: Any
    rounding: Any  # 1 if A is rounded
    rotation: Any  # its work, over that of the narrowest
    splits: Any
    k_tiles: Any  # of one warp, for one tile of C
    crowd: Any  # tiles, or parts of their k, that a multiprocessor has in work at once
    rounds: Any  # how many times it takes on new tiles
    mean_rounds: Any  # that, with a last round counted by how much of the chip it fills
    activations: Any  # that are prepared beforehand; in millions of values, as are the next two
    later_activations: Any
    weights: Any


class Tiles(NamedTuple):
    number: float
    rows: float
    experts: float  # that have any rows


def products_of(call: Call) -> list[Call]:
    """Those of a layer both keep its mixture, which says how many choices a token has."""
    if not call.mixture:
        return [call]
    return [call, call.mixture.down._replace(m=call.m, mixture=call.mixture)]


def tiles_of(plan: Plan, call: Call) -> Tiles:
    """The host never sees the routing, so for experts these are what random routing would give."""
    across = cdiv(call.n, plan.columns)
    if not call.experts:
        return Tiles(across * cdiv(call.m, plan.rows), plan.rows, 1)
    choices = min(call.mixture.choices, call.experts) if call.mixture else 1
    experts = call.experts * (1 - (1 - choices / call.experts) ** cdiv(call.m, choices))
    if plan.kernel == "warp_split_experts":
        return Tiles(across * call.m, plan.rows, experts)
    mean = call.m / experts
    down = max(_UNEVEN * mean / plan.rows + 0.5 * (mean > plan.rows), 1)
    return Tiles(across * experts * down, min(max(mean / down + 8, 16), plan.rows), experts)


def work_of(plan: Plan, call: Call, units: int) -> Work:
    k_tiles: float = cdiv(call.k, K_TILE * plan.splits)
    warps_along_k, most_resident = 1, 2 if plan.columns == 64 else 1
    if plan.options:
        most_resident = int(plan.options[-1])
    if plan.kernel.startswith("warp_split"):  # a warp takes half a k-tile at a time
        warps_along_k = int(plan.options[0])
        k_tiles = cdiv(2 * call.k, K_TILE * warps_along_k) / 2
    tiles, usable = tiles_of(plan, call), int(units * _USABLE[plan.splits]) or 1
    blocks = tiles.number * plan.splits
    resident = min(-(-blocks // usable), most_resident)
    if plan.kernel.startswith("pipelined"):  # starting early, it fills the first that are free
        resident = most_resident
    rounds = blocks / (usable * resident)
    rotation = (call.rotation.width / _NARROWEST_ROTATION) ** 2 if call.rotation else 0
    sizes = tiles.rows, plan.columns, call.activations == "mxfp4", rotation, plan.splits, k_tiles
    of_a, beforehand = call.m * call.k / 1e6, 1.0
    if plan.kernel == "pipelined_all":
        chunks, head = chunks_and_head(call, plan, units)
        beforehand = head.chunks / chunks.total
    values = of_a * beforehand, of_a * (1 - beforehand), tiles.experts * call.n * call.k / 1e6
    return Work(*sizes, resident * warps_along_k, -(-rounds // 1), rounds, *values)


class Costs(NamedTuple):
    """In microseconds, or shares. `python -m bench.costs` fits them to times of every plan."""

    launch: Any
    prepare: Any  # for a million activations
    stream: Any  # for a million weights, from memory
    k_tile: Any  # the least that a k-tile takes
    column: Any  # in a k-tile, for decoding 100 columns
    row: Any  # in a k-tile, for bringing 100 rows
    product: Any  # in a k-tile, for multiplying 10,000 outputs
    tile: Any  # for starting and storing a tile
    store: Any  # for 10,000 outputs of it
    exchange: Any  # for sending 10,000 sums to another block
    idle: Any  # the share of an idle multiprocessor's time that the others gain, as power
    rotate: Any  # in a k-tile, for rotating 100 rows
    matrix: Any  # for making a rotation's matrix ready
    round: Any  # in a k-tile, for rounding 100 rows
    meanwhile: Any  # for a million later activations, and as much again to round them

    def of(self, work: Work) -> Any:
        outputs = work.rows * work.columns / 1e4
        row = self.row + self.round * work.rounding + self.rotate * work.rotation
        software = (self.column * work.columns + row * work.rows) / 100
        k_tile = _longer(self.k_tile, work.crowd * _longer(software, self.product * outputs))
        rounds = work.rounds - self.idle * (work.rounds - work.mean_rounds)
        loop = _longer(rounds * work.k_tiles * k_tile, self.stream * work.weights)
        ends = self.tile + (self.store + self.exchange * (1 - 1 / work.splits)) * outputs
        start = self.launch + self.matrix * work.rotation + self.prepare * work.activations
        later = self.meanwhile * work.later_activations * (1 + work.rounding)
        return start + loop + later + work.rounds * ends


def _longer(x: Any, y: Any) -> Any:
    """The time of two things that overlap, but not perfectly."""
    return (x**4 + y**4) ** 0.25


COSTS = {
    "grouped": Costs(
        10.977, 3.164, 0.18, 0.403, 0.137, 0.293, 0.414, 0.0, 0.0, 30.217, 0.0, 0.0, 0.0, 0.0, 0.0
    ),
    "warp_split_experts": Costs(
        5.186, 0.0, 0.2, 2.707, 0.139, 0.0, 0.527, 0.0, 22.189, 0.0, 0.261, 0.0, 0.0, 0.0, 0.0
    ),
    "warp_split": Costs(
        3.327,
        0.688,
        0.242,
        1.516,
        0.24,
        0.135,
        1.906,
        0.038,
        5.928,
        0.0,
        0.186,
        0.807,
        0.422,
        0.205,
        0.0,
    ),
    "warpgroup": Costs(
        2.81,
        0.084,
        0.287,
        0.508,
        0.253,
        0.373,
        0.449,
        1.025,
        0.615,
        1.496,
        0.119,
        0.734,
        0.479,
        0.177,
        0.0,
    ),
    "pipelined_each": Costs(
        2.882,
        1.116,
        0.186,
        0.268,
        0.24,
        0.276,
        0.304,
        1.842,
        0.23,
        2.293,
        0.154,
        0.458,
        0.083,
        0.207,
        0.0,
    ),
    "pipelined_bf16": Costs(
        5.838,
        1.457,
        0.147,
        0.176,
        0.276,
        0.12,
        0.35,
        0.559,
        0.338,
        1.538,
        0.211,
        0.036,
        1.09,
        0.0,
        0.0,
    ),
    "pipelined_head": Costs(
        5.391,
        1.492,
        0.169,
        0.001,
        0.262,
        0.144,
        0.335,
        1.082,
        0.247,
        2.482,
        0.119,
        0.011,
        1.377,
        0.0,
        0.0,
    ),
    "pipelined_all": Costs(
        6.535,
        1.678,
        0.188,
        0.329,
        0.283,
        0.123,
        0.346,
        0.404,
        0.221,
        1.942,
        0.125,
        0.0,
        0.0,
        0.0,
        0.27,
    ),
    "pipelined_fp8": Costs(
        6.871,
        0.97,
        0.169,
        0.003,
        0.257,
        0.053,
        0.205,
        0.437,
        0.57,
        2.341,
        0.157,
        0.0,
        0.0,
        0.053,
        0.0,
    ),
    "pipelined_transposed": Costs(
        4.142,
        0.17,
        0.187,
        0.442,
        0.299,
        0.319,
        0.163,
        0.414,
        0.534,
        1.811,
        0.186,
        0.0,
        0.0,
        0.0,
        0.0,
    ),
}


def kind_of(plan: Plan, call: Call) -> str:
    """Which constants apply. A layer's other launches are counted in with its two products."""
    if plan.kernel == "pipelined_all" and not has_spare_warps(call, plan):
        return "pipelined_head"
    return "grouped" if call.experts and plan.kernel == "pipelined_bf16" else plan.kernel


def cost_of(plan: Plan, call: Call, units: int) -> float:
    kind = kind_of(plan, call)
    return COSTS[kind].of(work_of(plan, call, units)) + _HANDICAPS.get(kind, 0)
