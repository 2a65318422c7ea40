"""Measure the GPU memory that loading a checkpoint of gpt-oss-20b's shape takes.

The checkpoint is in OpenAI's format, with random weights. It needs 14 GB in the temporary folder.
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM

import mxfp4_mm
from bench._measure import describe_gpu
from bench._models import DEVICE
from bench.decode import SHAPES

_UNPACKED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
_SCALE = 120  # gives the weights about the size that a new model's have


def stored(name: str, shape: torch.Size) -> dict[str, Tensor]:
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: torch.randn(shape, device=DEVICE).mul_(0.02).bfloat16().cpu()}
    experts, k, n = shape
    blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8, device=DEVICE).cpu()
    return {f"{name}_blocks": blocks, f"{name}_scales": torch.full_like(blocks[..., 0], _SCALE)}


def write_checkpoint(config: Any, folder: Path) -> None:
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(copy.deepcopy(config)).state_dict()
    parts = (stored(name, x.shape) for name, x in shapes.items())
    save_file({name: x for part in parts for name, x in part.items()}, folder / "model.safetensors")
    config = copy.deepcopy(config)
    config.architectures, config.dtype = ["GptOssForCausalLM"], torch.bfloat16
    config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": _UNPACKED}
    config.save_pretrained(folder)


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.loading", description=__doc__).parse_args()
    print(describe_gpu())
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(SHAPES["gpt-oss-20b"], Path(folder))
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        model: Any = mxfp4_mm.load_pretrained(folder, device_map="cuda")
    held, peak = torch.cuda.memory_allocated() / 1e9, torch.cuda.max_memory_allocated() / 1e9
    print(f"{held:.2f} GB, with a peak of {peak:.2f} GB, in {time.perf_counter() - start:.0f} s")
    if not model(torch.arange(8, device=DEVICE)[None]).logits.isfinite().all():
        raise SystemExit("The loaded model's logits are not finite.")


if __name__ == "__main__":
    main()
