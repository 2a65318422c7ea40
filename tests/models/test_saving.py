"""save_pretrained and back, and what earlier versions saved."""

import copy
import itertools
import json
import os
import pickle
import zipfile

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from mxfp4_mm import MXFP4Linear, convert, load_pretrained
from tests.models import architectures
from tests.models.support import INPUT_IDS, ROOT, changed, logits, quantised, run_python, tiny

FORMAT_2 = ROOT / "tests" / "data" / "format-2"


def swap_by_hand(model):
    for name, module in list(model.model.named_modules()):
        if isinstance(module, nn.Linear):
            model.model.set_submodule(name, MXFP4Linear.from_linear(module))
    return model


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("llama", torch.bfloat16, {}),
        ("llama", torch.float16, {"activations": "bf16", "exact": False, "include": "lm_head"}),
        ("gpt2", torch.float32, {"skip": "h.1.attn"}),
        ("t5", torch.float32, {"activations": "bf16"}),
        ("t5", torch.bfloat16, {"include": "lm_head"}),
        ("bert", torch.float32, {}),
        ("mixtral", torch.float32, {}),
        ("jetmoe", torch.float32, {}),
        ("llava", torch.bfloat16, {"skip": "vision_tower"}),
        ("nomic", torch.bfloat16, {"skip": "k_proj"}),
    ],
)
def test_a_converted_model_comes_back_the_same(kind, dtype, options, tmp_path):
    model = convert(tiny(kind, dtype), verbose=False, **options)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    for load in (load_pretrained, type(model).from_pretrained):
        loaded = load(tmp_path)
        assert repr(quantised(loaded)) == repr(quantised(model))
        assert torch.equal(logits(loaded), logits(model))
    if model.can_generate():
        assert torch.equal(*(m.generate(INPUT_IDS, max_new_tokens=2) for m in (loaded, model)))


def test_a_layer_that_transformers_keeps_in_float32_stays_so(tmp_path):
    tiny("t5").save_pretrained(tmp_path / "plain")
    model = transformers.T5ForConditionalGeneration.from_pretrained(
        tmp_path / "plain", dtype=torch.float16
    )
    convert(model, verbose=False).save_pretrained(tmp_path / "converted")
    loaded = load_pretrained(tmp_path / "converted")
    assert loaded.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert torch.equal(logits(loaded), logits(model))


def test_layers_swapped_or_changed_by_hand_are_saved_too(tmp_path):
    model = swap_by_hand(tiny("llama"))
    for activations in ("mxfp4", "bf16"):
        model.model.layers[0].mlp.up_proj.activations = activations
        model.save_pretrained(tmp_path)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert torch.equal(logits(loaded), logits(model))


def test_the_saved_tensors_load_into_layers_swapped_by_hand(tmp_path):
    model, other = (swap_by_hand(tiny("llama")) for _ in range(2))
    model.save_pretrained(tmp_path)
    keys = other.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["lm_head.weight"], [])
    assert torch.equal(logits(other), logits(model))


@pytest.mark.parametrize("has_recipes", [False, True])
def test_a_folder_with_a_bare_state_dict_opens(has_recipes, tmp_path):
    model = tiny("llama")
    model.save_pretrained(tmp_path)
    state = swap_by_hand(model).state_dict()
    del state["lm_head.weight"]
    for name, layer in () if has_recipes else quantised(model).items():
        del state[f"{name}._extra_state"]  # as in format 1
        layer.activations = "mxfp4"
    save_file(state, tmp_path / "model.safetensors")
    assert torch.equal(logits(load_pretrained(tmp_path)), logits(model))


def test_the_body_loads_without_its_head(tmp_path):
    model = convert(tiny("llama"), verbose=False)
    model.save_pretrained(tmp_path)
    body = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(body(INPUT_IDS)[0], model.model(INPUT_IDS)[0])


def test_a_model_that_shares_a_converted_ones_configuration_saves_as_it_is(tmp_path):
    converted = convert(tiny("llama"), verbose=False)
    plain = type(converted)._from_config(converted.config).eval()
    plain.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert torch.equal(logits(type(plain).from_pretrained(tmp_path)), logits(plain))
    converted.save_pretrained(tmp_path)
    assert torch.equal(logits(load_pretrained(tmp_path)), logits(converted))


