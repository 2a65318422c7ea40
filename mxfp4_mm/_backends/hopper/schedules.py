"""The launches that each of Hopper's plans makes of a call."""

from collections.abc import Callable

import torch

from ..call import Call
from ..plan import Address, Launch, Plan, Schedule, Scratch, cdiv
from . import mixtures, pipelined, preparation, skinny
from .launches import FRAG_N, Operands, divided, kernel_in, tile_macros, warp_split
from .preparation import Preparers


def schedule(call: Call, plan: Plan, units: int, a: Address, c: Address) -> Schedule:
    scratch = Scratch()
    make = (mixtures.LAUNCHES if call.mixture else _LAUNCHES)[plan.kernel]
    return Schedule(make(Operands(call, a, c), plan, units, scratch), scratch.bytes)


def _warp_split(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    return [warp_split(x, plan, cdiv(x.call.m, plan.rows))]


def _skinny(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    return [skinny.dense(x, plan, units)]


def _warpgroup(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    call, (k_tiles, splits) = x.call, divided(x.call, plan)
    inboxes = cdiv(plan.columns // FRAG_N, splits) * (splits - 1)
    launch = Launch(
        kernel_in("warpgroup", **tile_macros(call, plan)),
        (cdiv(call.n, plan.columns), cdiv(call.m, plan.rows), splits),
        (x.problem, x.prologue, x.epilogue, k_tiles),
        shared_bytes=inboxes * plan.rows * FRAG_N * torch.float32.itemsize,
    )
    return [launch]


def _pipelined(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    call, before, operand, row_tiles = x.call, [], x.a, None
    preparers = Preparers()
    if call.experts:
        row_tiles = pipelined.RowTiles(call, plan, scratch)
        arguments = x.problem, Address("offsets"), call.experts, row_tiles.argument
        before.append(Launch(kernel_in("list_tiles"), (min(call.m, units), 1, 1), arguments))
    if not call.transposed:
        operand = scratch.take(call.m * preparation.operand_pitch(call, plan))
        launch, preparers = preparation.for_bf16(x, plan, units, operand, scratch)
        before.append(launch)
    product = pipelined.product(x, plan, units, operand, row_tiles=row_tiles, preparers=preparers)
    return [*before, product]


def _pipelined_fused(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    return [pipelined.product(x, plan, units, x.a, preparers=Preparers("EveryBlock", x.prologue))]


def _pipelined_fp8(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    operand = scratch.take(x.call.m * preparation.operand_pitch(x.call, plan))
    factors = preparation.fp8_factors(x.call, plan, scratch)
    product = pipelined.product(x, plan, units, operand, loop_arguments=factors)
    return [preparation.for_fp8(x, operand, factors, units), product]


_LAUNCHES: dict[str, Callable[[Operands, Plan, int, Scratch], list[Launch]]] = {
    "warp_split": _warp_split,
    "skinny": _skinny,
    "warpgroup": _warpgroup,
    "pipelined_bf16": _pipelined,
    "pipelined_transposed": _pipelined,
    "pipelined_fused": _pipelined_fused,
    "pipelined_fp8": _pipelined_fp8,
}
