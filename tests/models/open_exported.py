"""Open each exported folder in plain transformers, and store its logits beside it.

If transformers refuses a folder, store its words too, and do what they leave to the caller.
"""

import contextlib
import json
import re
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from compressed_tensors.transform import TransformConfig, apply_transform_config
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.core_model_loading import WeightConverter
from transformers.monkey_patching import clear_patch_mapping, register_patch_mapping

MAKERS_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def as_linear_layers(stacked_class):
    """The library sees only linear layers, so llmcompressor too swaps the class of the experts."""

    class Experts(nn.ModuleList):
        def __init__(self, config):
            stacked = stacked_class(config)
            down = stacked.down_proj.mT if stacked.is_transposed else stacked.down_proj
            count, *sizes = down.shape
            sizes = {"gate_proj": sizes, "up_proj": sizes, "down_proj": sizes[::-1]}
            super().__init__(
                nn.ModuleDict({name: nn.Linear(*x, stacked.has_bias) for name, x in sizes.items()})
                for _ in range(count)
            )
            self.gate, self.axis = stacked._apply_gate, 1 if stacked.is_concatenated else 2

        def forward(self, x, index, weights):
            total = torch.zeros_like(x, dtype=torch.float32)
            for i, own in enumerate(self):
                rows = torch.stack([own.gate_proj(x), own.up_proj(x)], self.axis).flatten(1)
                rows = own.down_proj(self.gate(rows.float()).to(x.dtype))
                total += rows * (weights.float() * (index == i)).sum(1, keepdim=True)
            return total.to(x.dtype)

    return Experts


@contextlib.contextmanager
def experts_unstacked(model_class, config):
    with torch.device("meta"):
        classes = {type(x) for x in model_class(config).modules() if hasattr(x, "has_gate")}
    register_patch_mapping({cls.__name__: as_linear_layers(cls) for cls in classes})
    usual = transformers.modeling_utils.get_model_conversion_mapping

    def only_renamings(*arguments):
        return [step for step in usual(*arguments) if not isinstance(step, WeightConverter)]

    with mock.patch("transformers.modeling_utils.get_model_conversion_mapping", only_renamings):
        yield {rf"\.{old}\.": f".{new}." for old, new in MAKERS_NAMES.items()}
    clear_patch_mapping()


def opened_by_hand(model_class, folder):
    config = transformers.AutoConfig.from_pretrained(folder, transformers_weights=None)
    transforms = config.quantization_config["transform_config"]
    with experts_unstacked(model_class, config) as key_mapping:
        model, report = model_class.from_pretrained(
            folder, transformers_weights=None, key_mapping=key_mapping, output_loading_info=True
        )
    if transforms:
        apply_transform_config(model, TransformConfig.model_validate(transforms))
    stored = load_file(folder / "model.safetensors")
    for key in list(report["unexpected_keys"]):
        matrix = model.get_parameter(key)
        if key in stored:
            matrix.data = stored[key]
        else:  # renamed, but the library has made the same one
            ending = re.search(r"\.r\d+_input\.weight$", key)[0]
            assert all(x.equal(matrix) for name, x in stored.items() if name.endswith(ending))
        report["unexpected_keys"].remove(key)
    return model, report


for folder in map(Path, sys.argv[1:]):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model_class = getattr(transformers, name)
    try:
        model, report = model_class.from_pretrained(folder, output_loading_info=True)
    except ValueError as refusal:
        (folder / "refusal.txt").write_text(str(refusal))
        model, report = opened_by_hand(model_class, folder)
    assert not any(report.values()), report
    input_ids = load_file(folder.parent / "input.safetensors")["input_ids"]
    with torch.no_grad():
        save_file({"logits": model(input_ids).logits}, folder / "logits.safetensors")
assert "mxfp4_mm" not in sys.modules
