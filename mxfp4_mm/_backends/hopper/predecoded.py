"""The launch of the predecoded kernel."""

from ..call import Call
from ..plan import Address, Launch, Operands, Plan, Scalar, Scratch, TensorMap, cdiv
from ..sources import constants
from .launches import (
    BF16_BYTES,
    FRAG_N,
    K_TILE,
    LINE_BYTES,
    LINE_WORDS,
    divided,
    divisors,
    epilogue_macros,
    kernel_in,
)
from .tiling import tiling_of

_RING_BYTES = 226 << 10  # all of a block's shared memory but what its barriers take
(_SPARE_WARPS,) = constants("hopper/csrc/predecoding.cuh", "WARPS")


def _stages(plan: Plan) -> int:
    return _RING_BYTES // ((plan.rows + plan.columns) * K_TILE * BF16_BYTES)


def places(call: Call, plan: Plan, units: int) -> int:
    """As Predecoding in predecoding.cuh has them."""
    return tiling_of(call, plan, units).from_scratch(divided(call, plan)[0], _stages(plan))


def launches(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    call, frags = x.call, x.call.n // FRAG_N
    (k_tiles, splits), tiling = divided(call, plan), tiling_of(call, plan, units)
    decoded = scratch.take(call.n * cdiv(call.k, K_TILE) * K_TILE * BF16_BYTES)
    # A line is half a k-tile of one row.
    a_sizes = LINE_WORDS, call.k * BF16_BYTES // LINE_BYTES, call.m
    a = TensorMap(x.a, a_sizes, (LINE_BYTES, call.a_pitch), (LINE_WORDS, 2, plan.rows))
    used = places(call, plan, units)
    lists = min(used * splits * frags, _SPARE_WARPS * min(tiling.blocks * splits, units))
    sizes = k_tiles, min(_stages(plan), k_tiles), used, lists, *divisors(frags, splits)
    b: tuple[Scalar, ...] = decoded, Address("counters"), *sizes
    macros = {"ROWS": plan.rows, "COLUMNS": plan.columns, "STAGES": _stages(plan)}
    product = kernel_in("predecoded", **macros, **epilogue_macros(call))
    arguments = a, b, x.problem, tiling.argument, x.bias
    return [Launch(product, (tiling.blocks, 1, splits), arguments)]
