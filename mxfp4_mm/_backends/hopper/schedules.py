"""The launches that each of Hopper's plans makes of a call."""

from collections.abc import Callable

import torch

from ..call import Call
from ..plan import Address, Launch, Operands, Plan, Schedule, Scratch, cdiv
from . import mixtures, pipelined, predecoded, preparers
from .launches import (
    FRAG_N,
    LINE_WORDS,
    divided,
    is_paired,
    kernel_in,
    tile_macros,
    warp_split,
)


def schedule(call: Call, plan: Plan, units: int, a: Address, c: Address) -> Schedule:
    scratch = Scratch()
    make = mixtures.launches if call.mixture else _LAUNCHES[plan.kernel]
    launches = make(Operands(call, a, c), plan, units, scratch)
    return Schedule(launches, scratch.bytes, _counter_words(call, plan, units))


def _counter_words(call: Call, plan: Plan, units: int) -> int:
    """Those of Progress in progress.cuh, in whole lines, so that the next are aligned too."""
    places = {"pipelined_all": preparers.places, "predecoded": predecoded.places}.get(plan.kernel)
    return (1 + cdiv(places(call, plan, units), LINE_WORDS)) * LINE_WORDS if places else 0


def _warp_split(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    return [warp_split(x, plan, cdiv(x.call.m, plan.rows))]


def _warpgroup(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    call, (k_tiles, splits) = x.call, divided(x.call, plan)
    inboxes = cdiv(2 * plan.columns // FRAG_N, splits) * (splits - 1)
    launch = Launch(
        kernel_in("warpgroup", **tile_macros(call, plan), IS_PAIRED=is_paired(call, plan)),
        (cdiv(call.n, plan.columns), cdiv(call.m, plan.rows), splits),
        (x.problem, x.rotation, x.bias, k_tiles),
        shared_bytes=inboxes * plan.rows // 2 * FRAG_N * torch.float32.itemsize,
    )
    return [launch]


def _pipelined_each(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    return [pipelined.product(x, plan, units, None, preparers=preparers.each_block(x))]


def _pipelined_all(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    operand = scratch.take(x.call.m * pipelined.operand_pitch(x.call, plan))
    all_blocks = preparers.all_blocks(x, plan, units, operand)
    return [pipelined.product(x, plan, units, operand, preparers=all_blocks)]


def _pipelined(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    call, before, operand, row_tiles = x.call, [], None, None
    if call.experts:
        row_tiles = pipelined.RowTiles(call, plan, scratch)
        arguments = x.problem, Address("offsets"), call.experts, row_tiles.argument
        before.append(Launch(kernel_in("list_tiles"), (min(call.m, units), 1, 1), arguments))
    if not call.transposed:
        operand = scratch.take(call.m * pipelined.operand_pitch(call, plan))
        before.append(pipelined.prepare(x, operand, units))
    return [*before, pipelined.product(x, plan, units, operand, row_tiles=row_tiles)]


def _pipelined_fp8(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    operand = scratch.take(x.call.m * pipelined.operand_pitch(x.call, plan))
    factors = pipelined.fp8_factors(x.call, plan, scratch)
    product = pipelined.product(x, plan, units, operand, loop_arguments=factors)
    return [pipelined.prepare_fp8(x, operand, factors, units), product]


_LAUNCHES: dict[str, Callable[[Operands, Plan, int, Scratch], list[Launch]]] = {
    "warp_split": _warp_split,
    "warpgroup": _warpgroup,
    "predecoded": predecoded.launches,
    "pipelined_each": _pipelined_each,
    "pipelined_all": _pipelined_all,
    "pipelined_bf16": _pipelined,
    "pipelined_transposed": _pipelined,
    "pipelined_fp8": _pipelined_fp8,
}
