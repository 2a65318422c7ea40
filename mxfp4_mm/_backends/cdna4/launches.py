"""What the schedules of gfx950's kernels share."""

import torch

from ..call import Call
from ..plan import Kernel, cdiv, kernel
from ..sources import constants

K_TILE, FRAG_N, BF16_BYTES = constants("csrc/mxfp4.cuh", "K_TILE", "FRAG_N", "BF16_BYTES")
WAVE, FRAG_M = constants("cdna4/csrc/gfx950.cuh", "WAVE", "FRAG_M")
DIES, QUANTISERS, MOST_PAIRS = constants(
    "cdna4/csrc/split_k.cuh", "DIES", "QUANTISERS", "MOST_PAIRS"
)
(GRID_ROWS,) = constants("cdna4/csrc/schedulers.cuh", "GRID_ROWS")
PAIR_N = 2 * FRAG_N
_MOST_ROTATED = 128 * 16 * 4  # the width, times a stage's rows and k-tiles
TYPES = {
    torch.int32: "int",
    torch.int64: "long long",
    torch.bfloat16: "__bf16",
    torch.float32: "float",
}


def kernel_of(call: Call, file: str, function: str, **macros: int | str) -> Kernel:
    """With the call's operands and prologue."""
    turn = call.rotation
    prologue = f"Rotate<{turn.width}, {TYPES[turn.dtype]}>" if turn else "Unrotated"
    rounds_a = call.activations == "mxfp4"
    return kernel(
        f"cdna4/csrc/{file}.hip", function, ROUNDS_A=rounds_a, Prologue=prologue, **macros
    )


def scheduled_grid(across: int, down: int) -> tuple[int, int, int]:
    """For the schedulers of schedulers.cuh, whose tiles down go along y and then along z."""
    return across, min(down, GRID_ROWS), cdiv(down, GRID_ROWS)


def rotation_widths(call: Call) -> set[int]:
    products = (call, call.mixture.down) if call.mixture else (call,)
    return {it.rotation.width for it in products if it.rotation}


def fits_registers(call: Call, rows: int, k_tiles: int) -> bool:
    """Whether a wave can hold whole runs of a stage of A beside its part of the matrix."""
    return max(rotation_widths(call), default=0) * rows * k_tiles <= _MOST_ROTATED
