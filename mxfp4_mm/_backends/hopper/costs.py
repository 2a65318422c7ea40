"""A plan's time on an H100 with cold caches, as a formula. It serves only to rank plans."""

from typing import Any, NamedTuple

from ..call import Call
from ..plan import Plan, cdiv
from .launches import K_TILE

# The share of the multiprocessors that clusters of each size can fill, as a cluster must lie
# within one of the chip's groups of up to 18. It is no question to the driver, so that all GPUs of
# one kind choose the same plans and give the same bits.
_USABLE = {1: 1, 2: 1, 3: 0.89, 4: 0.91, 5: 0.84, 6: 0.78, 7: 0.8, 8: 0.85}
_NARROWEST_ROTATION = 32
_UNEVEN = 1.25  # the rows of a busy expert over the mean


class Work(NamedTuple):
    """What a plan asks of the chip. The fit puts a column of numbers in each field."""

    rows: Any
    columns: Any
    rotation: Any  # its work, over that of the narrowest
    splits: Any
    k_tiles: Any  # of one warp, for one tile of C
    crowd: Any  # tiles, or parts of their k, that a multiprocessor has in work at once
    rounds: Any  # how many times it takes on new tiles
    mean_rounds: Any  # that, with a last round counted by how much of the chip it fills
    activations: Any  # in millions of values, as are the weights
    weights: Any


class Tiles(NamedTuple):
    number: float
    rows: float
    experts: float  # that have any rows


def tiles_of(plan: Plan, call: Call) -> Tiles:
    """The host never sees the routing, so for experts these are what random routing would give."""
    across = cdiv(call.n, plan.columns)
    if not call.experts:
        return Tiles(across * cdiv(call.m, plan.rows), plan.rows, 1)
    experts = call.experts * (1 - (1 - 1 / call.experts) ** call.m)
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
    sizes = tiles.rows, plan.columns, rotation, plan.splits, k_tiles, resident * warps_along_k
    values = call.m * call.k / 1e6, tiles.experts * call.n * call.k / 1e6
    return Work(*sizes, -(-rounds // 1), rounds, *values)


class Costs(NamedTuple):
    """In microseconds, or shares. `python -m bench.costs` fits them to times of every plan."""

    launch: Any
    prepare: Any  # for a million activations
    stream: Any  # for a million weights, from memory
    k_tile: Any  # the least that a k-tile takes
    column: Any  # in a k-tile, for decoding 100 columns
    row: Any  # in a k-tile, for bringing or rounding 100 rows
    product: Any  # in a k-tile, for multiplying 10,000 outputs
    tile: Any  # for starting and storing a tile
    store: Any  # for 10,000 outputs of it
    exchange: Any  # for sending 10,000 sums to another block
    idle: Any  # the share of an idle multiprocessor's time that the others gain, as power
    rotate: Any  # in a k-tile, for rotating 100 rows
    matrix: Any  # for making a rotation's matrix ready

    def of(self, work: Work) -> Any:
        outputs = work.rows * work.columns / 1e4
        row = self.row + self.rotate * work.rotation
        software = (self.column * work.columns + row * work.rows) / 100
        k_tile = _longer(self.k_tile, work.crowd * _longer(software, self.product * outputs))
        rounds = work.rounds - self.idle * (work.rounds - work.mean_rounds)
        loop = _longer(rounds * work.k_tiles * k_tile, self.stream * work.weights)
        ends = self.tile + (self.store + self.exchange * (1 - 1 / work.splits)) * outputs
        start = self.launch + self.matrix * work.rotation + self.prepare * work.activations
        return start + loop + work.rounds * ends


def _longer(x: Any, y: Any) -> Any:
    """The time of two things that overlap, but not perfectly."""
    return (x**4 + y**4) ** 0.25


# Those for experts and for rotating are of an H200, and the rest of an H100.
COSTS = {
    "grouped": Costs(11.4, 2.37, 0.137, 0.406, 0.204, 0.489, 0, 0, 0, 9.91, 0.847, 0, 1),
    "warp_split_experts": Costs(4.92, 0, 0.199, 2.12, 0.23, 0, 0.436, 0.21, 12.8, 0, 0.48, 1, 0.7),
    "warp_split": Costs(5.36, 0.61, 0.296, 1.78, 0.26, 0.17, 2.03, 0, 2.72, 0.3, 0.173, 1, 0.7),
    "warpgroup": Costs(4.64, 0.2, 0.3, 0.53, 0.255, 0.48, 0.51, 0.93, 0.79, 1.31, 0.13, 0.6, 0.7),
    "pipelined_bf16": Costs(
        7.72, 1.42, 0.221, 0, 0.275, 0.21, 0.307, 0.8, 0.15, 2.69, 0.14, 0, 1.2
    ),
    "pipelined_fp8": Costs(9.04, 1.05, 0.177, 0, 0.248, 0.107, 0.2, 0.58, 0.4, 2.66, 0.117, 0, 0),
    "pipelined_transposed": Costs(6, 0, 0.221, 0, 0.4, 0.21, 0.307, 0.8, 0.15, 2.69, 0.14, 0, 0),
}


def kind_of(plan: Plan, call: Call) -> str:
    """Which constants apply. A layer's other launches are counted in with its two products."""
    return "grouped" if call.experts and plan.kernel == "pipelined_bf16" else plan.kernel


def cost_of(plan: Plan, call: Call, units: int) -> float:
    return COSTS[kind_of(plan, call)].of(work_of(plan, call, units))
