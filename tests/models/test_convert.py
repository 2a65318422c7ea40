"""convert: which layers it swaps, what it says, and that an error changes nothing."""

import copy
import re

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn

from mxfp4_mm import MXFP4Linear, convert, dequantize, quantize
from tests.models import architectures
from tests.models.support import INPUT_IDS, logits, quantised, tiny


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "bert"])
def test_weights_alone_give_the_logits_of_a_model_with_rounded_weights(kind):
    model = tiny(kind, torch.float32)
    names = list(quantised(convert(tiny(kind), verbose=False)))
    for name in names:
        weight = model.get_submodule(name).weight.data
        weight = weight.T if kind == "gpt2" else weight
        k = weight.shape[1]
        weight.copy_(dequantize(*quantize(nn.functional.pad(weight, (0, -k % 32))))[:, :k])
    expected = logits(model)
    assert convert(model, activations="bf16", verbose=False) is model
    assert list(quantised(model)) == names
    assert (logits(model) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("kind", "count", "left"),
    [
        ("llama", 14, "lm_head: the model's head"),
        ("gpt2", 8, "lm_head: the model's head"),
        ("t5", 22, "lm_head: the model's head"),
        ("bert", 13, "classifier: the model's head"),
        (
            "jetmoe",
            2,
            "model.layers.*.self_attention.experts.input_linear.weight (2 times): stacked",
        ),
    ],
)
def test_it_says_what_it_left_and_why(kind, count, left, capsys):
    model = convert(tiny(kind))
    assert len(quantised(model)) == count
    said = capsys.readouterr().err
    assert f"Converted {count} layers (W4A16)" in said
    assert f"Left {left}" in said


def test_it_says_in_bytes_what_it_packed_and_what_it_left(capsys):
    convert(nn.ModuleDict({"body": nn.Linear(1024, 256, False), "head": nn.Linear(256, 10, False)}))
    assert capsys.readouterr().err.splitlines() == [
        "Converted 1 layer (W4A16): 1.05 MB of weights packed into 139 kB. 10.2 kB are not packed.",
        "Left head: the model's head, which loses the most by rounding (10.2 kB).",
    ]


@pytest.mark.parametrize(
    ("model_type", "router"),
    [
        ("hunyuan_v1_moe", "mlp.gate.wg"),
        ("afmoe", "mlp.router.gate"),
        ("qwen2_moe", "mlp.shared_expert_gate"),
    ],
)
def test_a_router_is_left_unless_it_is_included(model_type, router, capsys):
    model = convert(architectures.build(model_type))
    assert not any(name.endswith(router) for name in quantised(model))
    assert re.search(f"{router}.*: a router", capsys.readouterr().err)
    assert any(name.endswith(router) for name in quantised(convert(model, include=router)))


def test_a_router_is_known_by_its_place_beside_the_experts_whatever_its_name():
    experts = nn.ModuleList(nn.ModuleDict({"gate": nn.Linear(8, 3)}) for _ in range(3))
    block = nn.ModuleDict(
        {"pick": nn.Linear(8, 3), "gate_proj": nn.Linear(8, 8), "experts": experts}
    )
    convert(block, verbose=False)
    assert list(quantised(block)) == ["gate_proj", *(f"experts.{i}.gate" for i in range(3))]


def test_adapters_are_left_and_the_layers_that_they_wrap_are_converted(capsys):
    listed = nn.ModuleDict({"base_layer": nn.Linear(8, 8), "extra": nn.Linear(8, 2)})
    listed.adapter_layer_names = ("extra", "absent")
    model = nn.ModuleDict({"listed": listed, "to_q_lora": nn.Sequential(nn.Linear(8, 2))})
    convert(model, include="listed")
    assert list(quantised(model)) == ["listed.base_layer"]
    assert capsys.readouterr().err.count(": an adapter") == 2


def test_a_converted_model_trains_as_a_plain_one_with_frozen_weights():
    plain = tiny("gpt2", torch.float32)
    model = convert(copy.deepcopy(plain), verbose=False)
    for name, layer in quantised(model).items():
        plain.get_submodule(name).weight = nn.Parameter(layer.weight.T.clone(), False)
    gradients = []
    for each in (plain, model):
        each(INPUT_IDS, labels=INPUT_IDS).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad])
        )
    assert (gradients[1] - gradients[0]).norm() < 0.02 * gradients[0].norm()


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_an_included_head_stays_untied(kind):
    model = convert(tiny(kind), include="lm_head", verbose=False)
    expected = logits(model)
    model.tie_weights()
    assert isinstance(model.lm_head, MXFP4Linear)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_converted_model_can_be_offloaded(kind):
    model = convert(tiny(kind), verbose=False)
    expected = logits(model)
    assert torch.equal(logits(cpu_offload(model, "cpu")), expected)


