"""Random weights, in the form that each contender takes."""

import functools
from typing import Any

import torch
from torch import Tensor

import mxfp4_mm
from bench.peers import humming


class Weights:
    """Of shape [n, k], or [experts, n, k]. A product with them keeps its input's size."""

    def __init__(self, *shape: int) -> None:
        values = torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(shape[-1] ** -0.5)
        self.codes, self.scales = mxfp4_mm.quantize(values)

    @functools.cached_property
    def packed(self) -> tuple[Tensor, Tensor]:
        if self.codes.ndim == 2:
            return mxfp4_mm.shuffle_weight(self.codes), mxfp4_mm.shuffle_scales(self.scales)
        codes = torch.stack([*map(mxfp4_mm.shuffle_weight, self.codes)])
        return codes, torch.stack([*map(mxfp4_mm.shuffle_scales, self.scales)])

    @functools.cached_property
    def bf16(self) -> Tensor:
        return mxfp4_mm.dequantize(self.codes, self.scales)

    @functools.cached_property
    def humming(self) -> Any:
        return humming.layer_of(self.codes, self.scales)


def activations(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")
