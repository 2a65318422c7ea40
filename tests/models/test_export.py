"""export: a checkpoint that the real compressed-tensors library opens, without this package."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mxfp4_mm import convert, export, load_pretrained
from mxfp4_mm._rotation import Rotation, hadamard
from tests.models import architectures
from tests.models.support import CHECKPOINTS, INPUT_IDS, QUARK, ROOT, logits, run_python, tiny

TOKENS = torch.randint(96, (4, 32), generator=torch.Generator().manual_seed(0))


def llama(**options):
    return convert(tiny("llama", intermediate_size=96), verbose=False, **options)


def qwen():
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_attention_heads": 4}
    config = transformers.Qwen3MoeConfig(**sizes, vocab_size=96, num_hidden_layers=1, num_experts=8)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def with_other_rotations():
    model = llama()
    first, second = model.model.layers
    first.mlp.up_proj.input_rotation = Rotation(hadamard(16).matrix.sign().roll(3, 0))
    second.mlp.up_proj.input_rotation = Rotation(torch.linalg.qr(torch.randn(32, 32)).Q)
    return model


MODELS = {
    "weights only": llama,
    "two recipes": lambda: convert(llama(activations="mxfp4", skip=["0.mlp"]), skip="up_proj"),
    "calibrated": lambda: llama(activations="mxfp4", calibration=[TOKENS]),
    "other rotations": with_other_rotations,
    "from quark": lambda: load_pretrained(CHECKPOINTS / QUARK),
    "tied head": lambda: convert(tiny("llama"), include="lm_head", skip="down_proj"),
    "renamed": lambda: convert(tiny("llava"), skip="vision_tower"),
    "joined": lambda: convert(tiny("nomic"), skip="k_proj"),
    "mixture": lambda: convert(tiny("mixtral")),
    "some experts": lambda: convert(tiny("mixtral"), skip="layers.0.mlp"),
    "experts' own recipe": lambda: convert(convert(qwen(), skip="experts", activations="mxfp4")),
    "rotated experts": lambda: convert(tiny("mixtral"), activations="mxfp4", calibration=TOKENS),
    "gpt-oss": lambda: load_pretrained(CHECKPOINTS / "gpt-oss"),
}
REFUSED = dict.fromkeys(["calibrated", "other rotations", "rotated experts"], "its rotations")
REFUSED |= {"gpt-oss": "its experts"}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """By name, each folder and the logits of the model that it came from."""
    root, found = tmp_path_factory.mktemp("exported"), {}
    for name, make in MODELS.items():
        torch.manual_seed(0)
        model = make()
        export(model, root / name)
        assert model.config.to_dict()["quantization_config"]["quant_method"] == "mxfp4_mm"
        found[name] = root / name, logits(model)
    save_file({"input_ids": INPUT_IDS}, root / "input.safetensors")
    run_python(ROOT / "tests/models/open_exported.py", *(folder for folder, _ in found.values()))
    return found


@pytest.mark.parametrize("name", MODELS)
def test_transformers_alone_gives_our_logits_and_so_does_our_loader(exported, name):
    folder, expected = exported[name]
    theirs = load_file(folder / "logits.safetensors")["logits"]
    assert (theirs - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(logits(load_pretrained(folder)), expected)


def test_transformers_refuses_just_those_that_it_would_get_wrong_by_default(exported):
    files = {name: folder / "refusal.txt" for name, (folder, _) in exported.items()}
    assert {name for name, file in files.items() if file.exists()} == REFUSED.keys()
    for name, words in REFUSED.items():
        assert words in files[name].read_text()


def test_tensors_have_the_names_that_servers_know(exported):
    folder, _ = exported["renamed"]
    prefix = "language_model.model.layers.0.mlp.up_proj"
    assert {f"{prefix}.weight_packed", f"{prefix}.weight_scale"} < load_file(
        folder / "model.safetensors"
    ).keys()
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert {"lm_head", "language_model.lm_head"} < set(settings["ignore"])
    for name in ("mixture", "some experts"):
        tensors = load_file(exported[name][0] / "model.safetensors")
        assert "model.layers.1.block_sparse_moe.experts.1.w3.weight_packed" in tensors
    tensors = load_file(exported["gpt-oss"][0] / "model.safetensors")
    assert "model.layers.1.mlp.experts.1.gate_proj.bias" in tensors


def test_experts_come_back_where_the_makers_names_would_mix_them_up(tmp_path):
    model = convert(architectures.build("hy_v4"), verbose=False)
    export(model, tmp_path)
    assert architectures.output(load_pretrained(tmp_path)).equal(architectures.output(model))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tiny("llama"), ValueError, "no MXFP4 layer"),
        (lambda: torch.nn.Linear(1, 1), TypeError, "must be a transformers model"),
        (lambda: convert(tiny("llama")), ValueError, "down_proj, whose 100 inputs"),
        (lambda: convert(tiny("gpt2")), ValueError, "c_attn, which is a Conv1D"),
        (lambda: convert(tiny("t5"), include="lm_head"), ValueError, "always ties it"),
        (lambda: load_pretrained(CHECKPOINTS / "quark-awq"), ValueError, "scales of .*act_fn"),
        (lambda: convert(tiny("mixtral", intermediate_size=40)), ValueError, "whose 40 inputs"),
        (lambda: peft.get_peft_model(llama(), peft.LoraConfig()), ValueError, "has an adapter"),
    ],
)
def test_what_the_format_cannot_express_is_an_error(make, error, message, tmp_path):
    with pytest.raises(error, match=message):
        export(make(), tmp_path / "exported")
    assert not list(tmp_path.iterdir())
