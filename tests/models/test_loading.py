"""load_pretrained on other producers' checkpoints: the right model, or an error that says why."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import mxfp4_mm
from mxfp4_mm import load_pretrained
from tests.models.support import (
    CHECKPOINTS,
    QUARK,
    STORED,
    W4A4,
    W4A16,
    assert_stored_logits,
    changed,
    logits,
    quantised,
    tiny,
)

DOWN, UP = "model.layers.0.mlp.down_proj", "model.layers.1.mlp.up_proj"
MLP = "model.layers.0.mlp"
GLOBAL, GROUP = "global_quant_config", "config_groups.group_0"
QUARK_SETTINGS = json.loads((CHECKPOINTS / QUARK / "config.json").read_text())[
    "quantization_config"
]
WEIGHTS_ONLY = QUARK_SETTINGS[GLOBAL] | {"input_tensors": None}


@pytest.mark.parametrize(("name", "recipe"), [(QUARK, "w4a4"), (W4A4, "w4a4"), (W4A16, "w4a16")])
def test_a_checkpoint_gives_its_producers_logits_also_after_saving(name, recipe, tmp_path):
    model = load_pretrained(CHECKPOINTS / name)
    assert type(model).__name__ == "LlamaForCausalLM"
    assert len(quantised(model)) == 14
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_stored_logits(model, STORED[recipe])
    model.save_pretrained(tmp_path)
    assert_stored_logits(load_pretrained(tmp_path), STORED[recipe])


def test_a_layers_tensors_may_lie_in_different_shards(tmp_path):
    changed(QUARK, tmp_path, lambda config, tensors: None)
    tensors = load_file(tmp_path / "model.safetensors")
    shard_of = {key: f"{int(key.endswith('scale'))}.safetensors" for key in tensors}
    for shard in set(shard_of.values()):
        save_file({k: v for k, v in tensors.items() if shard_of[k] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": shard_of}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_stored_logits(load_pretrained(tmp_path), STORED["w4a4"])
    (tmp_path / "1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"1\.safetensors"):
        load_pretrained(tmp_path)


def test_no_quantised_weight_ever_exists_as_floats(monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # other threads would go unwatched
    shapes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.is_floating_point() and not result.is_meta:
                shapes.add(tuple(result.shape))
            return result

    with Watch():
        load_pretrained(CHECKPOINTS / W4A4)
    assert {shape for shape in shapes if len(shape) > 1} == {(96, 64)}  # the embedding


def test_options_reach_transformers():
    model = load_pretrained(
        CHECKPOINTS,
        subfolder=W4A16,
        dtype=torch.float32,
        attn_implementation="eager",
        use_cache=False,
        local_files_only=True,
    )
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.get_submodule(DOWN).weight.dtype == torch.float32
    torch.testing.assert_close(logits(model), STORED["w4a16"].float(), rtol=0, atol=0.1)


def test_transformers_fetches_kernels_from_its_hub_only_on_request(monkeypatch):
    fetched_for = []
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(
        "transformers.modeling_utils.kernelize", lambda model, **_: fetched_for.append(model)
    )
    load_pretrained(CHECKPOINTS / "gpt-oss").train()
    assert fetched_for == []
    model = load_pretrained(CHECKPOINTS / "gpt-oss", use_kernels=True)
    assert fetched_for == [model]


def test_scales_stored_as_e8m0_keep_their_bytes(tmp_path):
    def change(config, tensors):
        for key in [key for key in tensors if key.endswith("scale")]:
            tensors[key] = tensors[key].view(torch.float8_e8m0fnu)

    assert_stored_logits(load_pretrained(changed(QUARK, tmp_path, change)), STORED["w4a4"])


@pytest.mark.parametrize("source", [QUARK, W4A4])
def test_excluded_layers_and_layers_with_settings_of_their_own(source, tmp_path):
    def change(config, tensors):
        codes = tensors.pop(f"{DOWN}.weight" if source == QUARK else f"{DOWN}.weight_packed")
        tensors[f"{DOWN}.weight"] = mxfp4_mm.dequantize(codes, tensors.pop(f"{DOWN}.weight_scale"))
        if source == QUARK:
            config["exclude"].append("*.0.mlp.down*")
            config["layer_quant_config"] = {"*1.mlp.up_proj": WEIGHTS_ONLY}
        else:
            config["ignore"].append(r"re:.*\.0\.mlp\.down")
            own = {"input_activations": None, "targets": ["re:.*1.mlp.up_proj"]}
            config["config_groups"]["a"] = config["config_groups"]["group_0"] | own

    model = load_pretrained(changed(source, tmp_path, change))
    assert type(model.get_submodule(DOWN)) is nn.Linear
    assert [name for name, m in quantised(model).items() if m.activations == "bf16"] == [UP]
    expected = load_pretrained(CHECKPOINTS / source)
    expected.get_submodule(UP).activations = expected.get_submodule(DOWN).activations = "bf16"
    assert torch.equal(logits(model), logits(expected))


def as_quark_would_store(kind, folder, is_quantised, **settings):
    """Quantise a tiny model's stored tensors, whose names may differ from its layers'."""
    model = tiny(kind)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if is_quantised(key) and tensors[key].ndim == 2]:
        tensors[key], tensors[f"{key}_scale"] = mxfp4_mm.quantize(tensors[key])
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")
    model.config.quantization_config = QUARK_SETTINGS | settings
    model.config.save_pretrained(folder)
    del model.config.quantization_config
    return model


@pytest.mark.parametrize(
    ("exclude", "own"),
    [
        (["vision_tower.*", "multi_modal*", "language_model.lm_head"], "language_model.model.*"),
        (["model.vision_tower.*", "re:.*projector", "lm_head"], "model.language_model.*"),
    ],
    ids=["as stored", "as loaded"],
)
def test_settings_find_layers_that_transformers_renames(exclude, own, tmp_path):
    expected = as_quark_would_store(
        "llava",
        tmp_path,
        lambda key: key.startswith("language_model.model.layers"),
        exclude=exclude,
        layer_quant_config={own: WEIGHTS_ONLY},
    )
    mxfp4_mm.convert(expected.model.language_model, activations="bf16", verbose=False)
    assert torch.equal(logits(load_pretrained(tmp_path)), logits(expected))


def test_layers_that_transformers_splits_load_only_if_they_are_not_quantised(tmp_path):
    exclude = ["*.Wqkv", "cls.*"]
    is_other = re.compile(r"\.mlp\.|out_proj").search
    expected = as_quark_would_store("nomic", tmp_path, is_other, exclude=exclude)
    mxfp4_mm.convert(expected, activations="mxfp4", skip="[qkv]_proj", verbose=False)
    assert torch.equal(logits(load_pretrained(tmp_path)), logits(expected))

    as_quark_would_store("nomic", tmp_path, lambda key: ".layers." in key, exclude=["cls.*"])
    with pytest.raises(ValueError, match=r"splits or joins \(.*Wqkv"):
        load_pretrained(tmp_path)


def test_quark_prefers_an_exact_name_to_a_pattern_and_its_default_rule_is_ours(tmp_path):
    def change(config, tensors):
        config["layer_quant_config"] = {"*_proj": config[GLOBAL], UP: WEIGHTS_ONLY}
        config[GLOBAL]["input_tensors"]["scale_calculation_mode"] = None

    model = load_pretrained(changed(QUARK, tmp_path, change))
    assert [name for name, m in quantised(model).items() if m.activations == "bf16"] == [UP]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_other_tensors_may_have_another_dtype_and_the_model_can_change_its_own(dtype, tmp_path):
    def change(config, tensors):
        tensors |= {key: x.to(dtype) for key, x in tensors.items() if x.is_floating_point()}

    model = load_pretrained(changed(W4A4, tmp_path, change))
    assert_stored_logits(model, STORED["w4a4"])
    assert logits(model.half() if dtype == torch.float16 else model.float()).dtype == dtype


def test_a_device_map_may_offload_all_but_the_quantised_layers(tmp_path):
    kept = "model.embed_tokens", "model.rotary_emb", "model.layers.1", "model.norm", "lm_head"
    device_map = dict.fromkeys(kept, "cpu") | {"model.layers.0": "disk"}
    options = {"device_map": device_map, "offload_folder": tmp_path}
    assert_stored_logits(load_pretrained(CHECKPOINTS / W4A4, **options), STORED["w4a4"])
    with pytest.raises(ValueError, match="offloaded"):
        load_pretrained(CHECKPOINTS / W4A4, offload_buffers=True, **options)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (CHECKPOINTS / "absent", "there is no folder .*absent"),
        ("./absent", r"there is no folder \./absent"),
        (Path("absent"), "there is no folder absent"),
        (CHECKPOINTS, r"there is no .*checkpoints/config\.json"),
        (CHECKPOINTS / QUARK / "model.safetensors", "is a file; give the checkpoint's folder"),
    ],
)
def test_a_wrong_path_is_named(path, message):
    with pytest.raises(OSError, match=message):
        load_pretrained(path)


def test_a_path_may_start_with_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", str(CHECKPOINTS))
    assert len(quantised(load_pretrained(f"~/{QUARK}"))) == 14


def setting(path, value):
    def change(config, tensors):
        *parents, last = path.split(".")
        for key in parents:
            config = config[key]
        config[last] = copy.deepcopy(value)

    return change


def tensor(name, make):
    def change(config, tensors):
        if (value := make(tensors.pop(name, None))) is not None:
            tensors[name] = value

    return change


def transform(kind, location, targets=("Linear",)):
    use = {"targets": targets, "location": location}
    return setting("transform_config", {"config_groups": {"u": {"type": kind, "apply": [use]}}})


REFUSED = [
    (QUARK, setting(f"{GLOBAL}.input_tensors.dtype", "fp8_e4m3"), "W4A8.*fp8_e4m3"),
    (QUARK, setting(f"{GLOBAL}.input_tensors.dtype", "fp6_e2m3"), "activations.*fp6_e2m3"),
    (QUARK, setting(f"{GLOBAL}.input_tensors.scale_calculation_mode", "floor"), "'floor'"),
    (QUARK, setting(f"{GLOBAL}.weight.group_size", 16), "group_size is 16"),
    (QUARK, setting(f"{GLOBAL}.weight", [{}, {}]), "2 stages"),
    (QUARK, setting(f"{GLOBAL}.output_tensors", {"dtype": "fp4"}), "output_tensors"),
    (QUARK, setting("layer_quant_config", {"*q_proj": {"weight": {"dtype": "int4"}}}), "q_proj"),
    (QUARK, setting("kv_cache_quant_config", {"*k_proj": {}}), "KV cache"),
    (QUARK, setting("export.weight_format", "fake_quantized"), "fake_quantized"),
    (QUARK, setting("algo_config", [{"name": "svdquant"}]), "transform 'svdquant'"),
    (QUARK, setting("algo_config", [{"name": "rotation", "r3": True}]), "rotation r3"),
    (QUARK, setting("algo_config", [{"name": "rotation", "r4": True}]), "lacks .*input_rotation"),
    (QUARK, setting("exclude", ["lm_head", DOWN]), f"{DOWN} is quantised, but"),
    (QUARK, tensor(f"{MLP}.act_fn.shift", lambda x: torch.ones(192)), "the tensor .*shift"),
    (QUARK, tensor(f"{MLP}.norm.weight", lambda x: torch.ones(192)), "the tensor .*mlp.norm"),
    (QUARK, tensor("model.norm.bias", lambda x: torch.ones(64)), "the tensor model.norm.bias"),
    (QUARK, tensor("lm_head.bias", lambda x: torch.ones(96)), "the tensor lm_head.bias"),
    (QUARK, tensor("model.gain", lambda x: torch.ones(1)), "the tensor model.gain"),
    (QUARK, tensor(f"{DOWN}.output_scale", lambda x: torch.ones(())), "tensor .*output_scale"),
    (QUARK, tensor("shared_input_rotation_32", lambda x: torch.eye(32)), "calls for rotations"),
    (QUARK, tensor(f"{MLP}.act_fn.scales", lambda x: torch.zeros(192)), "scales cannot scale"),
    (QUARK, tensor(f"{DOWN}.input_rotation", lambda x: torch.zeros(32, 32)), "a row of zeros"),
    (QUARK, setting(GLOBAL, 3), "malformed"),
    (QUARK, setting("quant_method", "gptq"), "quant_method 'gptq'"),
    (QUARK, setting("quant_method", "mxfp4"), "no such experts"),
    (QUARK, tensor(f"{DOWN}.weight_scale", lambda x: None), f"lacks {DOWN}.weight_scale"),
    (QUARK, tensor(f"{DOWN}.weight", lambda x: None), f"lacks {DOWN}.weight"),
    (QUARK, tensor(f"{DOWN}.weight_scale", lambda x: x.float()), "weight_scale stored as F32"),
    (QUARK, tensor(f"{DOWN}.input_prescale", lambda x: torch.ones(192)), "input_prescale"),
    (QUARK, tensor(f"{DOWN}.input_rotation", lambda x: torch.eye(128)), "rotation of 128"),
    (QUARK, tensor("model.norm.weight", lambda x: None), "lacks model.norm.weight"),
    (W4A4, setting(f"{GROUP}.input_activations.num_bits", 8), "W4A8"),
    (W4A4, setting(f"{GROUP}.input_activations.dynamic", False), "dynamic is False"),
    (W4A4, setting(f"{GROUP}.weights.type", "int"), "type is 'int'"),
    (W4A4, setting(f"{GROUP}.format", "dense"), "stored as 'dense'"),
    (W4A4, setting(f"{GROUP}.input_activations.strategy", "token"), "strategy is 'token'"),
    (W4A4, setting(f"{GROUP}.input_activations.scale_dtype", "torch.float16"), "torch.float16"),
    (W4A4, setting("ignore", ["re:*head"]), "malformed.*nothing to repeat"),
    (W4A4, transform("hadamard", "input", ["Linear", "LlamaMLP"]), "mlp, no linear layer"),
    (W4A4, lambda config, tensors: config.clear(), "has no quantization_config"),
    (W4A4, tensor(f"{DOWN}.weight_packed", lambda x: x[:32].clone()), r"has shape \[32, 96\]"),
    (W4A4, setting("kv_cache_scheme", {"num_bits": 8}), "KV cache"),
    (W4A4, setting("sparsity_config", {"format": "sparse-24-bitmask"}), "sparse-24"),
    (W4A4, transform("wavelet", "input"), "transform 'wavelet'"),
    (W4A4, transform("hadamard", "k_cache"), "'u' at 'k_cache'"),
    (W4A4, transform("hadamard", "input"), "lacks .*u_input.weight"),
    (W4A4, tensor(f"{DOWN}.weight_g_idx", lambda x: torch.arange(192)), "weight_g_idx"),
]


@pytest.mark.parametrize(("source", "change", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_what_cannot_be_honoured_is_named(source, change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_pretrained(changed(source, tmp_path, change))


def stored_result(name):
    return load_file(CHECKPOINTS / name / "expected.safetensors")


@torch.no_grad()
def error_against(model, result, key):
    expected = result[key].float()
    return (model(result["input_ids"]).logits - expected).norm() / expected.norm()


def test_quarks_awq_divides_the_activations_output_also_after_saving(tmp_path):
    model = load_pretrained(CHECKPOINTS / "quark-awq")
    assert error_against(model, stored_result("quark-awq"), "logits") < 0.02
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load_pretrained(tmp_path)), logits(model))


def test_a_checkpoint_with_an_fp8_cache_keeps_its_cache_in_bf16_and_says_so(capsys):
    model = load_pretrained(CHECKPOINTS / "quark-kv")
    assert re.search(
        r"Loaded 14 layers \(W4A4\).*\nKept the KV cache in bf16", capsys.readouterr().err
    )
    for layer in quantised(model).values():
        layer.activations = "bf16"  # W4A4's logits are chaotic
    assert error_against(model, stored_result("quark-kv"), "logits_weight_only") < 0.02


def other_scale_names(config, tensors):
    for key in [key for key in tensors if key.endswith("weight_scale")]:
        tensors[key.replace("weight_scale", "weight_quantizer.scale")] = tensors.pop(key)


def fp8_cache(config, tensors):
    config["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    tensors |= {f"model.layers.0.self_attn.{x}_scale": torch.ones(1) for x in "kv"}


@pytest.mark.parametrize(
    ("source", "change"),
    [
        (QUARK, other_scale_names),
        (QUARK, setting("exclude", [])),  # a tied head has no tensor, so Quark may not list it
        (W4A4, setting("ignore", [])),
        (W4A4, fp8_cache),
        (QUARK, tensor("mtp.fc.weight", lambda x: torch.ones(2, 2))),
        (QUARK, tensor("model.layers.0.self_attn.rotary_emb.inv_freq", lambda x: torch.ones(8))),
    ],
)
def test_other_spellings_and_harmless_tensors_change_nothing(source, change, tmp_path):
    assert_stored_logits(load_pretrained(changed(source, tmp_path, change)), STORED["w4a4"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"weight_map": {"a', "is damaged"),
        ("[]", "is no index"),
        ('{"metadata": {}}', "is no index"),
    ],
)
def test_a_damaged_index_is_named(content, message, tmp_path):
    changed(QUARK, tmp_path, lambda config, tensors: None)
    (tmp_path / "model.safetensors").rename(tmp_path / "1.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(content)
    with pytest.raises(ValueError, match=rf"model\.safetensors\.index\.json {message}"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize("settings", ["quark", ["quark"], 4])
def test_a_quantization_config_that_is_no_object_is_named(settings, tmp_path):
    file = changed(QUARK, tmp_path, lambda config, tensors: None) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))
    with pytest.raises(ValueError, match=r"quantization_config in config\.json is .* an object"):
        load_pretrained(tmp_path)


def test_a_file_that_was_cut_short_is_named(tmp_path):
    file = changed(QUARK, tmp_path, lambda config, tensors: None) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        load_pretrained(tmp_path)


def test_a_plain_checkpoint_is_refused(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"not quantised.*mxfp4_mm\.convert"):
        load_pretrained(tmp_path)
