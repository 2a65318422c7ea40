"""A plan's time on an H100 with cold caches, as a formula. It serves only to rank plans."""

from typing import Any, NamedTuple

from .plans import Pipelined, Plan, SplitK, Warpgroup

# The share of the multiprocessors that clusters of each size can fill, as a cluster must lie
# within one of the chip's groups of up to 18. It is no question to the driver, so that all GPUs of
# one kind choose the same plans and give the same bits.
_USABLE = {1: 1, 2: 1, 3: 0.89, 4: 0.91, 5: 0.84, 6: 0.78, 7: 0.8, 8: 0.85}
MOST_SPLITS = max(_USABLE)  # the largest cluster that every Hopper allows


class Work(NamedTuple):
    """What a plan asks of the chip. The fit puts a column of numbers in each field."""

    rows: Any
    columns: Any
    splits: Any
    steps: Any  # of one warp, for one piece of C
    crowd: Any  # pieces, or parts of their k, that a multiprocessor has in work at once
    rounds: Any  # how many times it takes on new pieces
    mean_rounds: Any  # that, with a last round counted by how much of the chip it fills
    activations: Any  # in millions of values, as are the weights
    weights: Any


def work_of(plan: Plan, m: int, n: int, k: int, units: int) -> Work:
    blocks = -(-m // plan.rows) * -(-n // plan.columns) * plan.cluster
    usable = int(units * _USABLE[plan.cluster]) or 1
    resident = min(-(-blocks // usable), plan.most_resident)
    rounds = blocks / (usable * resident)
    sizes = plan.rows, plan.columns, plan.cluster, plan.steps_of_warp(k), resident * plan.ways
    return Work(*sizes, -(-rounds // 1), rounds, m * k / 1e6, n * k / 1e6)


class Costs(NamedTuple):
    """In microseconds, or shares. `python -m bench.costs` fits them to times of every plan."""

    launch: Any
    prepare: Any  # for a million activations
    stream: Any  # for a million weights, from memory
    step: Any  # the least that a step takes
    column: Any  # in a step, for decoding 100 columns
    row: Any  # in a step, for bringing or rounding 100 rows
    product: Any  # in a step, for multiplying 10,000 outputs
    piece: Any  # for starting and storing a piece
    store: Any  # for 10,000 outputs of it
    exchange: Any  # for sending 10,000 sums to another block
    idle: Any  # the share of an idle multiprocessor's time that the others gain, as power

    def of(self, work: Work) -> Any:
        outputs = work.rows * work.columns / 1e4
        software = (self.column * work.columns + self.row * work.rows) / 100
        step = _longer(self.step, work.crowd * _longer(software, self.product * outputs))
        rounds = work.rounds - self.idle * (work.rounds - work.mean_rounds)
        loop = _longer(rounds * work.steps * step, self.stream * work.weights)
        ends = self.piece + (self.store + self.exchange * (1 - 1 / work.splits)) * outputs
        return self.launch + self.prepare * work.activations + loop + work.rounds * ends


def _longer(x: Any, y: Any) -> Any:
    """The time of two things that overlap, but not perfectly."""
    return (x**4 + y**4) ** 0.25


_COSTS = {
    (SplitK, "ROUNDED"): Costs(5.36, 0.61, 0.296, 1.78, 0.26, 0.17, 2.03, 0, 2.72, 0.3, 0.173),
    (Warpgroup, "ROUNDED"): Costs(4.64, 0.2, 0.3, 0.53, 0.255, 0.48, 0.51, 0.93, 0.79, 1.31, 0.13),
    (Pipelined, "ROUNDED"): Costs(7.72, 1.42, 0.221, 0, 0.275, 0.21, 0.307, 0.8, 0.15, 2.69, 0.14),
    (Pipelined, "NARROWED"): Costs(9.04, 1.05, 0.177, 0, 0.248, 0.107, 0.2, 0.58, 0.4, 2.66, 0.117),
}


def cost_of(plan: Plan, m: int, n: int, k: int, units: int) -> float:
    """Leaving A unrounded saves too little to change which plan is the fastest."""
    mode = "ROUNDED" if plan.mode == "UNROUNDED" else plan.mode
    return _COSTS[type(plan), mode].of(work_of(plan, max(m, 1), n, k, units))
