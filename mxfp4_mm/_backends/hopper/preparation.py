"""The launches that prepare A for the pipelined kernel, and what they leave to that kernel."""

from typing import NamedTuple

import torch

from ..call import Call
from ..plan import Address, Launch, Plan, Scalar, Scratch, cdiv
from ..sources import constants
from .launches import (
    BF16_BYTES,
    FRAG_N,
    K_TILE,
    WARP,
    Operands,
    divided,
    kernel_in,
    prologue_macros,
    threads_of,
)
from .trial import TRIAL

(_K_TILE_JOBS,) = constants("hopper/csrc/prepare.cuh", "K_TILE_JOBS")
(_MOST_FP8_THREADS,) = constants("hopper/csrc/prepare_fp8.cu", "MOST_THREADS")
(_STRIP,) = constants("hopper/csrc/schedulers.cuh", "STRIP")
_CHUNK_ROWS, _CHUNK_K_TILES, _FIRST_COUNT = constants(
    "hopper/csrc/preparers.cuh", "CHUNK_ROWS", "CHUNK_K_TILES", "FIRST_COUNT"
)
_SMALLEST_TILE = 96 * 128  # outputs; a smaller tile takes A faster than spare warps prepare it
_NARROWEST = 1536  # n, for the same reason
_WIDEST_ROTATION = 32  # that fits a spare warp's registers


class Preparers(NamedTuple):
    """One of those in preparers.cuh, and its argument."""

    name: str = "EarlierLaunch"
    argument: tuple[Scalar, ...] = ()


class Head(NamedTuple):
    """The part of A that a launch of its own prepares: the first places along k of a band of rows.

    A place is the width of one chunk, in each split.
    """

    rows: int
    places: int
    of_places: int
    tickets: int  # a chunk each, for the rest of A


def jobs_of(call: Call) -> int:
    """How many threads prepare a row."""
    return cdiv(call.k, K_TILE) * _K_TILE_JOBS


def operand_pitch(call: Call, plan: Plan) -> int:
    """The bytes of a prepared row."""
    return cdiv(call.k, K_TILE) * K_TILE * (1 if plan.kernel == "pipelined_fp8" else BF16_BYTES)


def _has_spare_warps(call: Call, plan: Plan) -> bool:
    fits = not call.rotation or call.rotation.width <= _WIDEST_ROTATION
    is_large = plan.kernel == "pipelined_bf16" and plan.rows * plan.columns >= _SMALLEST_TILE
    return fits and is_large and not call.experts and TRIAL["SPARE"]


def head_of(call: Call, plan: Plan, units: int) -> Head:
    k_tiles, splits = divided(call, plan)
    places = cdiv(k_tiles, _CHUNK_K_TILES)
    own = min(cdiv(TRIAL["HEAD"], plan.rows * plan.columns), places)
    strips = cdiv(units, _STRIP * cdiv(call.n, plan.columns) * splits)  # that are in work at once
    rows = min(strips * _STRIP * plan.rows, call.m)
    tickets = (cdiv(call.m, _CHUNK_ROWS) * places - cdiv(rows, _CHUNK_ROWS) * own) * splits
    if _has_spare_warps(call, plan) and call.n >= _NARROWEST and tickets >= TRIAL["FEWEST"]:
        return Head(rows, own, places, tickets)
    return Head(call.m, places, places, 0)


def for_bf16(
    x: Operands, plan: Plan, units: int, operand: Address, scratch: Scratch
) -> tuple[Launch, Preparers]:
    call, head, (k_tiles, splits) = x.call, head_of(x.call, plan, units), divided(x.call, plan)
    words = (_FIRST_COUNT + cdiv(call.m, plan.rows) * splits * head.of_places) * (head.tickets > 0)
    counts = scratch.take(words * torch.int32.itemsize) if words else None
    own_k_tiles = min(head.places * _CHUNK_K_TILES, k_tiles)
    problem = Operands(call._replace(m=head.rows), x.a, x.c).problem
    launch = Launch(
        kernel_in("prepare", **prologue_macros(call)),
        (cdiv(head.rows * splits * own_k_tiles * _K_TILE_JOBS, threads_of("prepare")), 1, 1),
        (problem, x.prologue, operand, (own_k_tiles, splits, k_tiles, words, counts)),
    )
    if not _has_spare_warps(call, plan):
        return launch, Preparers()
    rest = cdiv(head.rows, _CHUNK_ROWS), head.of_places, head.places, head.tickets
    return launch, Preparers("SpareWarps", (operand, counts, *rest, *x.prologue))


def fp8_factors(call: Call, plan: Plan, scratch: Scratch) -> tuple[Address, Address]:
    """Of the rows of A and of B, with room for a tile that reaches past their end."""
    of_a, of_b = call.m + plan.rows, call.n + plan.columns
    return scratch.take(of_a * torch.float32.itemsize), scratch.take(of_b * torch.float32.itemsize)


def for_fp8(x: Operands, operand: Address, factors: tuple[Address, ...], units: int) -> Launch:
    call, jobs = x.call, jobs_of(x.call)
    # Many rows go faster in small blocks, of which several share a multiprocessor.
    most = threads_of("prepare") if call.m > units else _MOST_FP8_THREADS
    return Launch(
        kernel_in("prepare_fp8", **prologue_macros(call)),
        (cdiv(call.n, 2 * FRAG_N) + call.m, 1, 1),
        (x.problem, x.prologue, operand, factors),
        threads=cdiv(jobs, cdiv(jobs, most) * WARP) * WARP,
    )
