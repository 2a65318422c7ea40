"""Who prepares A for the pipelined kernel, as csrc/preparers.cuh has it."""

from typing import NamedTuple

from ..call import Call
from ..plan import Address, Operands, Plan, Scalar, cdiv
from ..sources import constants
from .launches import divided, divisors
from .tiling import tiling_of

(_BATCH_ROWS,) = constants("hopper/csrc/chunks.cuh", "BATCH_ROWS")
_HEAD_ROWS = 384  # times k-tiles, which a block can prepare before the first chunks come
_K_TILES_PER_HEAD_TILE = 4  # so that a short k is not mostly prepared many times over


class Preparers(NamedTuple):
    name: str = "EarlierLaunch"
    argument: tuple[Scalar, ...] = ()
    has_source: bool = False  # whether TMA copies from A as well as from scratch


class Chunks(NamedTuple):
    """The struct of that name in chunks.cuh, which defines its terms, and the number of lists."""

    rows: int
    total: int
    places: int
    head: int
    whole_places: int
    divisors: tuple[int, ...]
    lists: int


def each_block(x: Operands) -> Preparers:
    return Preparers("EachBlock", (x.rotation,))


def all_blocks(x: Operands, plan: Plan, units: int, operand: Address) -> Preparers:
    chunks = _chunks(x.call, plan, units)
    sizes = chunks.rows, chunks.total, chunks.places, chunks.head, chunks.whole_places
    argument = operand, Address("counters"), *sizes, *chunks.divisors, chunks.lists, x.rotation
    name = f"AllBlocks<{_most_batches(x.call, plan)}, {_longest_head(x.call, plan)}>"
    return Preparers(name, argument, has_source=True)


def places(call: Call, plan: Plan, units: int) -> int:
    return _chunks(call, plan, units).places


def _chunks(call: Call, plan: Plan, units: int) -> Chunks:
    """Every block's first tile lies in the first band."""
    (k_tiles, splits), tiling = divided(call, plan), tiling_of(call, plan, units)
    blocks, band_rows = tiling.blocks * splits, tiling.band * plan.rows
    head = min(_longest_head(call, plan), cdiv(k_tiles, _K_TILES_PER_HEAD_TILE))
    used = tiling.from_scratch(k_tiles, head)
    # Large chunks come faster, but start later. They pay if one place keeps most blocks busy.
    is_narrow = 2 * min(band_rows, call.m) * splits > blocks * _BATCH_ROWS
    rows = _BATCH_ROWS * (_most_batches(call, plan) if is_narrow else 1)
    band_rows = cdiv(band_rows, rows) * rows
    down, last_down = band_rows // rows, cdiv(call.m % band_rows or 1, rows)
    total = cdiv(call.m, rows) * splits * used
    return Chunks(
        rows=rows,
        total=total,
        places=cdiv(call.m, band_rows) * used,
        head=head,
        whole_places=call.m // band_rows * k_tiles,
        divisors=divisors(band_rows, down * splits * k_tiles, splits, down, last_down),
        lists=min(total, blocks, units),
    )


def _most_batches(call: Call, plan: Plan) -> int:
    """A low tile has too few rows for a second. Wide tiles and rotations leave no registers."""
    return 2 if plan.rows > 2 * _BATCH_ROWS and plan.columns <= 128 and not call.rotation else 1


def _longest_head(call: Call, plan: Plan) -> int:
    """A low tile waits for its weights in any case, and rotating takes too long to repeat."""
    return 1 if plan.rows <= 2 * _BATCH_ROWS or call.rotation else _HEAD_ROWS // plan.rows
