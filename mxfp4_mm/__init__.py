"""MXFP4 matrix multiplication for the AMD Instinct MI355X and NVIDIA Hopper."""

import importlib
from types import ModuleType

from mxfp4_mm._experts import MXFP4Experts
from mxfp4_mm._formats import (
    dequantize,
    pack_weights,
    quantize,
    shuffle_scales,
    shuffle_weight,
    unshuffle_scales,
    unshuffle_weight,
)
from mxfp4_mm._linear import MXFP4Linear
from mxfp4_mm._models import MXFP4Config, convert, export, load_pretrained
from mxfp4_mm._ops import gemm, grouped_gemm
from mxfp4_mm._tune import tune

__all__ = [
    "MXFP4Config",
    "MXFP4Experts",
    "MXFP4Linear",
    "convert",
    "dequantize",
    "export",
    "gemm",
    "grouped_gemm",
    "load_pretrained",
    "pack_weights",
    "quantize",
    "shuffle_scales",
    "shuffle_weight",
    "tune",
    "unshuffle_scales",
    "unshuffle_weight",
]


def __getattr__(name: str) -> ModuleType:
    if name == "gfx950":  # imported on first use, since a model on a GPU never needs the emulator
        return importlib.import_module("mxfp4_mm.gfx950")
    raise AttributeError(f"module 'mxfp4_mm' has no attribute {name!r}")