def test_a_plain_module_keeps_what_a_swap_would_break(capsys):
    names = "plain", "tied", "hooked", "head", "patched", "holder"
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in names}).eval()
    model.update({"embedding": nn.Embedding(8, 8), "own": Doubled(8, 8), "twin": model.plain})
    model.update({"attention": nn.MultiheadAttention(8, 2)})
    model.tied.weight = model.embedding.weight
    model.hooked.register_forward_hook(lambda *arguments: None)
    model.patched.forward = torch.neg
    model.holder.register_buffer("mask", torch.ones(8))
    convert(model)
    assert list(quantised(model)) == ["plain"]
    assert model.twin is model.plain
    assert not model.plain.training
    said = capsys.readouterr().err
    for line in (
        "tied: its weight is tied to embedding",
        "hooked: it has forward hooks",
        "head: the model's head",
        "patched: Linear has a forward of its own",
        "holder: it holds mask",
        "own: Doubled has a forward of its own",
        "attention.out_proj: its parent computes",
        "attention.in_proj_weight: a weight of nn.MultiheadAttention",
    ):
        assert f"Left {line}" in said


def test_the_head_of_a_wrapped_model_is_left_too():
    wrapper = convert(nn.ModuleDict({"inner": tiny("bert")}), verbose=False)
    assert type(wrapper.inner.classifier) is nn.Linear
    assert len(quantised(wrapper)) == 13


def test_skip_adds_to_the_default_and_a_second_call_converts_the_rest(capsys):
    model = convert(
        tiny("llama"), activations="mxfp4", skip=["layers.0", "*_attn", "gate_proj"], verbose=False
    )
    assert list(quantised(model)) == [f"model.layers.1.mlp.{x}_proj" for x in ("up", "down")]
    convert(model, activations="bf16", include="lm_head", verbose=False)
    assert [m.activations for m in quantised(model).values()].count("bf16") == 13
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("skip", "count"),
    [
        (None, 14),
        ("model.layers.0.", 7),
        ("model.layers.0.mlp.up_proj.weight", 13),
        ("*.mlp.*", 8),
        ("re:.*mlp$", 8),
        (("re:.*[qk]_proj", "layers.[1-9].mlp"), 7),
    ],
)
def test_skip_takes_names_as_people_write_them(skip, count):
    assert len(quantised(convert(tiny("llama"), skip=skip, verbose=False))) == count


def test_a_model_with_nothing_converted_is_not_marked_as_quantised():
    assert not hasattr(
        convert(tiny("llama"), skip="*", verbose=False).config, "quantization_config"
    )


def test_a_layer_keeps_the_hook_that_a_device_map_gave_it():
    model = nn.Sequential(nn.Linear(8, 8))
    add_hook_to_module(model[0], AlignDevicesHook(execution_device="cpu"))
    model[0]._hf_hook.execution_device = "meta"  # stands for a second GPU
    convert(model, verbose=False)
    assert isinstance(model[0], MXFP4Linear)
    assert model(torch.ones(8)).is_meta


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"skip": "dwon_proj"}, ValueError, "skip holds 'dwon_proj', which names no module"),
        ({"skip": "re:*mlp"}, ValueError, "a bad expression"),
        ({"include": [3]}, TypeError, "include holds a int"),
        ({"activations": "fp8"}, ValueError, "activations is 'fp8'"),
    ],
)
def test_bad_options_are_named(options, error, message):
    model = tiny("llama")
    with pytest.raises(error, match=message):
        convert(model, **options)
    assert not quantised(model)


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (nn.Linear(8, 8, device="meta"), ValueError, "weight of 1 has no values"),
        (nn.Linear(8, 8, dtype=torch.float64), TypeError, "weight of 1 has dtype torch.float64"),
    ],
)
def test_a_layer_that_cannot_be_converted_leaves_the_model_whole(last, error, message):
    model = nn.Sequential(nn.Linear(8, 8), last)
    with pytest.raises(error, match=message):
        convert(model)
    assert not quantised(model)


def test_what_is_no_plain_model_is_refused():
    with pytest.raises(TypeError, match="model is a str"):
        convert("gpt2")
    with pytest.raises(TypeError, match="from_linear"):
        convert(nn.Linear(8, 8))
    model = tiny("llama")
    model.config.quantization_config = {"quant_method": "gptq"}
    with pytest.raises(ValueError, match="already quantised by 'gptq'"):
        convert(model)


def test_a_parent_that_reads_weights_compiles_to_one_graph_and_decodes_none(monkeypatch):
    block = convert(tiny("t5"), verbose=False).encoder.block[0].layer[1]
    x = torch.randn(1, INPUT_IDS.shape[1], 64).bfloat16()
    with torch.no_grad():
        compiled = torch.compile(block, fullgraph=True, backend="aot_eager")(x)
        monkeypatch.delattr("mxfp4_mm._weight.Packed.decode")
        assert torch.equal(block(x), compiled)
    assert isinstance(block.DenseReluDense.wo, MXFP4Linear)
