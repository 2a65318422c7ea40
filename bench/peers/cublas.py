"""torch's bfloat16 product on weights dequantised beforehand: cuBLAS, or its ROCm counterpart."""

from collections.abc import Callable

import torch

from bench.peers._weights_only import check, unshuffled
from mxfp4_mm import dequantize
from task import input_t

__all__ = ["check", "prepare"]


def prepare(data: input_t) -> Callable[[], torch.Tensor]:
    a, weights = data[0], dequantize(*unshuffled(data))
    return lambda: torch.nn.functional.linear(a, weights)
