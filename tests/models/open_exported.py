"""Open each exported folder in plain transformers, and store its logits beside it."""

import json
import sys
from pathlib import Path

import torch
import transformers
from compressed_tensors.transform import TransformConfig, apply_transform_config
from safetensors.torch import load_file, save_file

for folder in map(Path, sys.argv[1:]):
    config = json.loads((folder / "config.json").read_text())
    model_class = getattr(transformers, config["architectures"][0])
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], report
    if transforms := config["quantization_config"]["transform_config"]:
        # transformers leaves these to the caller.
        apply_transform_config(model, TransformConfig.model_validate(transforms))
        stored = load_file(folder / "model.safetensors")
        for key in report["unexpected_keys"]:
            model.get_parameter(key).data = stored[key]
    else:
        assert not report["unexpected_keys"], report
    input_ids = load_file(folder.parent / "input.safetensors")["input_ids"]
    with torch.no_grad():
        save_file({"logits": model(input_ids).logits}, folder / "logits.safetensors")
assert "mxfp4_mm" not in sys.modules
