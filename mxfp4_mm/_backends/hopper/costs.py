"""A plan's time on an H100 with cold caches, as a formula. It serves only to rank plans."""

from typing import Any, NamedTuple

from ..call import Call
from ..plan import Plan, cdiv
from . import skinny
from .launches import FRAG_N, K_TILE
from .preparation import head_of
from .trial import SAVED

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
    prepared: Any  # the rows of A that a tile prepares for itself
    is_rounded: Any
    rotation: Any  # its work, over that of the narrowest
    splits: Any
    k_tiles: Any  # of one warp, for one tile of C
    crowd: Any  # tiles, or parts of their k, that a multiprocessor has in work at once
    rounds: Any  # how many times it takes on new tiles
    mean_rounds: Any  # that, with a last round counted by how much of the chip it fills
    activations: Any  # that a launch of their own prepares; in millions, as are the weights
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
    tiles = tiles_of(plan, call)
    rotation = (call.rotation.width / _NARROWEST_ROTATION) ** 2 if call.rotation else 0
    values = call.m * call.k / 1e6, tiles.experts * call.n * call.k / 1e6
    mode = call.activations == "mxfp4", rotation, plan.splits
    if plan.kernel.startswith("skinny"):
        groups = round(tiles.experts) if call.experts else cdiv(call.m, plan.rows)
        share, (warps, _, blocks) = skinny.share_of(call, plan, units, groups), plan.options
        rounds = cdiv(share.frags * FRAG_N, plan.columns)
        sizes = plan.rows, share.frags * FRAG_N / rounds, share.rows / rounds**share.keeps_a
        blocks = min(int(blocks), cdiv(groups * cdiv(call.n, share.frags * FRAG_N), units))
        k_tiles = (share.steps + call.k / K_TILE / int(warps)) / 2  # idle warps speed the others
        return Work(*sizes, *mode, k_tiles, int(warps) * blocks, rounds, rounds, *values)

    k_tiles = cdiv(call.k, K_TILE * plan.splits)
    warps_along_k, most_resident = 1, 2 if plan.columns == 64 else 1
    if plan.kernel.startswith("warp_split"):  # a warp takes half a k-tile at a time
        warps_along_k = int(plan.options[0])
        k_tiles = cdiv(2 * call.k, K_TILE * warps_along_k) / 2
        most_resident = int(plan.options[1]) if call.experts else 256 // (plan.rows * warps_along_k)
    elif plan.options:
        most_resident = int(plan.options[0])
    usable, blocks = int(units * _USABLE[plan.splits]) or 1, tiles.number * plan.splits
    resident, prepared = min(-(-blocks // usable), most_resident), tiles.rows
    if plan.kernel.startswith("pipelined"):  # starting early, it fills the first that are free
        resident, prepared = most_resident, prepared * (plan.kernel == "pipelined_fused")
        head = head_of(call, plan, units)
        values = head.rows * head.places / head.of_places * call.k / 1e6, values[1]
    rounds = blocks / (usable * resident)
    sizes = tiles.rows, plan.columns, prepared, *mode, k_tiles, resident * warps_along_k
    return Work(*sizes, -(-rounds // 1), rounds, *values)


class Costs(NamedTuple):
    """In microseconds, or shares. `python -m bench.costs` fits them to times of every plan."""

    launch: Any
    prepare: Any  # for a million activations
    stream: Any  # for a million weights, from memory
    k_tile: Any  # the least that a k-tile takes
    column: Any  # in a k-tile, for decoding 100 columns
    row: Any  # in a k-tile, for bringing 100 rows
    copy: Any  # in a k-tile, for preparing them
    round: Any  # more, for rounding them
    rotate: Any  # more, for rotating them
    stage: Any  # for making a rotation's matrix ready
    product: Any  # in a k-tile, for multiplying 10,000 outputs
    tile: Any  # for starting and storing a tile
    store: Any  # for 10,000 outputs of it
    exchange: Any  # for sending 10,000 sums to another block
    idle: Any  # the share of an idle multiprocessor's time that the others gain, as power

    def of(self, work: Work) -> Any:
        outputs = work.rows * work.columns / 1e4
        prepare = self.copy + self.round * work.is_rounded + self.rotate * work.rotation
        software = self.column * work.columns + self.row * work.rows + prepare * work.prepared
        k_tile = _longer(self.k_tile, work.crowd * _longer(software / 100, self.product * outputs))
        rounds = work.rounds - self.idle * (work.rounds - work.mean_rounds)
        loop = _longer(rounds * work.k_tiles * k_tile, self.stream * work.weights)
        ends = self.tile + (self.store + self.exchange * (1 - 1 / work.splits)) * outputs
        start = self.launch + self.stage * work.rotation + self.prepare * work.activations
        return start + loop + work.rounds * ends


def _longer(x: Any, y: Any) -> Any:
    """The time of two things that overlap, but not perfectly."""
    return (x**4 + y**4) ** 0.25


COSTS = {
    "grouped": Costs(9, 1.42, 0.17, 0, 0.24, 0.21, 0, 0, 0, 0.3, 0.307, 0.8, 0.15, 2.69, 0.14),
    "warp_split_experts": Costs(4.5, 0.61, 0.2, 1.78, 0.26, 0.17, 0, 0, 0.3, 0.5, 2.03, 0, 2.72, 0.3, 0.173),
    "skinny_experts": Costs(4.5, 0, 0.19, 0.7, 0.18, 0.05, 0.05, 0.2, 0.2, 0.5, 0, 0.2, 0, 0, 0),
    "skinny": Costs(5, 0, 0.25, 0.7, 0.18, 0.05, 0.15, 0.2, 0.2, 0.5, 0, 0.2, 0, 0, 0),
    "warp_split": Costs(5.36, 0.61, 0.296, 1.78, 0.26, 0.17, 0, 0, 0.3, 0.5, 2.03, 0, 2.72, 0.3, 0.173),
    "warpgroup": Costs(4.64, 0.2, 0.3, 0.53, 0.255, 0.48, 0, 0, 0.2, 0.5, 0.51, 0.93, 0.79, 1.31, 0.13),
    "pipelined_fused": Costs(5.7, 0, 0.23, 0, 0.275, 0.21, 0.1, 0.2, 0.2, 0.5, 0.307, 0.8, 0.15, 2.69, 0.14),
    "pipelined_bf16": Costs(7.72, 1.42, 0.221, 0, 0.275, 0.21, 0, 0, 0, 0.3, 0.307, 0.8, 0.15, 2.69, 0.14),
    "pipelined_fp8": Costs(9.04, 1.05, 0.177, 0, 0.248, 0.107, 0, 0, 0, 0, 0.2, 0.58, 0.4, 2.66, 0.117),
    "pipelined_transposed": Costs(6, 0, 0.221, 0, 0.4, 0.21, 0, 0, 0, 0, 0.307, 0.8, 0.15, 2.69, 0.14),
}
COSTS |= {kind: Costs(*values) for kind, values in SAVED.get("costs", {}).items()}


def kind_of(plan: Plan, call: Call) -> str:
    """Which constants apply. A layer's other launches are counted in with its two products."""
    return "grouped" if call.experts and plan.kernel == "pipelined_bf16" else plan.kernel


def cost_of(plan: Plan, call: Call, units: int) -> float:
    return COSTS[kind_of(plan, call)].of(work_of(plan, call, units))
