"""The launches that each of gfx950's kernels makes of a call."""

from collections.abc import Callable

import torch

from ..call import Call
from ..plan import Address, Launch, Operands, Plan, Schedule, cdiv
from ..sources import constants
from . import mixtures, tiled
from .launches import DIES, K_TILE, PAIR_N, QUANTISERS, WAVE, kernel_of

_COUNTER_WORDS, _SLOT_WORDS = constants("cdna4/csrc/split_k.cuh", "COUNTER_WORDS", "SLOT_WORDS")
_A_TILE_ROWS, _A_TILE_K, _A_TILE_BYTES, _A_TILES_AT_ONCE = constants(
    "cdna4/csrc/large.hip", "A_TILE_ROWS", "A_TILE_K", "A_TILE_BYTES", "A_TILES_AT_ONCE"
)


def schedule(call: Call, plan: Plan, units: int, a: Address, c: Address) -> Schedule:
    return _SCHEDULES[plan.kernel](Operands(call, a, c), plan)


def split_k_tiles(call: Call, plan: Plan) -> tuple[int, int]:
    """Across and down. Idle workgroups pad a row, so that those which share B share a die."""
    down = cdiv(call.m, plan.rows)
    unit = DIES if down > 1 else 1
    return cdiv(call.n, plan.columns * unit) * unit, down


def _epilogues(call: Call) -> dict[str, Address]:
    """A kernel's last template arguments, each with its argument."""
    return {"AddBias": Address("bias")} if call.bias else {}


def _instance(template: str, *arguments: object) -> str:
    return f"{template}<{', '.join(map(str, arguments))}>"


def _split_k(x: Operands, plan: Plan) -> Schedule:
    call, reduction = x.call, plan.options[-1]
    body, epilogues = _instance("SplitK", plan.rows, *plan.options), _epilogues(call)
    function = _instance("split_k", body, *epilogues)
    k_tiles = 2 * cdiv(call.k, 2 * K_TILE * plan.splits)  # a split is whole scale tiles
    splits, pairs = cdiv(call.k, K_TILE * k_tiles), plan.columns // PAIR_N
    slots = 0 if reduction == "Unsplit" else cdiv(call.m, plan.rows) * cdiv(call.n, PAIR_N)
    sizes = call.a_pitch, call.m, call.n, call.k, pairs, k_tiles, splits
    first, last = Address("counters"), ()
    if call.rotation:
        function = _instance("rotated_split_k", body, plan.rows, plan.options[0], *epilogues)
        first, last = Address("rotation"), (first,)  # type: ignore[assignment]
    launch = Launch(
        kernel_of(call, "split_k", function),
        (*split_k_tiles(call, plan), splits),
        (x.a, *x.weights, first, *sizes, Address("scratch"), x.c, *last, *epilogues.values()),
        threads=(QUANTISERS + pairs) * WAVE,
    )
    if reduction == "Polled":
        return Schedule([launch], 0, slots * _SLOT_WORDS)
    partial_sums = slots * splits * plan.rows * PAIR_N * torch.float32.itemsize
    return Schedule([launch], partial_sums, slots * _COUNTER_WORDS)


def _medium(x: Operands, plan: Plan) -> Schedule:
    call, pairs, epilogues = x.call, plan.columns // PAIR_N, _epilogues(x.call)
    sizes = call.a_pitch, call.m, call.n, call.k, pairs
    launch = Launch(
        kernel_of(call, "medium", _instance("medium", *epilogues), TILE_ROWS=plan.rows),
        (*split_k_tiles(call, plan), 1),
        (x.a, *x.weights, x.rotation, *sizes, x.c, *epilogues.values()),
        threads=(QUANTISERS + pairs) * WAVE,
    )
    return Schedule([launch])


def _large(x: Operands, plan: Plan) -> Schedule:
    call, quantised = x.call, Address("scratch")
    across, down = cdiv(call.k, _A_TILE_K), cdiv(call.m, _A_TILE_ROWS)
    prologue = Launch(
        kernel_of(call, "large", "quantise_a"),
        (cdiv(across, _A_TILES_AT_ONCE), down, 1),
        (x.a, quantised, x.rotation, call.a_pitch, call.m, call.k),
        threads=QUANTISERS * WAVE,
    )
    epilogues = _epilogues(call)
    function = _instance("multiply_large", _instance("Large", plan.rows, plan.columns), *epilogues)
    tiles = cdiv(call.m, plan.rows) * cdiv(call.n, plan.columns)
    product = Launch(
        kernel_of(call._replace(rotation=None), "large", function),
        (cdiv(tiles, DIES) * DIES, 1, 1),
        (quantised, *x.weights, x.c, call.m, call.n, call.k, *epilogues.values()),
        threads=plan.rows // _A_TILE_ROWS * WAVE,
    )
    return Schedule([prologue, product], across * down * _A_TILE_BYTES)


_SCHEDULES: dict[str, Callable[[Operands, Plan], Schedule]] = {
    "split_k": _split_k,
    "medium": _medium,
    "large": _large,
    "tiled": tiled.schedule,
    "grouped": mixtures.schedule,
    "one_row": mixtures.schedule,
}
