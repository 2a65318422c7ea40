"""from_pretrained with an MXFP4Config gives the model that convert gives."""

import pytest
import torch
import transformers

from mxfp4_mm import MXFP4Config, MXFP4Experts, convert, load_pretrained
from tests.models import architectures
from tests.models.support import logits, quantised, tiny


@pytest.mark.parametrize(
    ("kind", "stored", "loaded", "options"),
    [
        ("llama", torch.bfloat16, "auto", {}),
        ("llama", torch.float32, torch.bfloat16, {"activations": "mxfp4", "include": "lm_head"}),
        ("gpt2", torch.float32, "auto", {"skip": ["h.1.attn"], "exact": False}),
        ("t5", torch.float32, torch.float16, {}),  # keeps some layers in float32
        ("llava", torch.bfloat16, "auto", {}),  # renames
        ("nomic", torch.bfloat16, "auto", {"skip": "q_proj"}),  # splits
        ("mixtral", torch.bfloat16, "auto", {"skip": "layers.0.mlp"}),  # stacks
        ("mixtral", torch.float32, torch.bfloat16, {"activations": "mxfp4"}),
    ],
)
def test_it_gives_converts_logits_and_summary(kind, stored, loaded, options, tmp_path, capsys):
    def last_summary():
        return capsys.readouterr().err.rpartition("Converted")[2]

    plain = tiny(kind, stored)
    plain.save_pretrained(tmp_path / "plain", max_shard_size="50KB")
    load = type(plain).from_pretrained
    expected = convert(load(tmp_path / "plain", dtype=loaded), **options)
    summary = last_summary()
    model = load(tmp_path / "plain", dtype=loaded, quantization_config=MXFP4Config(**options))
    assert last_summary() == summary
    assert repr(model) == repr(expected)
    assert torch.equal(logits(model), logits(expected))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load_pretrained(tmp_path / "saved")), logits(expected))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_a_pickled_checkpoint_is_quantised_too(kind, tmp_path):
    plain = tiny(kind)
    plain.config.save_pretrained(tmp_path)
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    model = type(plain).from_pretrained(tmp_path, quantization_config=MXFP4Config())
    assert torch.equal(logits(model), logits(convert(type(plain).from_pretrained(tmp_path))))


@pytest.mark.parametrize("model_type", ["gpt_oss", "ergo", "qwen3_vl_moe", "granitemoe"])
def test_experts_in_other_layouts_are_packed_as_they_are_read(model_type, tmp_path, monkeypatch):
    plain = architectures.build(model_type)
    plain.save_pretrained(tmp_path)
    expected = convert(type(plain).from_pretrained(tmp_path))
    monkeypatch.delattr(MXFP4Experts, "from_module")  # that would take them from a loaded module
    model = type(plain).from_pretrained(tmp_path, quantization_config=MXFP4Config())
    assert "MXFP4Experts" in repr(model)
    assert torch.equal(architectures.output(model), architectures.output(expected))


def test_an_automatic_device_map_counts_on_packed_sizes(tmp_path):
    plain = tiny("llama")
    plain.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        quantization_config=MXFP4Config(),
        device_map="auto",
        max_memory={"cpu": plain.get_memory_footprint() * 2 // 3},
    )
    assert "disk" not in getattr(model, "hf_device_map", {}).values()
    assert len(quantised(model)) == 14


def test_a_layer_that_the_checkpoint_lacks_stays_plain(tmp_path, capsys):
    transformers.BertForMaskedLM(tiny("bert").config).save_pretrained(tmp_path)
    model = transformers.BertModel.from_pretrained(tmp_path, quantization_config=MXFP4Config())
    assert type(model.pooler.dense) is torch.nn.Linear
    assert "Left pooler.dense: the checkpoint lacks it" in capsys.readouterr().err


def test_bad_options_and_a_quantised_checkpoint_are_named(tmp_path):
    with pytest.raises(ValueError, match="activations is 'fp8'"):
        MXFP4Config(activations="fp8")
    model = tiny("llama")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="skip holds 'dwon_proj'"):
        type(model).from_pretrained(tmp_path, quantization_config=MXFP4Config(skip="dwon_proj"))
    convert(model).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="The model is quantized"):
        type(model).from_pretrained(tmp_path, quantization_config=MXFP4Config())
