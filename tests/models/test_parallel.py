"""transformers' tensor and expert parallelism, on two CPU ranks that talk through gloo."""

import re

import pytest
import torch
import transformers

from mxfp4_mm import convert, load_pretrained
from mxfp4_mm._rotation import hadamard
from tests.models.run_ranks import results
from tests.models.support import INPUT_IDS, logits, quantised, run_python

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 96}
SIZES |= {"num_attention_heads": 8, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}


def plain(model_type="llama", **settings):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def rotated(size):
    model = convert(plain())
    for layer in quantised(model).values():
        layer.input_rotation = hadamard(size)
    return model


def calibrated(model):
    return convert(model, activations="mxfp4", calibration=torch.randint(96, (4, 32)))


MODELS = {
    "biases": lambda: convert(plain(attention_bias=True, mlp_bias=True), include="lm_head"),
    "converted": lambda: convert(plain(num_key_value_heads=2)),  # opened as in the manual
    "joined": lambda: convert(plain("phi3")),
    "rotated": lambda: rotated(32),
    "plain": plain,
    "mixture": lambda: convert(plain("mixtral", **EXPERTS)),
    # transformers has no plan for this one's attention, which each rank would hold whole.
    "mixture with biases": lambda: convert(plain("gpt_oss", **EXPERTS), skip="self_attn"),
    "plain mixture": lambda: plain("mixtral", **EXPERTS),
    "W4A4": lambda: convert(plain(), activations="mxfp4"),
    "calibrated W4A4": lambda: calibrated(plain()),
    "calibrated W4A4 mixture": lambda: calibrated(plain("mixtral", **EXPERTS)),
    "cut block": lambda: convert(plain(intermediate_size=96)),
    "cut rotation": lambda: rotated(512),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By name: the folder, its model on one rank, and what each of two ranks found."""
    root, models = tmp_path_factory.mktemp("parallel"), {}
    for name, make in MODELS.items():
        torch.manual_seed(0)
        models[name] = make()
        models[name].save_pretrained(root / name)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        folders = (root / name for name in MODELS)
        run_python(*torchrun, "--nproc-per-node=2", "-m", "tests.models.run_ranks", *folders)
    return {
        name: (root / name, model, [torch.load(root / name / f"rank-{i}.pt") for i in range(2)])
        for name, model in models.items()
    }


@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith("cut")])
def test_two_ranks_compute_what_one_does_and_each_holds_half(runs, name):
    folder, model, ranks = runs[name]
    model = convert(model) if name.startswith("plain") else model
    for written in ("again", "exported"):
        assert torch.equal(logits(load_pretrained(folder / written)), logits(model))
    expected = results(model)
    for rank in ranks:
        assert "error" not in rank
        for key in ("attention", "mlp", "logits", "gradient"):
            assert (rank[key] - expected[key]).norm() < 0.02 * expected[key].norm()
        assert rank["tokens"].shape[1] > INPUT_IDS.shape[1]
        assert rank["bytes"] <= 0.55 * expected["bytes"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cut block", "mlp.down_proj cannot be split .* a block of 32 values"),
        ("cut rotation", "self_attn.o_proj cannot be split .* a rotation of 512 values"),
    ],
)
def test_a_split_that_would_cut_a_block_is_refused_by_name_on_each_rank(runs, name, words):
    for rank in runs[name][2]:
        assert re.search(words, rank["error"])
