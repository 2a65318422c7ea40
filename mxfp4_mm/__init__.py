"""MXFP4 matrix multiplication for the AMD Instinct MI355X and NVIDIA Hopper."""

from mxfp4_mm._formats import dequantize, pack_weights, quantize, shuffle_scales, shuffle_weight

__all__ = ["dequantize", "pack_weights", "quantize", "shuffle_scales", "shuffle_weight"]
