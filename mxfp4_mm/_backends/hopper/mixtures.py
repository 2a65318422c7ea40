"""The launches of a layer of experts."""

import torch

from ..call import Call, Mixture
from ..plan import Address, Launch, Operands, Plan, Scratch, cdiv
from . import pipelined
from .launches import BF16_BYTES, kernel_in, prologue_macros, threads_of, warp_split

_TYPES = {
    torch.int32: "int",
    torch.int64: "long long",
    torch.bfloat16: "unsigned short",
    torch.float32: "float",
}
_INDEX, _UNIT_COLUMNS = Address("index"), 8


class _Layer:
    """A pair is one of a token's choices. Each has a row in both products."""

    def __init__(self, x: Operands, plan: Plan, scratch: Scratch) -> None:
        assert x.call.mixture and plan.then
        self.mixture: Mixture = x.call.mixture
        self.up: Call = x.call
        self.down, self.down_plan = self.mixture.down._replace(m=x.call.m), plan.then
        self.pairs, self.tokens = x.call.m, x.call.m // self.mixture.choices
        self.places = scratch.take(self.pairs * torch.int32.itemsize)
        gate = self.mixture.gate
        self.gate = float(gate.alpha), float(gate.limit), float(gate.offset)
        self.gate_macros: dict[str, int | str] = {
            "GATE": gate.function.upper(),
            "INTERLEAVED": gate.interleaved,
        }
        self.index_type = _TYPES[self.mixture.index_dtype]

    def combine(self, outputs: Address, c: Address) -> Launch:
        choices, weight = self.mixture.choices, _TYPES[self.mixture.weight_dtype]
        sums = Operands(self.down._replace(m=self.tokens), outputs, c)
        return Launch(
            kernel_in("combine", CHOICES=choices, Weight=weight),
            (cdiv(self.tokens * self.down.n // _UNIT_COLUMNS, threads_of("combine")), 1, 1),
            (sums.problem, self.places, Address("weights")),
        )


def _unsorted(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    """Both products, a pair at a time, and the weighted sum."""
    layer = _Layer(x, plan, scratch)
    gated = scratch.take(layer.pairs * layer.down.k * BF16_BYTES)
    outputs = scratch.take(layer.pairs * layer.down.n * BF16_BYTES)
    scheduler = _INDEX, layer.places, x.call.experts, layer.mixture.choices, *layer.gate
    macros: dict[str, int | str] = {**layer.gate_macros, "Index": layer.index_type}
    up, down = Operands(layer.up, x.a, gated), Operands(layer.down, gated, outputs, "down_")
    return [
        warp_split(up, plan, layer.pairs, scheduler, **macros, FIRST=True),
        warp_split(down, layer.down_plan, layer.pairs, scheduler, **macros, FIRST=False),
        layer.combine(outputs, x.c),
    ]


def _sorted(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    """The routing, a grouped product, the activation, another product, and the weighted sum."""
    layer = _Layer(x, plan, scratch)
    # Both products share their tiles, and the memory for their operand and for their result.
    tiles, used_rows = pipelined.RowTiles(x.call, plan, scratch), scratch.take(torch.int32.itemsize)
    pitch = max(pipelined.operand_pitch(call, plan) for call in (layer.up, layer.down))
    operand = scratch.take(layer.pairs * pitch)
    result = scratch.take(layer.pairs * max(layer.up.n, layer.down.n) * BF16_BYTES)
    up, down = Operands(layer.up, operand, result), Operands(layer.down, operand, result, "down_")

    block_tokens = cdiv(layer.tokens, units)
    sizes = {"CHOICES": layer.mixture.choices, "EXPERTS": x.call.experts}
    hidden = Operands(x.call._replace(m=layer.tokens), x.a, result).problem
    route = Launch(
        kernel_in("route", **prologue_macros(x.call), **sizes, Index=layer.index_type),
        (cdiv(layer.tokens, block_tokens), 1, 1),
        (
            hidden,
            up.rotation,
            _INDEX,
            block_tokens,
            tiles.argument,
            layer.places,
            used_rows,
            operand,
        ),
    )
    ungated = Operands(layer.down._replace(padding=layer.down.k), result, operand).problem
    gate = Launch(
        kernel_in("gate", **prologue_macros(layer.down), **layer.gate_macros),
        (cdiv(layer.pairs * pipelined.jobs_of(layer.down), threads_of("gate")), 1, 1),
        (ungated, layer.gate, down.rotation, used_rows, operand),
    )
    first = pipelined.product(up, plan, units, operand, row_tiles=tiles)
    second = pipelined.product(
        down, layer.down_plan, units, operand, row_tiles=tiles, is_listed=True
    )
    return [route, first, gate, second, layer.combine(result, x.c)]


LAUNCHES = {"warp_split_experts": _unsorted, "pipelined_bf16": _sorted}
