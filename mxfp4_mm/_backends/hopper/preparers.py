"""Who prepares A for the pipelined kernel, as csrc/preparers.cuh has it."""

from typing import NamedTuple

import torch

from ..call import Call
from ..plan import Address, Operands, Plan, Scalar, Scratch, cdiv
from ..sources import constants
from .launches import FRAG_N, divided

_CHUNK_ROWS, _CHUNK_K_TILES = constants("hopper/csrc/chunks.cuh", "CHUNK_ROWS", "CHUNK_K_TILES")
(_STRIP,) = constants("hopper/csrc/schedulers.cuh", "STRIP")
(_LINE_BYTES,) = constants("hopper/csrc/tma.cuh", "LINE_BYTES")
(_PASSES,) = constants("hopper/csrc/prepare.cuh", "K_TILE_JOBS")  # as chunks.cuh asserts
COUNTER_WORDS = 3 * _LINE_BYTES // torch.int32.itemsize  # a line for each of AllBlocks::Counters
_SPARE_WARPS = 2
_LOWEST_WITH_SPARE = 80  # rows of a tile; a lower one leaves its schedulers no time to spare
_LEAD = 2  # places that the head covers, until the spare warps have their first chunks done
# Outputs of a tile, times k-tiles, that a block multiplies while its spare warps prepare a chunk.
_WORK_PER_CHUNK = {"mxfp4": 56_000, "bf16": 40_000}


class Preparers(NamedTuple):
    name: str = "EarlierLaunch"
    argument: tuple[Scalar, ...] = ()


class Chunks(NamedTuple):
    """The struct of that name in chunks.cuh, which defines its terms."""

    band_rows: int
    band_places: int
    places: int
    total: int


class Head(NamedTuple):
    """What the blocks prepare before they start to multiply."""

    places: int
    chunks: int


def each_block(x: Operands) -> Preparers:
    return Preparers("EachBlock", (x.rotation,))


def all_blocks(
    x: Operands, plan: Plan, units: int, operand: Address, scratch: Scratch
) -> Preparers:
    chunks, head = chunks_and_head(x.call, plan, units)
    spare = _SPARE_WARPS * has_spare_warps(x.call, plan)
    undone = scratch.take(chunks.places * torch.int32.itemsize) if spare else None
    # Each warp of a block gets at least one pass.
    share = max(cdiv(head.chunks, _blocks(x.call, plan, units)), plan.columns // FRAG_N // _PASSES)
    sizes = *chunks, *head, cdiv(head.chunks, share), share
    argument = operand, Address("counters"), undone, *sizes, x.rotation
    return Preparers(f"AllBlocks<{spare}>", argument)


def chunks_and_head(call: Call, plan: Plan, units: int) -> tuple[Chunks, Head]:
    """Beyond its lead, the head has as much as the spare warps would fall behind by."""
    (k_tiles, splits), across = divided(call, plan), cdiv(call.n, plan.columns)
    down, band_places = cdiv(call.m, _CHUNK_ROWS), cdiv(k_tiles, _CHUNK_K_TILES)
    band_rows = cdiv(units, _STRIP * across * splits) * _STRIP * plan.rows
    places, total = cdiv(call.m, band_rows) * band_places, down * splits * band_places
    chunks = Chunks(band_rows, band_places, places, total)
    if has_spare_warps(call, plan):
        per_place = min(band_rows // _CHUNK_ROWS, down) * splits
        per_tile = plan.rows * plan.columns * k_tiles / _WORK_PER_CHUNK[call.activations]
        in_first_round = per_place * band_places - per_tile * _blocks(call, plan, units)
        in_all = total - per_tile * _tiles(call, plan)
        own = _LEAD + int(max(in_first_round, in_all, 0) / per_place)
        if own <= max(call.m // band_rows, 1) * band_places:  # a last, lower band has fewer chunks
            return chunks, Head(own, own * per_place)
    return chunks, Head(places, total)


def has_spare_warps(call: Call, plan: Plan) -> bool:
    return plan.rows >= _LOWEST_WITH_SPARE and not call.rotation


def _tiles(call: Call, plan: Plan) -> int:
    return cdiv(call.m, plan.rows) * cdiv(call.n, plan.columns) * divided(call, plan)[1]


def _blocks(call: Call, plan: Plan, units: int) -> int:
    """That run at once."""
    return min(_tiles(call, plan), units)
