"""What the launches of Hopper's kernels share: sizes, macros and arguments."""

import torch

from ..call import Call
from ..plan import Kernel, Launch, Operands, Plan, Scalar, cdiv, kernel
from ..sources import constants

K_TILE, FRAG_N, BF16_BYTES, SCALE_TILE_BYTES = constants(
    "csrc/mxfp4.cuh", "K_TILE", "FRAG_N", "BF16_BYTES", "SCALE_TILE_BYTES"
)
(WARP,) = constants("hopper/csrc/sm90.cuh", "WARP")
(LINE_BYTES,) = constants("hopper/csrc/tma.cuh", "LINE_BYTES")
LINE_WORDS = LINE_BYTES // torch.int32.itemsize
(SLICE,) = constants("hopper/csrc/warp_split.cuh", "SLICE")
(_PUT_OFF,) = constants("hopper/csrc/pair.cuh", "PUT_OFF")
# Tiles of the warpgroup kernel that have the registers for pair.cuh, and gain by it.
_PAIRED_TILES = (96, 128), (80, 256), (96, 256), (128, 256)


def prologue_macros(call: Call) -> dict[str, int | str]:
    prologue = "Unrotated"
    if rotation := call.rotation:
        prologue = f"Rotate<{rotation.width}, {int(rotation.dtype == torch.float32)}>"
    return {"ROUNDS_A": call.activations == "mxfp4", "Prologue": prologue}


def epilogue_macros(call: Call) -> dict[str, int | str]:
    epilogue = "AddBias" if call.bias else "Unchanged"
    return {"ROUNDS_A": call.activations == "mxfp4", "Epilogue": epilogue}


def tile_macros(call: Call, plan: Plan) -> dict[str, int | str]:
    sizes = {"ROWS": plan.rows, "COLUMNS": plan.columns}
    return {**sizes, **prologue_macros(call), **epilogue_macros(call)}


def divided(call: Call, plan: Plan) -> tuple[int, int]:
    """The k-tiles of a split, and how many splits have any."""
    k_tiles = cdiv(call.k, K_TILE * plan.splits)
    return k_tiles, cdiv(call.k, K_TILE * k_tiles)


def is_paired(call: Call, plan: Plan) -> bool:
    """Whether two blocks that divide k send their sums while they still multiply."""
    is_pair = plan.kernel == "warpgroup" and plan.splits == 2
    is_long_enough = cdiv(call.k, K_TILE) // 2 > _PUT_OFF
    return is_pair and is_long_enough and (plan.rows, plan.columns) in _PAIRED_TILES


def divisor(value: int) -> tuple[int, int]:
    """The struct of that name in divisor.cuh."""
    return value, cdiv(1 << 31 + (value - 1).bit_length(), value)


def divisors(*values: int) -> tuple[int, ...]:
    """Several of those, one after another."""
    return tuple(word for value in values for word in divisor(value))


def warp_split(
    x: Operands, plan: Plan, down: int, scheduler: tuple[Scalar, ...] = (), **macros: int | str
) -> Launch:
    warps, resident = plan.options
    macros |= {"WARPS": warps, "RESIDENT": resident, "ONE_SLICE": x.call.k == int(warps) * SLICE}
    file = f"hopper/csrc/{plan.kernel}.cu"
    return Launch(
        kernel(file, "warp_split", **tile_macros(x.call, plan), **macros),
        (cdiv(x.call.n, plan.columns), down, 1),
        (x.problem, x.rotation, x.bias, scheduler),
    )


def kernel_in(name: str, **macros: int | str) -> Kernel:
    """The function that a file is named for."""
    return kernel(f"hopper/csrc/{name}.cu", name, **macros)


def threads_of(name: str) -> int:
    return constants(f"hopper/csrc/{name}.cu", "THREADS")[0]
