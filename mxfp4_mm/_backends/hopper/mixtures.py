"""The launches of a layer of experts, and of its backward pass."""

import functools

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
_INDEX, _D_OUTPUT, _D_WEIGHTS = map(Address, ("index", "d_output", "d_weights"))
_UNIT_COLUMNS = 8


class _Layer:
    """A pair is one of a token's choices. Each has a row in both products."""

    def __init__(self, x: Operands, plan: Plan, scratch: Scratch) -> None:
        assert x.call.mixture and plan.then
        self.mixture: Mixture = x.call.mixture
        self.up: Call = x.call.products[0]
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
        self.weight_type = _TYPES[self.mixture.weight_dtype]

    def combine(self, last: Operands, c: Address) -> Launch:
        """The weighted sum of the last product's rows."""
        sums = Operands(last.call._replace(m=self.tokens), last.c, c)
        return Launch(
            kernel_in("combine", CHOICES=self.mixture.choices, Weight=self.weight_type),
            (cdiv(self.tokens * last.call.n // _UNIT_COLUMNS, threads_of("combine")), 1, 1),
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
        layer.combine(down, x.c),
    ]


class _SortedLayer(_Layer):
    """Its products share their tiles, and the memory for an operand and for a result."""

    def __init__(self, x: Operands, plan: Plan, units: int, scratch: Scratch) -> None:
        super().__init__(x, plan, scratch)
        self.tiles = pipelined.RowTiles(self.up, plan, scratch)
        self.used_rows = scratch.take(torch.int32.itemsize)
        self.product = functools.partial(pipelined.product, units=units, row_tiles=self.tiles)
        self._hidden, self._units = x.a, units

    def first_product(self, plan: Plan, operand: Address, result: Address) -> list[Launch]:
        """With the routing before it."""
        up = Operands(self.up, operand, result)
        block_tokens = cdiv(self.tokens, self._units)
        sizes = {"CHOICES": self.mixture.choices, "EXPERTS": self.up.experts}
        hidden = Operands(self.up._replace(m=self.tokens), self._hidden, result).problem
        lists = self.tiles.argument, self.places, self.used_rows
        route = Launch(
            kernel_in("route", **prologue_macros(self.up), **sizes, Index=self.index_type),
            (cdiv(self.tokens, block_tokens), 1, 1),
            (hidden, up.rotation, _INDEX, block_tokens, *lists, operand),
        )
        return [route, self.product(up, plan, operand=operand)]


def _sorted(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    """The routing, a grouped product, the activation, another product, and the weighted sum."""
    layer = _SortedLayer(x, plan, units, scratch)
    pitch = max(pipelined.operand_pitch(call, plan) for call in (layer.up, layer.down))
    operand = scratch.take(layer.pairs * pitch)
    result = scratch.take(layer.pairs * max(layer.up.n, layer.down.n) * BF16_BYTES)
    down = Operands(layer.down, operand, result, "down_")
    ungated = Operands(layer.down._replace(padding=layer.down.k), result, operand).problem
    gate = Launch(
        kernel_in("gate", **prologue_macros(layer.down), **layer.gate_macros),
        (cdiv(layer.pairs * pipelined.jobs_of(layer.down), threads_of("gate")), 1, 1),
        (ungated, layer.gate, down.rotation, layer.used_rows, operand),
    )
    second = layer.product(down, layer.down_plan, operand=operand, is_listed=True)
    return [*layer.first_product(plan, operand, result), gate, second, layer.combine(down, x.c)]


def _backward(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    """The first product again, and then the way back through both, to the input's gradient."""
    layer = _SortedLayer(x, plan, units, scratch)
    (_, back_down, back_up), (_, down_plan, up_plan) = x.call.products, plan.parts
    # This holds the operand, then the output's gradient, and then the input's.
    pitch = max(pipelined.operand_pitch(call, plan) for call in (layer.up, back_down))
    rows = scratch.take(layer.pairs * pitch)
    ungated = scratch.take(layer.pairs * layer.up.n * BF16_BYTES)
    d_gated = scratch.take(layer.pairs * layer.down.k * BF16_BYTES)
    through_down = Operands(back_down, rows, d_gated, "down_")
    down = Operands(layer.down, d_gated, ungated, "down_")
    through_up = Operands(back_up, ungated, rows)
    spread = Launch(
        kernel_in("spread", CHOICES=layer.mixture.choices),
        (cdiv(layer.tokens * layer.down.n // _UNIT_COLUMNS, threads_of("spread")), 1, 1),
        (Operands(back_down._replace(m=layer.tokens), _D_OUTPUT, rows).problem, layer.places),
    )
    types = {"Index": layer.index_type, "Weight": layer.weight_type}
    gate = Launch(
        kernel_in(
            "gate_gradient", **prologue_macros(layer.down), **layer.gate_macros, **types,
            CHOICES=layer.mixture.choices,
        ),
        (layer.pairs, 1, 1),
        (down.problem, layer.gate, _INDEX, down.bias, _D_OUTPUT, layer.places, _D_WEIGHTS),
    )  # fmt: skip
    product = functools.partial(layer.product, operand=None, is_listed=True)
    return [
        *layer.first_product(plan, rows, ungated),
        *(spread, product(through_down, down_plan), gate, product(through_up, up_plan)),
        layer.combine(through_up, x.c),
    ]


def launches(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    if x.call.transposed:
        return _backward(x, plan, units, scratch)
    return (_unsorted if plan.kernel == "warp_split_experts" else _sorted)(x, plan, units, scratch)