@pytest.mark.parametrize("settings", [None, {"quant_method": "gptq"}])
def test_a_model_without_our_layers_is_saved_as_transformers_alone_would(settings, tmp_path):
    model = tiny("llava")
    model.config.quantization_config = settings
    model.save_pretrained(tmp_path / "with")
    type(model).save_pretrained.__wrapped__(model, tmp_path / "without")
    with_us, without = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("with", "without")
    )
    assert with_us == without


def test_a_save_that_we_refuse_leaves_the_earlier_one_whole(tmp_path):
    model = swap_by_hand(tiny("llama"))
    model.save_pretrained(tmp_path)
    model.config.quantization_config = {"quant_method": "gptq"}
    with pytest.raises(ValueError, match="already quantised by 'gptq'"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(load_pretrained(tmp_path)), logits(model))


def test_a_loaded_model_can_be_copied_and_pickled():
    model = load_pretrained(FORMAT_2)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(duplicate), logits(model))


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_folder_opens_whole_and_its_tensors_are_written_the_same_today(version, tmp_path):
    stored = FORMAT_2.with_name(f"format-{version}")
    model = load_pretrained(stored)
    assert torch.equal(logits(model), load_file(stored / "result.safetensors")["logits"])
    model.save_pretrained(tmp_path)
    folders = stored, tmp_path
    old, new = (json.loads((folder / "config.json").read_text()) for folder in folders)
    assert new["quantization_config"] == old["quantization_config"] | {"version": 3}
    torch.testing.assert_close(
        *(load_file(folder / "model.safetensors") for folder in folders), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.update(version=4), r"version 4 .* upgrade"),
        (
            lambda x: x["rotations"][0]["layers"].append("model.attn"),
            "lists model.attn, which is no",
        ),
        (
            lambda x: x["rotations"][0]["layers"].append("model.norm"),
            "model.norm, which is no linear",
        ),
        (lambda x: x["rotations"][0].update(divisor=0), "the divisor 0"),
        (lambda x: x["rotations"].append(x["rotations"][0]), "twice among its rotations"),
        (
            lambda x: x["groups"][1]["layers"].extend(x["groups"][0]["layers"]),
            "twice among its groups",
        ),
        (lambda x: x["groups"][0]["layers"].append("model.q"), "lists model.q, which is no"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(change, message, tmp_path):
    changed(FORMAT_2, tmp_path, lambda settings, tensors: change(settings))
    for load in (load_pretrained, transformers.AutoModelForCausalLM.from_pretrained):
        with pytest.raises(ValueError, match=message):
            load(tmp_path)


def test_a_layer_that_is_kept_in_float32_is_so_in_a_float16_load_too(tmp_path):
    model = tiny("t5")
    for name, layer in model.named_modules():
        if name.endswith(".wo"):
            layer.weight.data *= 1e5  # as in the real T5, its results pass float16's largest
    convert(model, verbose=False).save_pretrained(tmp_path)
    got, expected = logits(load_pretrained(tmp_path, dtype=torch.float16)), logits(model).float()
    assert (got - expected).norm() < 0.03 * expected.norm()


def test_each_tower_opens_from_the_folder_of_the_whole_model(tmp_path):
    model = convert(architectures.build("clip"), verbose=False)
    model.save_pretrained(tmp_path)
    for name, tower in (("Text", model.text_model), ("Vision", model.vision_model)):
        loaded = getattr(transformers, f"CLIP{name}Model").from_pretrained(tmp_path)
        assert torch.equal(architectures.output(loaded), architectures.output(tower))


def test_a_state_dict_that_is_given_is_what_is_saved(tmp_path):
    model = convert(tiny("llama"), verbose=False)
    other = convert(tiny("llama"), activations="mxfp4", verbose=False)
    model.save_pretrained(tmp_path, True, other.state_dict())
    assert torch.equal(logits(load_pretrained(tmp_path)), logits(other))
    for state in (tiny("llama").state_dict(), other.state_dict() | {"x.b_shuffle": torch.ones(1)}):
        with pytest.raises(ValueError, match="state_dict"):
            model.save_pretrained(tmp_path, state_dict=state)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("moves", [None, 1, 4, 6])
def test_a_failed_save_leaves_the_folder_as_it_was(moves, tmp_path, monkeypatch):
    """The disk fills up while the weights are written, or Ctrl-C comes as files are moved."""
    source, replace, count = tmp_path / "source", os.replace, itertools.count()
    tiny("llama").save_pretrained(source, max_shard_size="80KB")
    model = convert(transformers.LlamaForCausalLM.from_pretrained(source), verbose=False)
    before = contents(tmp_path)

    def full_disk(*arguments, **options):
        raise OSError("No space left on device")

    def interrupted(*paths):
        if next(count) == moves:
            raise KeyboardInterrupt
        replace(*paths)

    if moves is None:
        monkeypatch.setattr("transformers.modeling_utils.safe_save_file", full_disk)
    else:
        monkeypatch.setattr(os, "replace", interrupted)
    for folder in [source] if moves else [source, tmp_path / "new" / "deeper"]:
        with pytest.raises((OSError, KeyboardInterrupt)):
            model.save_pretrained(folder)
        assert contents(tmp_path) == before


def test_a_save_removes_the_weights_that_it_outdates_and_no_other_file(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    others = {"tokenizer.json", "model.fp16.safetensors", "result.safetensors"}
    for name in others:
        (tmp_path / name).touch()
    for size in ("20KB", "1GB"):
        model = convert(tiny("llama"), verbose=False)
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert torch.equal(logits(load_pretrained(tmp_path)), logits(model))
    own = {"config.json", "generation_config.json", "model.safetensors"}
    assert set(os.listdir(tmp_path)) == own | others
    with pytest.raises(NotADirectoryError, match="is a file"):
        model.save_pretrained(tmp_path / "config.json")


CHECK_FORMAT_2 = """
from tests.models.support import load_file, logits
result = load_file("tests/data/format-2/result.safetensors")["logits"]
print(logits(AutoModelForCausalLM.from_pretrained("tests/data/format-2")).equal(result))
"""


def test_a_new_process_needs_only_to_import_the_package():
    program = """
import sys, mxfp4_mm
print("transformers" in sys.modules)
from transformers import AutoModelForCausalLM
"""
    assert run_python("-c", program + CHECK_FORMAT_2).split() == ["False", "True"]


@pytest.mark.slow
def test_without_the_package_loading_fails_and_importing_it_late_is_enough():
    program = """
from transformers import AutoModelForCausalLM
try:
    AutoModelForCausalLM.from_pretrained("tests/data/format-2")
except RuntimeError:
    print("refused")
import mxfp4_mm
"""
    assert run_python("-c", program + CHECK_FORMAT_2).split() == ["refused", "True"]


@pytest.mark.parametrize(("version", "warnings"), [("4.57.0", 0), ("9.0.0", 1)])
def test_a_transformers_that_we_cannot_register_with_still_imports(version, warnings, tmp_path):
    with zipfile.ZipFile(tmp_path / "packages.zip", "w") as packages:
        packages.writestr("transformers/__init__.py", f"__version__ = {version!r}")
        packages.writestr("transformers/modeling_utils.py", "")
    program = """
import sys, warnings, mxfp4_mm
sys.path.insert(0, sys.argv[1])
with warnings.catch_warnings(record=True) as caught:
    import transformers.modeling_utils as models
print(type(models.__loader__).__name__, sum("could not register" in str(w) for w in caught))
"""
    output = run_python("-c", program, tmp_path / "packages.zip")
    assert output.split() == ["zipimporter", str(warnings)]


def test_the_package_imports_without_transformers_or_triton_and_names_what_is_missing():
    program = """
import sys
sys.modules["transformers"] = sys.modules["safetensors"] = sys.modules["triton"] = None
import mxfp4_mm, torch
print(type(mxfp4_mm.convert(torch.nn.Sequential(torch.nn.Linear(3, 5)))[0]).__name__)
try:
    mxfp4_mm.load_pretrained("anything")
except ImportError as error:
    print(error)
"""
    output = run_python("-c", program)
    assert output.startswith("MXFP4Linear")
    assert "pip install --upgrade transformers" in output
