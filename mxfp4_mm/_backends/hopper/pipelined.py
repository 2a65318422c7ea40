"""The launch of the pipelined kernel."""

from mxfp4_mm._formats import shuffled_scales_shape

from ..call import Call
from ..plan import Address, Launch, Plan, Scalar, Scratch, TensorMap, cdiv, kernel
from ..sources import constants
from .launches import (
    BF16_BYTES,
    FRAG_N,
    K_TILE,
    SCALE_TILE_BYTES,
    Operands,
    divided,
    epilogue_macros,
    prologue_macros,
)
from .preparation import Preparers, operand_pitch
from .trial import TRIAL

(_LINE_BYTES,) = constants("hopper/csrc/tma.cuh", "LINE_BYTES")
_WORD, _ROW_TILE_BYTES = 4, 16
_EARLIER_LAUNCH = Preparers()


class RowTiles:
    """The list of a grouped product's tiles, as RowTileList in row_tiles.cuh has it."""

    def __init__(self, call: Call, plan: Plan, scratch: Scratch) -> None:
        self.room = min(call.m, call.m // plan.rows + call.experts)
        self.address = scratch.take(self.room * _ROW_TILE_BYTES)
        self.argument = self.address, self.room, plan.rows


def product(
    x: Operands,
    plan: Plan,
    units: int,
    operand: Address,
    *,
    row_tiles: RowTiles | None = None,
    is_listed: bool = False,
    preparers: Preparers = _EARLIER_LAUNCH,
    loop_arguments: tuple[Scalar, ...] = (),
) -> Launch:
    """`operand` is the prepared A, or else A itself."""
    call, (resident,) = x.call, plan.options
    across, down = cdiv(call.n, plan.columns), cdiv(call.m, plan.rows)
    scheduler: tuple[Scalar, ...] = across, down
    box_rows = plan.rows
    if row_tiles:
        down, box_rows = row_tiles.room, 32 if plan.rows >= 96 else 16
        scheduler = row_tiles.address, across, down, int(is_listed)
    (k_tiles, splits), tiles = divided(call, plan), across * down
    is_prepared = operand.tensor == "scratch"
    width = operand_pitch(call, plan) if is_prepared else call.k * BF16_BYTES
    maps = (
        _rows(operand, width, call.m, width if is_prepared else call.a_pitch, box_rows),
        *_weight_maps(x, plan),
        _rows(x.c, call.n * BF16_BYTES, call.m, call.n * BF16_BYTES, plan.rows),
    )
    own_prologue = call._replace(rotation=None) if preparers == _EARLIER_LAUNCH else call
    return Launch(
        kernel(
            f"hopper/csrc/{plan.kernel.replace('fused', 'bf16')}.cu", "pipelined", ROWS=plan.rows, COLUMNS=plan.columns,
            RESIDENT=resident, BOX_ROWS=box_rows, Scheduler="Grouped" if row_tiles else "Dense",
            Preparers=preparers.name, EARLY=TRIAL["EARLY"] * (not call.transposed), PRE=TRIAL["PRE"],
            **prologue_macros(own_prologue) | epilogue_macros(call),
        ),
        (tiles if splits > 1 else min(tiles, units * int(resident)), 1, splits),
        (*maps, x.problem, scheduler, x.epilogue, preparers.argument, loop_arguments, k_tiles),
    )  # fmt: skip


def _weight_maps(x: Operands, plan: Plan) -> tuple[TensorMap, TensorMap]:
    """The codes as lines of fragments, and the scale tiles as rows for pairs of fragments."""
    call = x.call
    n, k = (call.k, call.n) if call.transposed else (call.n, call.k)
    box_n, box_k = (K_TILE, plan.columns) if call.transposed else (plan.columns, K_TILE)
    experts, words = call.experts or 1, _LINE_BYTES // _WORD
    frag_bytes, box_lines = k * FRAG_N // 2, box_k * FRAG_N // 2 // _LINE_BYTES
    sizes = words, frag_bytes // _LINE_BYTES, experts * n // FRAG_N
    codes = TensorMap(x.b, sizes, (_LINE_BYTES, frag_bytes), (words, box_lines, box_n // FRAG_N))
    scale_rows, scale_columns = shuffled_scales_shape(n, k)
    pair = 2 * FRAG_N
    pitch, pairs = pair * scale_columns, experts * scale_rows // pair
    return codes, _rows(x.scales, pitch, pairs, pitch, box_n // pair, SCALE_TILE_BYTES)


def _rows(
    base: Address, width: int, rows: int, pitch: int, box_rows: int, box_width: int = _LINE_BYTES
) -> TensorMap:
    """Widths and the pitch are in bytes."""
    box = box_width // _WORD, box_rows, 1
    return TensorMap(base, (width // _WORD, rows, 1), (pitch, pitch), box)
