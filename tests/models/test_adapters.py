"""LoRA through peft, with no step of ours, and `dequantize`."""

import copy

import peft
import pytest
import torch
from torch import nn

from mxfp4_mm import convert, load_pretrained
from tests.models import architectures
from tests.models.support import INPUT_IDS, ROOT, logits, quantised, tiny


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)


def assert_close(model, expected):
    assert (logits(model) - expected).norm() < 0.02 * expected.norm()


def train(model, steps):
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    losses = []
    for _ in range(steps):
        losses.append(model(INPUT_IDS, labels=INPUT_IDS).loss)
        losses[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    return losses


@pytest.mark.parametrize("activations", ["bf16", "mxfp4"])
def test_an_adapter_trains_saves_and_loads_onto_the_saved_model(activations, tmp_path):
    base = convert(tiny("llama"), activations=activations, verbose=False)
    base.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, lora())
    first, *_, last = train(model, 6)
    assert last < first - 0.2
    model.save_pretrained(tmp_path / "adapter")
    wrapped = peft.PeftModel.from_pretrained(
        load_pretrained(tmp_path / "base"), tmp_path / "adapter"
    )
    assert torch.equal(logits(wrapped), logits(model))

    loaded = load_pretrained(tmp_path / "base")
    loaded.load_adapter(tmp_path / "adapter")
    if activations == "bf16":  # this adapter is in bfloat16, and W4A4 magnifies the difference
        assert_close(loaded, logits(model))
    loaded.save_pretrained(tmp_path / "again")  # only the adapter, as for any model
    again = load_pretrained(tmp_path / "base")
    again.load_adapter(tmp_path / "again")
    assert torch.equal(logits(again), logits(loaded))


@pytest.mark.parametrize("use_dora", [False, True])
def test_the_adapters_gradients_are_those_on_the_dequantised_model(use_dora):
    base = peft.prepare_model_for_kbit_training(convert(tiny("llama"), verbose=False))
    model = peft.get_peft_model(base, lora(init_lora_weights=False, use_dora=use_dora))
    plain = copy.deepcopy(model)
    plain.dequantize()
    model.activation_checkpointing_enable()
    gradients = []
    for each in (plain, model):
        each.train()(INPUT_IDS, labels=INPUT_IDS).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad])
        )
    assert (gradients[1] - gradients[0]).norm() < 0.03 * gradients[0].norm()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("adapter_first", [False, True])
def test_an_adapter_merges_only_into_the_dequantised_model(kind, adapter_first, tmp_path):
    base = tiny(kind, torch.float32)
    config = lora(init_lora_weights=False, fan_in_fan_out=adapter_first and kind == "gpt2")
    if adapter_first:
        model = convert(peft.get_peft_model(base, config), verbose=False)
    else:
        model = peft.get_peft_model(convert(base, verbose=False), config)
    expected = logits(model.eval())
    with pytest.raises(RuntimeError, match=r"call `model.dequantize\(\)` first"):
        model.merge_and_unload()
    assert torch.equal(logits(model), expected)
    model.dequantize()
    model.merge_and_unload().save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert_close(type(base).from_pretrained(tmp_path), expected)


@pytest.mark.parametrize(
    ("model_type", "activations"), [("mixtral", "bf16"), ("gpt_oss", "bf16"), ("mixtral", "mxfp4")]
)
def test_an_adapter_on_experts_trains_loads_and_merges(model_type, activations, tmp_path):
    base = convert(architectures.build(model_type), activations=activations, verbose=False)
    base.save_pretrained(tmp_path / "base")
    before = logits(base)
    on_experts = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    options = {} if model_type == "mixtral" else on_experts | {"target_modules": []}
    model = peft.get_peft_model(base, lora(**options))
    if activations == "bf16":  # W4A4 magnifies a difference in the last bit
        assert_close(model, before)
    first, *_, last = train(model, 4)
    assert last < first - 0.05
    learnt = [p for name, p in model.named_parameters() if "experts" in name and "lora_B" in name]
    assert len(learnt) == 4
    assert all(p.any() for p in learnt)
    expected = logits(model)
    model.save_pretrained(tmp_path / "adapter")
    loaded = load_pretrained(tmp_path / "base")
    loaded.load_adapter(tmp_path / "adapter")
    assert_close(loaded, expected)
    if activations == "bf16":
        model.dequantize()
        merged = model.merge_and_unload()
        assert repr(merged) == repr(architectures.build(model_type))
        assert_close(merged, expected)


def test_dequantize_folds_rotations_into_plain_trainable_weights():
    model = load_pretrained(ROOT / "tests" / "data" / "format-2")
    for layer in quantised(model).values():
        layer.activations = "bf16"
    expected = logits(model)
    assert model.dequantize(torch.float32) is model
    assert "MXFP4" not in repr(model)
    assert "Rotation" not in repr(model)
    assert {(type(p), p.dtype) for p in model.parameters()} == {(nn.Parameter, torch.float32)}
    assert all(p.requires_grad for p in model.parameters())
    assert_close(model, expected)
    assert len(quantised(convert(model, verbose=False))) == 7
