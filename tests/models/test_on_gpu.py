"""The jobs of docs/models.md with the model on a GPU, beside the same on the CPU.

Needs an AMD MI355X or an NVIDIA Hopper GPU, and downloads nothing.
"""

import copy
import functools

import peft
import pytest
import torch
from safetensors.torch import load_file

from mxfp4_mm import MXFP4Config, convert, export, load_pretrained
from mxfp4_mm._models import layers
from tests.models.support import CHECKPOINTS, INPUT_IDS, tiny

pytestmark = pytest.mark.gpu

TOKENS = torch.randint(3, 96, (4, 2, 32), generator=torch.Generator().manual_seed(0))
MODELS = pytest.mark.parametrize("kind", ["llama", "mixtral"])
RECIPES = pytest.mark.parametrize("activations", ["bf16", "mxfp4"])


def plain_model(kind):
    return tiny(kind, intermediate_size=128, num_hidden_layers=1)


@torch.no_grad()
def logits(model, input_ids=INPUT_IDS):
    return model(input_ids.to(model.device)).logits.float().cpu()


def error(got, expected):
    return (got - expected).norm() / expected.norm()


def assert_generates_on_the_gpu(model):
    assert {x.device.type for x in (*model.parameters(), *model.buffers())} == {"cuda"}
    tokens = model.generate(INPUT_IDS.cuda(), min_new_tokens=2, max_new_tokens=2, do_sample=False)
    assert tokens.shape == (len(INPUT_IDS), INPUT_IDS.shape[1] + 2)


@MODELS
@RECIPES
def test_a_model_calibrated_there_is_as_good_and_comes_back(kind, activations, tmp_path):
    plain = plain_model(kind)
    mask = torch.ones_like(TOKENS[0]).index_fill(1, torch.tensor([31]), 0)
    batches = [TOKENS[0], TOKENS[1].cuda(), {"input_ids": TOKENS[2], "attention_mask": mask}]
    on_cpu, model = (
        convert(copy.deepcopy(plain).to(device), activations=activations, calibration=batches)
        for device in ("cpu", "cuda")
    )
    assert repr(model) == repr(on_cpu)
    got, usual, expected = (logits(each, TOKENS[3]) for each in (model, on_cpu, plain))
    assert error(got, expected) < 1.25 * error(usual, expected)
    assert_generates_on_the_gpu(model)
    for write in (type(model).save_pretrained, export):
        write(model, folder := tmp_path / write.__name__)
        assert torch.equal(logits(load_pretrained(folder, device_map="cuda"), TOKENS[3]), got)


@MODELS
@RECIPES
def test_quantising_while_loading_there_gives_the_cpus_codes(kind, activations, tmp_path):
    plain = plain_model(kind)
    plain.save_pretrained(tmp_path)
    load = functools.partial(type(plain).from_pretrained, tmp_path, use_kernels=False)
    model = load(quantization_config=MXFP4Config(activations=activations), device_map="cuda")
    expected = convert(load(), activations=activations).cuda()
    assert torch.equal(logits(model), logits(expected))
    assert_generates_on_the_gpu(model)


@MODELS
@RECIPES
def test_an_adapter_trains_loads_and_merges_there(kind, activations, tmp_path):
    base = convert(plain_model(kind), activations=activations, calibration=TOKENS.unbind()).cuda()
    base.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    losses = []
    for _ in range(4):
        losses.append(model(INPUT_IDS.cuda(), labels=INPUT_IDS.cuda()).loss)
        losses[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    assert losses[-1] < losses[0] - 0.05
    assert_generates_on_the_gpu(base)

    model.save_pretrained(tmp_path / "adapter")
    loaded = load_pretrained(tmp_path / "base", device_map="cuda")
    loaded.load_adapter(tmp_path / "adapter")
    for each in (model, loaded):  # W4A4 magnifies a difference in the last bit
        for layer in layers.named(each, layers.QUANTISED).values():
            layer.activations = "bf16"
    expected = logits(model)
    assert error(logits(loaded), expected) < 0.02
    model.dequantize()
    merged = model.merge_and_unload()
    assert "MXFP4" not in repr(merged)
    assert error(logits(merged), expected) < 0.02


@pytest.mark.parametrize("name", ["gpt-oss", "ct-moe", "quark-moe"])
def test_other_producers_mixtures_give_their_logits_there(name):
    model = load_pretrained(CHECKPOINTS / name, device_map="cuda")
    assert_generates_on_the_gpu(model)
    for layer in layers.named(model, layers.QUANTISED).values():
        layer.activations = "bf16"  # W4A4's logits are chaotic
    stored = load_file(CHECKPOINTS / name / "expected.safetensors")
    expected = stored["logits_weight_only" if name == "quark-moe" else "logits"]
    assert error(logits(model, stored["input_ids"]), expected) < 0.02
