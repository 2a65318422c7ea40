"""The launch of the skinny kernel."""

from typing import NamedTuple

from ..call import Call
from ..plan import Launch, Plan, Scalar, cdiv, kernel
from ..sources import constants
from .launches import FRAG_M, FRAG_N, K_TILE, Operands, tile_macros
from .trial import TRIAL

(MOST_PAIRS,) = constants("hopper/csrc/skinny_experts.cu", "MOST_PAIRS")
(_QUARTER_UNITS,) = constants("hopper/csrc/own_activations.cuh", "QUARTER_UNITS")
_SLOT_BYTES = 4 * _QUARTER_UNITS * 16  # for one fragment of A
_FEWEST_SLOTS = 2
# Of a multiprocessor's 228 KiB, so much may hold A. The rest has the sums, and the loads in flight.
_ROOM = 144 << 10


class Share(NamedTuple):
    """What one block has."""

    frags: int
    steps: int  # of a warp, for one tile
    rows: int  # that it rounds
    slots: int  # of a warp
    keeps_a: bool  # from one tile to the next


def share_of(call: Call, plan: Plan, units: int, groups: int) -> Share:
    """Each of the `groups` has rows of its own, and all of the columns."""
    warps, _, blocks = map(int, plan.options)
    frags = cdiv(call.n // FRAG_N, max(units * blocks // groups, 1))
    steps = cdiv(call.k, K_TILE * warps)
    rows = 1 << (min(cdiv(call.m, groups), plan.rows) - 1).bit_length()
    rows = rows if plan.rows == FRAG_M else plan.rows
    passes = cdiv(steps * rows, plan.rows)
    room = _ROOM // (blocks * _slot_bytes(plan))
    is_reused = call.experts or frags * FRAG_N > plan.columns
    slots = max(passes if passes <= room and is_reused else 0, _FEWEST_SLOTS)
    return Share(frags, steps, rows, slots, passes <= slots)


def _slot_bytes(plan: Plan) -> int:
    """For a slot of each warp."""
    return int(plan.options[0]) * plan.rows // FRAG_M * _SLOT_BYTES


def dense(x: Operands, plan: Plan, units: int) -> Launch:
    down = cdiv(x.call.m, plan.rows)
    share = share_of(x.call._replace(m=min(x.call.m, plan.rows) * down), plan, units, down)
    grid = cdiv(x.call.n // FRAG_N, share.frags), down, 1
    return _launch(x, plan, grid, (share.frags,), share.slots)


def of_experts(
    x: Operands, plan: Plan, units: int, scheduler: tuple[Scalar, ...], **macros: int | str
) -> Launch:
    """There are slots for two rows of each expert. With more, a block may round them again."""
    slots = share_of(x.call, plan, units, cdiv(x.call.m, 2)).slots
    blocks = max(units * int(plan.options[2]), x.call.m)  # at least one for each group
    return _launch(x, plan, (blocks, 1, 1), scheduler, slots, **macros)


def _launch(
    x: Operands,
    plan: Plan,
    grid: tuple[int, int, int],
    scheduler: tuple[Scalar, ...],
    slots: int,
    **macros: int | str,
) -> Launch:
    warps, resident, _ = plan.options
    macros |= {"WARPS": warps, "RESIDENT": resident, **tile_macros(x.call, plan)}
    macros |= {name: TRIAL[name] for name in ("BEFORE", "AHEAD", "LATE", "EVICT", "BULK")}
    return Launch(
        kernel(f"hopper/csrc/{plan.kernel}.cu", "skinny", **macros),
        grid,
        (x.problem, x.prologue, x.epilogue, scheduler, slots),
        shared_bytes=slots * _slot_bytes(plan),
    )
