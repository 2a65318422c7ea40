"""The launch of the pipelined kernel, and those that may prepare its A."""

import torch

from mxfp4_mm._formats import shuffled_scales_shape

from ..call import FUSED_ROTATIONS, Call
from ..plan import Address, Launch, Operands, Plan, Scalar, Scratch, TensorMap, cdiv, kernel
from ..sources import constants
from .launches import (
    BF16_BYTES,
    FRAG_N,
    K_TILE,
    LINE_BYTES,
    LINE_WORDS,
    SCALE_TILE_BYTES,
    WARP,
    divided,
    divisor,
    epilogue_macros,
    kernel_in,
    prologue_macros,
    threads_of,
)
from .preparers import Preparers
from .tiling import tiling_of

(_GROUP_WARPS,) = constants("hopper/csrc/sm90.cuh", "GROUP_WARPS")
(_K_TILE_JOBS,) = constants("hopper/csrc/prepare.cuh", "K_TILE_JOBS")
(_MOST_FP8_THREADS,) = constants("hopper/csrc/prepare_fp8.cu", "MOST_THREADS")
_WORD, _ROW_TILE_BYTES = 4, 16
_EARLIER_LAUNCH = Preparers()
_FILES = dict.fromkeys(("pipelined_each", "pipelined_all"), "pipelined_bf16")


class RowTiles:
    """The list of a grouped product's tiles, as RowTileList in row_tiles.cuh has it."""

    def __init__(self, call: Call, plan: Plan, scratch: Scratch) -> None:
        self.room = min(call.m, call.m // plan.rows + call.experts)
        self.address = scratch.take(self.room * _ROW_TILE_BYTES)
        self.argument = self.address, self.room, plan.rows


def jobs_of(call: Call) -> int:
    """How many threads prepare a row."""
    return cdiv(call.k, K_TILE) * _K_TILE_JOBS


def operand_pitch(call: Call, plan: Plan) -> int:
    """The bytes of a prepared row."""
    return cdiv(call.k, K_TILE) * K_TILE * (1 if plan.kernel == "pipelined_fp8" else BF16_BYTES)


def prepare(x: Operands, operand: Address, units: int) -> Launch:
    call = x.call
    name, blocks = "prepare", cdiv(call.m * jobs_of(call), threads_of("prepare"))
    if call.rotation and call.rotation.width > FUSED_ROTATIONS[0]:
        groups = cdiv(cdiv(call.m, 2) * jobs_of(call), _GROUP_WARPS * WARP)
        name, blocks = "prepare_wide", min(groups, units)
    arguments = x.problem, x.rotation, operand
    return Launch(kernel_in(name, **prologue_macros(call)), (blocks, 1, 1), arguments)


def fp8_factors(call: Call, plan: Plan, scratch: Scratch) -> tuple[Address, Address]:
    """Of the rows of A and of B, with room for a tile that reaches past their end."""
    of_a, of_b = call.m + plan.rows, call.n + plan.columns
    return scratch.take(of_a * torch.float32.itemsize), scratch.take(of_b * torch.float32.itemsize)


def prepare_fp8(x: Operands, operand: Address, factors: tuple[Address, ...], units: int) -> Launch:
    call, jobs = x.call, jobs_of(x.call)
    # Many rows go faster in small blocks, of which several share a multiprocessor.
    most = threads_of("prepare") if call.m > units else _MOST_FP8_THREADS
    return Launch(
        kernel_in("prepare_fp8", **prologue_macros(call)),
        (cdiv(call.n, 2 * FRAG_N) + call.m, 1, 1),
        (x.problem, x.rotation, operand, factors),
        threads=cdiv(jobs, cdiv(jobs, most) * WARP) * WARP,
    )


def product(
    x: Operands,
    plan: Plan,
    units: int,
    operand: Address | None,
    *,
    preparers: Preparers = _EARLIER_LAUNCH,
    row_tiles: RowTiles | None = None,
    is_listed: bool = False,
    loop_arguments: tuple[Scalar, ...] = (),
) -> Launch:
    """`operand` is where the prepared A will be. Without one, TMA copies A itself."""
    call, (resident,) = x.call, plan.options
    (k_tiles, splits), tiling = divided(call, plan), tiling_of(call, plan, units)
    scheduler, blocks, box_rows = tiling.argument, tiling.blocks, plan.rows
    if row_tiles:
        tiles, box_rows = tiling.across * row_tiles.room, 32 if plan.rows >= 96 else 16
        scheduler = row_tiles.address, *divisor(tiling.across), row_tiles.room, int(is_listed)
        blocks = tiles if splits > 1 else min(tiles, units * int(resident))
    height, pitch = box_rows if row_tiles else min(box_rows, call.m), operand_pitch(call, plan)
    source = _rows(x.a, call.k * BF16_BYTES, call.m, call.a_pitch, height)
    prologue = prologue_macros(
        call._replace(rotation=None) if preparers == _EARLIER_LAUNCH else call
    )
    maps = (
        _rows(operand, pitch, call.m, pitch, height) if operand else source,
        *_weight_maps(x, plan),
        _rows(x.c, call.n * BF16_BYTES, call.m, call.n * BF16_BYTES, plan.rows),
        source if preparers.has_source else (),
    )
    return Launch(
        kernel(
            f"hopper/csrc/{_FILES.get(plan.kernel, plan.kernel)}.cu", "pipelined",
            ROWS=plan.rows, COLUMNS=plan.columns,
            RESIDENT=resident, BOX_ROWS=box_rows, Scheduler="Grouped" if row_tiles else "Dense",
            Preparers=preparers.name, **prologue | epilogue_macros(call),
        ),
        (blocks, 1, splits),
        (*maps, x.problem, scheduler, x.bias, preparers.argument, loop_arguments, k_tiles),
    )  # fmt: skip


def _weight_maps(x: Operands, plan: Plan) -> tuple[TensorMap, TensorMap]:
    """The codes as lines of fragments, and the scale tiles as rows for pairs of fragments."""
    call, (b, scales) = x.call, x.weights
    n, k = (call.k, call.n) if call.transposed else (call.n, call.k)
    box_n, box_k = (K_TILE, plan.columns) if call.transposed else (plan.columns, K_TILE)
    experts = call.experts or 1
    frag_bytes, box_lines = k * FRAG_N // 2, box_k * FRAG_N // 2 // LINE_BYTES
    sizes = LINE_WORDS, frag_bytes // LINE_BYTES, experts * n // FRAG_N
    codes = TensorMap(b, sizes, (LINE_BYTES, frag_bytes), (LINE_WORDS, box_lines, box_n // FRAG_N))
    scale_rows, scale_columns = shuffled_scales_shape(n, k)
    pair = 2 * FRAG_N
    pitch, pairs = pair * scale_columns, experts * scale_rows // pair
    return codes, _rows(scales, pitch, pairs, pitch, box_n // pair, SCALE_TILE_BYTES)


def _rows(
    base: Address, width: int, rows: int, pitch: int, box_rows: int, box_width: int = LINE_BYTES
) -> TensorMap:
    """Widths and the pitch are in bytes."""
    box = box_width // _WORD, box_rows, 1
    return TensorMap(base, (width // _WORD, rows, 1), (pitch, pitch), box)
