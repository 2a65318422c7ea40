"""Run by torchrun: open each folder on all ranks, and store what each rank computes and holds."""

import contextlib
import sys
from pathlib import Path

import torch
import transformers
from transformers.distributed import DistributedConfig

from mxfp4_mm import MXFP4Config, load_pretrained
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
    embeddings = torch.ones(1, 4, model.config.hidden_size, dtype=model.dtype).cumsum(-1).sin()
    model(inputs_embeds=embeddings.requires_grad_()).logits.float().square().sum().backward()
    return {
        "logits": logits(model),
        "tokens": model.generate(INPUT_IDS, max_new_tokens=2),
        "gradient": embeddings.grad,
        "bytes": packed_bytes(model),
    }


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        try:
            result = run(folder)
        except ValueError as error:
            result = {"error": str(error)}
        torch.save(result, folder / f"rank-{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()
