"""Humming (`humming-kernels` on PyPI), on the same MXFP4 weights repacked beforehand."""

import functools
import json
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from bench.peers import NotInstalled
from bench.peers._weights_only import check, check_fp8, unshuffled
from task import input_t

__all__ = ["check", "check_fp8", "dense", "indexed", "layer_of", "prepare"]


def prepare(data: input_t, fp8: bool = False) -> Callable[[], torch.Tensor]:
    """W4A16, or with `fp8` W4A8, whose call first rounds A to FP8."""
    return functools.partial(dense(layer_of(*unshuffled(data), fp8), len(data[0])), data[0])


def layer_of(codes: torch.Tensor, scales: torch.Tensor, fp8: bool = False) -> Any:
    """Of unshuffled weights, which may have a leading axis of experts."""
    if find_spec("humming") is None:
        raise NotInstalled("humming-kernels")
    from humming.layer import HummingLayer

    layer = HummingLayer(
        shape_n=codes.shape[-2],
        shape_k=2 * codes.shape[-1],
        weight_config={"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
        input_config={"dtype": "float8e4m3"} if fp8 else None,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128 if fp8 else 1,
        num_experts=len(codes) if codes.ndim == 3 else None,
        torch_dtype=torch.bfloat16,
    ).cuda()
    layer.load_from_tensors(
        {"weight": codes.view(torch.int32), "weight_scale": scales.view(torch.float8_e8m0fnu)}
    )
    layer.transform()
    return layer


def dense(layer: Any, m: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """With Humming's own choice for this m. Left unsaid, it would compile that for every m."""
    from humming.tune import get_heuristics_config

    tuning = json.dumps(get_heuristics_config(layer.humming_config, shape_m=m))
    return functools.partial(layer, tuning_config=tuning)


def indexed(layer: Any, index: torch.Tensor, top_k: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """A row for each of `index`'s pairs, of which `top_k` share an input. They are sorted now."""
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer.humming_config, index.numel(), gemm_type="indexed")
    *_, rows, experts, padded = generate_moe_tensors(
        index, layer.num_experts, "indexed", tuning["block_shape"][0]
    )
    return functools.partial(
        layer, sorted_ids=rows, expert_ids=experts, num_tokens_padded=padded, top_k=top_k,
        compute_config=json.dumps({"gemm_type": "indexed"}), tuning_config=json.dumps(tuning),
    )  # fmt: skip
