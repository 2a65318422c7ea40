"""The launches of a grouped product, and of a whole layer of experts."""

from typing import NamedTuple

import torch

from ..call import Call, Mixture
from ..plan import Address, Argument, Launch, Operands, Plan, Schedule, Scratch, cdiv, kernel
from ..sources import constants
from .launches import (
    BF16_BYTES,
    DIES,
    GRID_ROWS,
    K_TILE,
    MOST_PAIRS,
    PAIR_N,
    QUANTISERS,
    TYPES,
    WAVE,
    kernel_of,
    scheduled_grid,
)

(MOST_SCANNED,) = constants("cdna4/csrc/schedulers.cuh", "MOST_SCANNED")
(_COMBINE_THREADS,) = constants("cdna4/csrc/combine.hip", "COMBINE_THREADS")
(_ROUTE_THREADS,) = constants("cdna4/csrc/route.hip", "ROUTE_THREADS")
_BUFFER_BYTES = (1 << 31) - 1  # rows that are gathered or scattered lie within one buffer


class _Epilogue(NamedTuple):
    name: str = "Store"
    types: str = ""
    arguments: tuple[Argument, ...] = ()


def most_tokens(call: Call, mixture: Mixture) -> int:
    """That one round of launches takes."""
    widest = mixture.choices * max(call.n // 2, mixture.down.n) * BF16_BYTES
    return min(_BUFFER_BYTES // max(widest, call.a_pitch) - 1, GRID_ROWS)


def schedule(x: Operands, plan: Plan) -> Schedule:
    call, a, c, _ = x
    if not (mixture := call.mixture):
        routing = "ByOffsets", Address("offsets"), None
        return Schedule([_grouped(x, plan, routing, _Epilogue())])
    launches, scratch_bytes = [], 0
    tokens, step = call.m // mixture.choices, most_tokens(call, mixture)
    for first in range(0, tokens, step):
        own = call._replace(m=min(step, tokens - first) * mixture.choices)
        rows = first * mixture.choices
        launches += _layer(
            Operands(own, a._replace(offset=a.offset + first * call.a_pitch), c),
            c._replace(offset=c.offset + first * mixture.down.n * BF16_BYTES),
            Address("index", rows * mixture.index_dtype.itemsize),
            Address("weights", rows * mixture.weight_dtype.itemsize),
            plan,
            scratch := Scratch(),
        )
        scratch_bytes = max(scratch_bytes, scratch.bytes)
    return Schedule(launches, scratch_bytes)


def _layer(
    up: Operands, c: Address, index: Address, weights: Address, plan: Plan, scratch: Scratch
) -> list[Launch]:
    call, mixture = up.call, up.call.mixture
    assert mixture and plan.then
    gate, tokens = mixture.gate, call.m // mixture.choices
    up = up._replace(c=scratch.take(call.m * mixture.down.k * BF16_BYTES))
    down = Operands(mixture.down._replace(m=call.m), up.c, c, "down_")
    parameters = float(gate.alpha), float(gate.limit), float(gate.offset)
    activate = _Epilogue("Activate", "Gate", (parameters,))
    gating: dict[str, int | str] = {"GATE": gate.function.upper(), "INTERLEAVED": gate.interleaved}
    choosing: dict[str, int | str] = {
        "CHOICES": mixture.choices,
        "Index": TYPES[mixture.index_dtype],
        "Weight": TYPES[mixture.weight_dtype],
    }
    if plan.kernel == "one_row":
        combine = _Epilogue("Combine", f"const {choosing['Weight']}*", (weights,))
        return [
            _one_row(up, plan, index, activate, (call.m, 2, call.n // 2), gating | choosing),
            _one_row(
                down, plan.then, index, combine, (tokens, mixture.choices, down.call.n), choosing
            ),
        ]  # fmt: skip

    launches, routing = [], (f"ByIndex<{choosing['Index']}>", index, None)
    if "sorted" in plan.options or call.m > MOST_SCANNED:
        offsets, order = (scratch.take(n * torch.int32.itemsize) for n in (call.experts, call.m))
        route = kernel(
            "cdna4/csrc/route.hip", "route", EXPERTS=call.experts, Index=choosing["Index"]
        )
        launches.append(Launch(route, (1, 1, 1), (index, offsets, order, call.m), _ROUTE_THREADS))
        routing = "BySortedList", offsets, order  # type: ignore[assignment]
    down = down._replace(c=scratch.take(call.m * down.call.n * BF16_BYTES))
    units = down.call.n // 8
    return [
        *launches,
        _grouped(up, plan, routing, activate, mixture.choices, **gating),
        _grouped(down, plan.then, routing, _Epilogue()),
        Launch(
            kernel("cdna4/csrc/combine.hip", "combine", EXPERTS=call.experts, **choosing),
            (cdiv(units, _COMBINE_THREADS), tokens, 1),
            (index, weights, down.c, c, units),
            _COMBINE_THREADS,
        ),
    ]


def _grouped(
    x: Operands,
    plan: Plan,
    routing: tuple[str, Address, Address | None],
    epilogue: _Epilogue,
    sharers: int = 1,
    **macros: int | str,
) -> Launch:
    call, (b_policy, *_), (scheduler, where, order) = x.call, plan.options, routing
    # Each expert, and the rows that belong to none, may end with a tile that is not full.
    down = call.m if scheduler.startswith("ByIndex") else call.m // plan.rows + call.experts + 1
    down, unit = min(down, call.m), DIES if b_policy == "CACHED" else 1  # sharers of B share a die
    return Launch(
        kernel_of(
            call, "grouped", f"grouped<{epilogue.types}>", TILE_ROWS=plan.rows,
            WEIGHTS_POLICY=b_policy, EXPERTS=call.experts, SHARERS=sharers, BIAS=call.bias,
            Scheduler=scheduler, Output=epilogue.name, **macros,
        ),
        scheduled_grid(cdiv(call.n, plan.columns * unit) * unit, down),
        (
            where, x.a, *x.weights, call.a_pitch, call.m, call.n, call.k, order, x.c, x.bias,
            x.rotation, *epilogue.arguments,
        ),
        (QUANTISERS + MOST_PAIRS) * WAVE,
    )  # fmt: skip


def _one_row(
    x: Operands,
    plan: Plan,
    index: Address,
    epilogue: _Epilogue,
    sizes: tuple[int, int, int],
    macros: dict[str, int | str],
) -> Launch:
    """The sizes are C's rows, the parts of each, and C's columns."""
    call, (rows, parts, columns) = x.call, sizes
    b_policy, k_tiles = plan.options
    stages = cdiv(call.k, K_TILE * int(k_tiles) * plan.splits)
    splits = cdiv(call.k, K_TILE * int(k_tiles) * stages)  # none may be empty
    return Launch(
        kernel_of(
            call, "one_row", f"one_row<{epilogue.types}>", K_SPLITS=splits, ROW_STAGES=stages,
            ROW_K_TILES=k_tiles, WEIGHTS_POLICY=b_policy, EXPERTS=call.experts, BIAS=call.bias,
            Output=epilogue.name, **macros,
        ),
        (DIES, rows, 2 * cdiv(columns, DIES * PAIR_N)),
        (
            index, x.a, *x.weights, x.rotation, call.a_pitch, call.n, call.k,
            x.bias, x.c, *epilogue.arguments,
        ),
        parts * splits * WAVE,
    )  # fmt: skip
