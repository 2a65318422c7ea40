"""The launch of the predecoded kernel, and the one before it that decodes B."""

from ..plan import Launch, Operands, Plan, Scratch, TensorMap, cdiv
from ..sources import constants
from .launches import (
    BF16_BYTES,
    FRAG_N,
    K_TILE,
    LINE_BYTES,
    LINE_WORDS,
    divided,
    epilogue_macros,
    kernel_in,
    threads_of,
)
from .tiling import tiling_of

(_FRAG_THREADS,) = constants("hopper/csrc/predecode.cu", "FRAG_THREADS")


def launches(x: Operands, plan: Plan, units: int, scratch: Scratch) -> list[Launch]:
    call, k_tiles = x.call, cdiv(x.call.k, K_TILE)
    decoded = scratch.take(call.n * k_tiles * K_TILE * BF16_BYTES)
    blocks = cdiv(call.n // FRAG_N * k_tiles * _FRAG_THREADS, threads_of("predecode"))
    # A line is half a k-tile of one row.
    a_sizes = LINE_WORDS, call.k * BF16_BYTES // LINE_BYTES, call.m
    a = TensorMap(x.a, a_sizes, (LINE_BYTES, call.a_pitch), (LINE_WORDS, 2, plan.rows))
    b_sizes, b_pitches = (LINE_WORDS, call.n, 2 * k_tiles), (LINE_BYTES, call.n * LINE_BYTES)
    b = TensorMap(decoded, b_sizes, b_pitches, (LINE_WORDS, plan.columns, 1))
    product = kernel_in("predecoded", ROWS=plan.rows, COLUMNS=plan.columns, **epilogue_macros(call))
    (split_k_tiles, splits), tiling = divided(call, plan), tiling_of(call, plan, units)
    arguments = a, b, x.problem, tiling.argument, x.bias, split_k_tiles
    return [
        Launch(kernel_in("predecode", ROUNDS_A=False), (blocks, 1, 1), (x.problem, decoded)),
        Launch(product, (tiling.blocks, 1, splits), arguments),
    ]
