"""The sizes of real layers of experts, and random choices among them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Layer(NamedTuple):
    experts: int
    choices: int
    hidden: int
    inner: int


LAYERS = {
    "gpt-oss-20b": Layer(32, 4, 2880, 2880),
    "Qwen3-30B-A3B": Layer(128, 8, 2048, 768),
    "DeepSeek-V3/8": Layer(32, 1, 7168, 2048),  # one rank of eight, with its share of the choices
    "Mixtral-8x7B": Layer(8, 2, 4096, 14336),
}


def routing(layer: Layer, tokens: int, skewed: bool, device: str = "cuda") -> Tensor:
    """Skewed, an expert's chance falls as one over its rank."""
    chances = torch.arange(1, layer.experts + 1, device=device).float() ** -float(skewed)
    return chances.expand(tokens, -1).multinomial(layer.choices)
