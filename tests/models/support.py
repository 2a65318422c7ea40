"""Tiny models, and ways to change a copy of a stored checkpoint."""

import copy
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

from mxfp4_mm import MXFP4Linear

ROOT = Path(__file__).parents[2]
CHECKPOINTS = Path(__file__).parent / "checkpoints"
QUARK, W4A4, W4A16 = "quark-w4a4", "compressed-tensors-w4a4", "compressed-tensors-w4a16"
STORED = load_file(CHECKPOINTS / "logits.safetensors")
INPUT_IDS = STORED["input_ids"]

_TOKENS = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4} | _TOKENS
_MODELS = {
    "llama": (
        "LlamaForCausalLM",
        _SIZES | {"intermediate_size": 100, "tie_word_embeddings": True, "mlp_bias": True},
    ),
    "gpt2": ("GPT2LMHeadModel", _SIZES | {"n_inner": 72, "n_positions": 64}),
    "t5": (
        "T5ForConditionalGeneration",
        _SIZES | {"d_ff": 96, "d_kv": 8, "decoder_start_token_id": 0, "num_decoder_layers": 1},
    ),
    "bert": ("BertForSequenceClassification", _SIZES | {"intermediate_size": 64}),
    # transformers renames this one's tensors as it loads them, and splits some of the next one's.
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": _SIZES | {"model_type": "llama", "intermediate_size": 64},
            "vision_config": _SIZES | {"intermediate_size": 64, "image_size": 8, "patch_size": 8},
        },
    ),
    "nomic": ("NomicBertForMaskedLM", _SIZES | {"intermediate_size": 64}),
    "jetmoe": (  # has a linear layer beside its stacked experts
        "JetMoeForCausalLM",
        _SIZES | {"intermediate_size": 64, "num_key_value_heads": 2, "kv_channels": 16},
    ),
    "mixtral": (
        "MixtralForCausalLM",
        _SIZES | {"intermediate_size": 64, "num_key_value_heads": 4, "num_local_experts": 2},
    ),
}


def tiny(kind, dtype=torch.bfloat16, **changes):
    name, settings = _MODELS[kind]
    model_class = getattr(transformers, name)
    model = model_class._from_config(
        model_class.config_class(**copy.deepcopy(settings) | changes), dtype=dtype
    ).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # transformers starts them at zero
            torch.nn.init.normal_(parameter, std=0.1)
    return model


@torch.no_grad()
def logits(model):
    more = {"decoder_input_ids": INPUT_IDS} if model.config.is_encoder_decoder else {}
    return model(INPUT_IDS, attention_mask=torch.ones_like(INPUT_IDS), **more).logits


def _plain_attention(query, key, value, *, scale, **_):
    """Causal. torch's own approximates exp, in ways that depend on the CPU's vector width."""
    repeats = query.shape[1] // key.shape[1]
    key, value = (x.double().repeat_interleave(repeats, 1) for x in (key, value))
    scores = query.double() @ key.mT * scale
    scores += torch.full_like(scores, -torch.inf).triu(1)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    mixed = weights.to(query.dtype).double() @ value
    return (mixed / weights.sum(-1, keepdim=True)).to(query.dtype)


def assert_stored_logits(model, stored):
    """Up to the order of torch's sums in the head. One wrong code would move them by 0.2."""
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", _plain_attention):
        own = logits(model)
    torch.testing.assert_close(own, stored, rtol=2**-7, atol=0)
    assert own.ne(stored).sum() <= stored.numel() // 500


def quantised(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, MXFP4Linear)}


def packed_bytes(model):
    return sum(buffer.nbytes for buffer in model.buffers() if buffer.dtype == torch.uint8)


def changed(source, folder, change):
    """Copy a checkpoint, letting `change` edit its quantization_config and its tensors."""
    shutil.copytree(CHECKPOINTS / source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(config["quantization_config"], tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def manuals_examples():
    """The Python blocks of docs/models.md: those for one process, and the one for torchrun."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)
    (distributed,) = (block for block in blocks if block.startswith("# torchrun"))
    return [block for block in blocks if block is not distributed], distributed


def run_python(*arguments):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
