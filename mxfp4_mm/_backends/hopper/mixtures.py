"""The five launches of a layer of experts: route, product, gate, product, combine."""

import torch

from ..plan import Address, Launch, Plan, Scratch, cdiv
from . import pipelined
from .launches import BF16_BYTES, Operands, kernel_in, prologue_macros, threads_of

_TYPES = {
    torch.int32: "int",
    torch.int64: "long long",
    torch.bfloat16: "unsigned short",
    torch.float32: "float",
}


def launches(layer: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    call, mixture, down_plan = layer.call, layer.call.mixture, plan.then
    assert mixture and down_plan
    pairs, tokens, gate = call.m, call.m // mixture.choices, mixture.gate
    down_call = mixture.down._replace(m=pairs)

    # Both products share their tiles, and the memory for their operand and for their result.
    row_tiles = pipelined.RowTiles(call, plan, scratch)
    places, used_rows = (scratch.take(count * torch.int32.itemsize) for count in (pairs, 1))
    pitch = max(pipelined.operand_pitch(it, plan) for it in (call, down_call))
    operand = scratch.take(pairs * pitch)
    result = scratch.take(pairs * max(call.n, down_call.n) * BF16_BYTES)
    up, down = Operands(call, operand, result), Operands(down_call, operand, result, "down_")

    block_tokens = cdiv(tokens, units)
    route = Launch(
        kernel_in(
            "route", **prologue_macros(call), CHOICES=mixture.choices, EXPERTS=call.experts,
            Index=_TYPES[mixture.index_dtype],
        ),
        (cdiv(tokens, block_tokens), 1, 1),
        (
            Operands(call._replace(m=tokens), layer.a, result).problem, up.prologue,
            Address("index"), block_tokens, row_tiles.argument, places, used_rows, operand,
        ),
    )  # fmt: skip
    activate = Launch(
        kernel_in(
            "gate", **prologue_macros(down_call), GATE=gate.function.upper(),
            INTERLEAVED=gate.interleaved,
        ),
        (cdiv(pairs * pipelined.jobs_of(down_call), threads_of("gate")), 1, 1),
        (
            Operands(down_call._replace(padding=down_call.k), result, operand).problem,
            (float(gate.alpha), float(gate.limit), float(gate.offset)), down.prologue, used_rows,
            operand,
        ),
    )  # fmt: skip
    sums = Operands(down_call._replace(m=tokens), result, layer.c)
    combine = Launch(
        kernel_in("combine", CHOICES=mixture.choices, Weight=_TYPES[mixture.weight_dtype]),
        (cdiv(tokens * down_call.n // 8, threads_of("combine")), 1, 1),
        (sums.problem, places, Address("weights")),
    )
    first = pipelined.product(up, plan, units, operand, row_tiles=row_tiles)
    second = pipelined.product(down, down_plan, units, operand, row_tiles=row_tiles, is_listed=True)
    return [route, first, activate, second, combine]
