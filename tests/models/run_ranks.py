"""Run by torchrun: open each folder on all ranks, and store what each rank computes and holds."""

import contextlib
import sys
from pathlib import Path

import torch
import transformers
from transformers.distributed import DistributedConfig

from mxfp4_mm import MXFP4Config, export, load_pretrained
from mxfp4_mm._models import layers
from tests.models.support import INPUT_IDS, logits, manuals_examples, packed_bytes


def run(folder):
    mixture = {"ep_size": 2} if "mixture" in folder.name else {}
    options = {"distributed_config": DistributedConfig(tp_size=2, **mixture)}
    if folder.name.startswith("plain"):
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(folder, quantization_config=MXFP4Config(), **options)
    elif folder.name == "converted":
        with contextlib.chdir(folder.parent):
            exec(manuals_examples()[1], names := {})
        model = names["model"]
    else:
        model = load_pretrained(folder, **options)
    model.save_pretrained(folder / "again")
    export(model, folder / "exported")
    return results(model)


def results(model):
    """W4A4 magnifies a difference in the last bit, so there each half of a block is tried alone."""
    block, found = model.model.layers[0], {"bytes": packed_bytes(model)}
    embeddings = torch.ones(1, 4, model.config.hidden_size, dtype=model.dtype).cumsum(-1).sin()
    with torch.no_grad():
        with block.self_attn.register_forward_hook(lambda *x: found.update(attention=x[-1][0])):
            logits(model)
        found["mlp"] = block.mlp(embeddings)[0]
    found["tokens"] = model.generate(INPUT_IDS, max_new_tokens=2)
    for layer in layers.named(model, layers.QUANTISED).values():
        layer.activations = "bf16"
    model(inputs_embeds=embeddings.requires_grad_()).logits.float().square().sum().backward()
    return found | {"logits": logits(model), "gradient": embeddings.grad}


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        try:
            result = run(folder)
        except ValueError as error:
            result = {"error": str(error)}
        torch.save(result, folder / f"rank-{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()
