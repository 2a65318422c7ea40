"""A plan's time on an H100 with cold caches, as a formula. It serves only to rank plans."""

import csv
from typing import Any, NamedTuple

from ..call import FUSED_ROTATIONS, Call
from ..plan import Plan, cdiv
from ..sources import text_of
from .launches import K_TILE, is_paired

# The share of the multiprocessors that clusters of each size can fill, as a cluster must lie
# within one of the chip's groups of up to 18. It is no question to the driver, so that all GPUs of
# one kind choose the same plans and give the same bits.
_USABLE = {1: 1, 2: 1, 3: 0.89, 4: 0.91, 5: 0.84, 6: 0.78, 7: 0.8, 8: 0.85}
# Microseconds that a kind of plan must gain to be chosen. A second launch costs the caller's thread
# 4, and the first copies by TMA are slower on an idle chip than the fit has them on average.
_HANDICAPS = dict.fromkeys(("pipelined_bf16", "pipelined_fp8"), 1.75)
_HANDICAPS |= {"pipelined_each": 0.25, "pipelined_all": 0.25, "pipelined_all_low": 0.6}
_TALLEST_LOW = 64  # rows of a tile; two kernels behave differently on taller ones
_UNEVEN = 1.25  # the rows of a busy expert over the mean


class Work(NamedTuple):
    """What a plan asks of the chip. The fit puts a column of numbers in each field."""

    rows: Any
    columns: Any
    rounding: Any  # 1 if A is rounded
    rotation: Any  # 1 if A is rotated
    wide_rotation: Any  # its work over that of the narrowest, or 0 for that
    splits: Any
    paired: Any  # 1 if two splits send their sums while they still multiply
    k_tiles: Any  # of one warp, for one tile of C
    crowd: Any  # tiles, or parts of their k, that a multiprocessor has in work at once
    rounds: Any  # how many times it takes on new tiles
    mean_rounds: Any  # that, with a last round counted by how much of the chip it fills
    prepared: Any  # of A or B, beforehand; in millions of values, as are the next three
    later_activations: Any  # as if spare warps on every multiprocessor had as many
    awaited_activations: Any  # that, as if every round had to wait for as many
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
    span = call.rotation.width // FUSED_ROTATIONS[0] if call.rotation else 0
    prologue = call.activations == "mxfp4", span > 0, span**2 * (span > 1)
    sizes = tiles.rows, plan.columns, *prologue, plan.splits, is_paired(call, plan), k_tiles
    prepared = (call.n if plan.kernel == "predecoded" else call.m) * call.k / 1e6
    later = awaited = 0.0
    if plan.kernel == "pipelined_all":
        prepared, later = prepared / k_tiles, prepared * units / min(blocks, usable)
        awaited = later * (max(rounds, 1) if plan.splits > 1 else 1)  # the first round needs all
    values = prepared, later, awaited, tiles.experts * call.n * call.k / 1e6
    return Work(*sizes, resident * warps_along_k, -(-rounds // 1), rounds, *values)


class Costs(NamedTuple):
    """In microseconds, or shares. `python -m bench.costs` fits those in costs.csv."""

    launch: Any
    prepare: Any  # for a million values
    stream: Any  # for a million weights, from memory
    k_tile: Any  # the least that a k-tile takes
    column: Any  # in a k-tile, for decoding 100 columns
    row: Any  # in a k-tile, for bringing 100 rows
    product: Any  # in a k-tile, for multiplying 10,000 outputs
    tile: Any  # for starting and storing a tile
    store: Any  # for 10,000 outputs of it
    exchange: Any  # for sending 10,000 sums to another block
    overlap: Any  # what a pair saves of that
    idle: Any  # the share of an idle multiprocessor's time that the others gain, as power
    rotate: Any  # in a k-tile, for rotating 100 rows
    matrix: Any  # for making a rotation's matrix ready
    wide_rotate: Any  # those two again, for each unit of a wide rotation's work
    wide_matrix: Any
    round: Any  # in a k-tile, for rounding 100 rows
    meanwhile: Any  # for a million later activations, and as much again to round them
    supply: Any  # the least that a million awaited activations take

    def of(self, work: Work) -> Any:
        outputs = work.rows * work.columns / 1e4
        row = self.row + self.round * work.rounding + self.rotate * work.rotation
        row = row + self.wide_rotate * work.wide_rotation
        software = (self.column * work.columns + row * work.rows) / 100
        k_tile = _longer(self.k_tile, work.crowd * _longer(software, self.product * outputs))
        rounds = work.rounds - self.idle * (work.rounds - work.mean_rounds)
        loop = _longer(rounds * work.k_tiles * k_tile, self.stream * work.weights)
        loop = _longer(loop, self.supply * work.awaited_activations * (1 + work.rotation / 2))
        exchange = (self.exchange - self.overlap * work.paired) * (1 - 1 / work.splits)
        ends = self.tile + (self.store + exchange) * outputs
        matrix = self.matrix * work.rotation + self.wide_matrix * work.wide_rotation
        start = self.launch + matrix + self.prepare * work.prepared
        later = self.meanwhile * work.later_activations * (1 + work.rounding)
        return start + loop + later + work.rounds * ends


def _longer(x: Any, y: Any) -> Any:
    """The time of two things that overlap, but not perfectly."""
    return (x**4 + y**4) ** 0.25


COSTS = {
    row["kind"]: Costs(*(float(row[name]) for name in Costs._fields))
    for row in csv.DictReader(text_of("hopper/costs.csv").splitlines())
}
# The fit times pairs of products. In a model's long chain, this kernel loses its lead in streaming.
COSTS["warpgroup"] = COSTS["warpgroup"]._replace(stream=COSTS["warpgroup"].stream * 1.28)


def kind_of(plan: Plan, call: Call) -> str:
    """Which constants apply. A layer's other launches are counted in with its two products."""
    if plan.kernel == "pipelined_all" and plan.rows <= _TALLEST_LOW:
        return "pipelined_all_low"
    if plan.kernel == "warpgroup" and plan.rows > _TALLEST_LOW:
        return "warpgroup_tall"
    return "grouped" if call.experts and plan.kernel == "pipelined_bf16" else plan.kernel


def cost_of(plan: Plan, call: Call, units: int) -> float:
    kind = kind_of(plan, call)
    return COSTS[kind].of(work_of(plan, call, units)) + _HANDICAPS.get(kind, 0)
