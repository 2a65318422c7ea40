"""Give a language model's perplexity on a text file, in bf16, W4A4 and W4A16.

The start of the text is cut into windows, and each window is predicted on its own. With
--calibration, both recipes are also given as GPTQ chooses their weights on another text.
"""

import argparse
import copy
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import mxfp4_mm
from bench._models import DEVICE, recipes

_RECIPES: tuple[tuple[str, Any], ...] = (("W4A4", "mxfp4"), ("W4A16", "bf16"))


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    """The exponential of the mean loss over every token of [windows, length] but each first."""
    losses = [
        torch.nn.functional.cross_entropy(model(window[None]).logits[0, :-1].float(), window[1:])
        for window in tqdm(windows.to(DEVICE), unit="window", leave=False, disable=None)
    ]
    return math.exp(torch.stack(losses).mean())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=8, help="the most to use (default: 8)")
    parser.add_argument("--length", type=int, default=512, help="tokens in a window (default: 512)")
    parser.add_argument("--calibration", type=Path, help="another UTF-8 text file, to calibrate on")
    parser.add_argument("--samples", type=int, default=16, help="its windows (default: 16)")
    options = parser.parse_args(arguments)
    if min(options.windows, options.samples) < 1 or options.length < 2:
        parser.error("--windows and --samples must be at least 1, and --length at least 2")
    try:
        config = AutoConfig.from_pretrained(options.model)
        if getattr(config, "quantization_config", None):
            parser.error(f"{options.model} is quantised already; give its bf16 original")
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot open the model {options.model}: {error}")
    if options.length > (longest := getattr(config, "max_position_embeddings", math.inf)):
        parser.error(f"--length is {options.length}, but the model takes only {longest} tokens")

    def windows_of(file: Path, most: int) -> Tensor:
        try:
            text = file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            parser.error(f"cannot read {file} as UTF-8 text: {error}")
        tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
        if not (count := min(most, len(tokens) // options.length)):
            parser.error(f"{file} has {len(tokens)} tokens, fewer than --length")
        return tokens[: count * options.length].view(count, options.length)

    windows = windows_of(options.text, options.windows)
    samples = windows_of(options.calibration, options.samples) if options.calibration else None
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    print(f"{options.model} on {len(windows)} x {options.length} tokens of {options.text}")
    for name, variant in recipes(model.to(DEVICE)):
        print(f"{name:6} {perplexity(variant, windows):8.2f}", flush=True)
    if samples is None:
        return
    for name, activations in _RECIPES:
        variant, start = copy.deepcopy(model), time.perf_counter()
        mxfp4_mm.convert(variant, activations=activations, calibration=samples.split(1))
        note = f"calibrated on {samples.numel()} tokens in {time.perf_counter() - start:.0f} s"
        print(f"{name:6} {perplexity(variant, windows):8.2f}  {note}", flush=True)


if __name__ == "__main__":
    main()
