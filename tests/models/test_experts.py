"""Mixtures of experts through convert, save and load, and other producers' checkpoints of them."""

import copy
import io
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

import mxfp4_mm
from mxfp4_mm import MXFP4Experts, convert, load_pretrained
from mxfp4_mm._experts import plain_weights
from mxfp4_mm._models import layers
from mxfp4_mm._rotation import hadamard
from tests.models import architectures
from tests.models.support import CHECKPOINTS, ROOT, changed, logits, tiny

EXPERTS = "model.layers.0.mlp.experts"
# Each has something of its own: the kernels' gate for it, or None for its own function.
KINDS = {
    "gpt_oss": MXFP4Experts.Gate("silu", True, 1.702, 7.0, 1.0),  # transposed, with biases
    "gemma4_text": MXFP4Experts.Gate("gelu_tanh"),
    "nemotron_h": None,  # no gate
    "ergo": None,  # a norm after each expert, with weights for each
}


def packed(model):
    return layers.named(model, MXFP4Experts)


def built(model_type):
    if model_type != "gemma4_text":
        return architectures.build(model_type)
    settings = architectures.small_settings(transformers.Gemma4TextConfig())
    settings |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    config = transformers.Gemma4TextConfig(**settings, moe_intermediate_size=40)
    return transformers.Gemma4TextModel(config).eval()


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")  # Ergo's
@pytest.mark.parametrize("model_type", KINDS)
def test_packed_experts_compute_what_their_module_does_on_the_rounded_weights(model_type):
    plain = next(iter(layers.experts(built(model_type)).values()))
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.5)  # so that gpt-oss's limit is reached
    layer = MXFP4Experts.from_module(plain)
    assert layer.gate == KINDS[model_type]
    for name in plain_weights(plain):
        getattr(plain, name).data = getattr(layer, name).clone()
    tokens = torch.randn(9, 64), torch.randint(4, (9, 2)), torch.rand(9, 2)
    expected, got = plain(*tokens), layer(*tokens)
    assert (got - expected).norm() < 2**-6 * expected.norm()

    torch.save(layer, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert all(run(*tokens).equal(got) for run in (pickled, copy.deepcopy(layer), compiled))


def test_convert_packs_experts_unless_they_are_skipped(capsys):
    model = tiny("mixtral")
    count = model.num_parameters()
    assert [*packed(convert(model, skip="layers.1.mlp.experts"))] == [EXPERTS]
    assert "Left model.layers.1.mlp.experts: named in `skip`" in capsys.readouterr().err
    assert model.num_parameters() == count


def test_saving_keeps_recipes_rotations_and_a_given_state(tmp_path):
    model = convert(tiny("mixtral", intermediate_size=40), skip="layers.1")
    convert(model, activations="mxfp4")
    packed(model)[EXPERTS].gate_up_proj_input_rotation = hadamard(32)
    packed(model)[EXPERTS].down_proj_input_rotation = hadamard(8)
    expected, state = logits(model), copy.deepcopy(model.state_dict())
    model.save_pretrained(tmp_path / "own")
    other = convert(tiny("mixtral", intermediate_size=40))
    other.save_pretrained(tmp_path / "given", state_dict=state)
    assert not logits(other).equal(expected)
    assert logits(load_pretrained(tmp_path / "given")).equal(expected)
    assert logits(type(model).from_pretrained(tmp_path / "own")).equal(expected)


def error_of(model, folder, key="logits"):
    stored = load_file(folder / "expected.safetensors")
    with torch.no_grad():
        return (model(stored["input_ids"]).logits - stored[key]).norm() / stored[key].norm()


def test_the_stored_format_opens():
    folder = ROOT / "tests/data/format-3-experts"
    model = load_pretrained(folder)
    assert [layer.activations for layer in packed(model).values()] == ["bf16", "mxfp4"]
    stored = load_file(folder / "result.safetensors")
    for name, layer in packed(model).items():
        got = layer(stored["hidden"], stored["index"], stored["weights"])
        torch.testing.assert_close(got, stored[name], rtol=2**-7, atol=0)


@pytest.mark.parametrize("name", ["gpt-oss", "ct-moe", "quark-moe"])
def test_other_producers_experts_give_their_logits_and_are_never_decoded(
    name, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.delattr(mxfp4_mm._formats, "_dequantize")
        model = load_pretrained(CHECKPOINTS / name)
    model.save_pretrained(tmp_path)
    assert logits(load_pretrained(tmp_path)).equal(logits(model))
    recipes = [layer.activations for layer in packed(model).values()]
    assert recipes == ["mxfp4" if name == "quark-moe" else "bf16"] * 2
    for layer in layers.named(model, layers.QUANTISED).values():
        layer.activations = "bf16"  # W4A4's logits are chaotic
    key = "logits_weight_only" if name == "quark-moe" else "logits"
    assert error_of(model, CHECKPOINTS / name, key) < 0.02


def test_the_makers_own_names_for_an_experts_layers_serve_too(tmp_path):
    def rename(_, tensors):
        own = {"gate": "w1", "up": "w3", "down": "w2"}
        for key in [key for key in tensors if ".experts." in key]:
            tensors[re.sub(r"(\w+)_proj", lambda x: own[x[1]], key)] = tensors.pop(key)

    model = load_pretrained(changed("ct-moe", tmp_path, rename))
    assert logits(model).equal(logits(load_pretrained(CHECKPOINTS / "ct-moe")))


def test_biased_interleaved_experts_may_be_stored_one_by_one(tmp_path):
    def as_quark_would(settings, tensors):
        quark = transformers.AutoConfig.from_pretrained(CHECKPOINTS / "quark-awq")
        settings.clear()
        settings.update(quark.quantization_config, exclude=["*self_attn*", "lm_head"])
        endings = {"blocks": "weight", "scales": "weight_scale", "bias": "bias"}
        for key in [key for key in tensors if ".experts." in key]:
            prefix, weight, ending = re.fullmatch(r"(.*)\.(\w+)_(\w+)", key).groups()
            for index, own in enumerate(tensors.pop(key)):
                own = own.flatten(1) if ending == "blocks" else own
                parts = {"gate_proj": own[::2], "up_proj": own[1::2]}
                for name, part in (parts if "gate" in weight else {weight: own}).items():
                    tensors[f"{prefix}.{index}.{name}.{endings[ending]}"] = (
                        part.contiguous().clone()
                    )

    model = load_pretrained(changed("gpt-oss", tmp_path, as_quark_would))
    assert logits(model).equal(logits(load_pretrained(CHECKPOINTS / "gpt-oss")))


def rotating(*experts):
    keys = (f"{EXPERTS}.{index}.down_proj.input_rotation" for index in experts)
    return lambda _, tensors: tensors.update({key: hadamard(32).matrix for key in keys})


def test_experts_take_the_rotation_that_all_of_them_have(tmp_path):
    layer = packed(load_pretrained(changed("quark-moe", tmp_path, rotating(0, 1, 2, 3))))[EXPERTS]
    assert layer.down_proj_input_rotation.matrix.equal(hadamard(32).matrix)


def without(key):
    return lambda _, tensors: tensors.pop(f"{EXPERTS}.{key}")


def copying(source, target):
    return lambda _, x: x.update({f"{EXPERTS}.{target}": x[f"{EXPERTS}.{source}"].clone()})


@pytest.mark.parametrize(
    ("source", "change", "words"),
    [
        ("gpt-oss", without("gate_up_proj_scales"), "lacks .*gate_up_proj_scales"),
        ("gpt-oss", without("down_proj_bias"), "lacks .*down_proj_bias"),
        ("gpt-oss", copying("down_proj_blocks", "gate_up_proj_blocks"), "blocks has shape"),
        ("quark-moe", without("2.up_proj.weight"), r"lacks .*2\.up_proj\.weight"),
        ("quark-moe", copying("0.up_proj.weight_scale", "0.up_proj.input_scale"), "input_scale"),
        ("quark-moe", copying("0.up_proj.weight_scale", "4.up_proj.weight_scale"), r"experts\.4"),
        ("quark-moe", lambda x, _: x["exclude"].append("*experts.1.*"), "not all quantised"),
        ("quark-moe", lambda x, _: x["exclude"].append("*experts*"), "does not say how"),
        ("quark-moe", rotating(1), "not all rotated in one way"),
    ],
)
def test_what_would_give_a_wrong_model_is_refused(source, change, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        load_pretrained(changed(source, tmp_path, change))
