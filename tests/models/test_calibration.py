"""convert(calibration=...): better weights, bounded memory, and errors that change nothing."""

import copy
import weakref

import pytest
import torch
from torch import nn

from mxfp4_mm import MXFP4Linear, convert, load_pretrained
from mxfp4_mm._models import gptq, replay, statistics
from tests.models import architectures
from tests.models.support import logits, quantised, tiny

TOKENS = torch.randint(96, (4, 2, 32), generator=torch.Generator().manual_seed(0))


def correlated(rows, k):
    """Inputs as a trained model has them: most of their energy lies in a few directions."""
    mixing = torch.randn(k, k, generator=torch.Generator().manual_seed(k))
    return torch.randn(rows, k) / torch.arange(1, k + 1) @ mixing


@pytest.mark.parametrize(
    ("k", "activations", "gain"), [(256, "bf16", 0.6), (200, "bf16", 0.6), (256, "mxfp4", 0.9)]
)
def test_it_lowers_the_error_on_other_inputs(k, activations, gain):
    plain, x = nn.Sequential(nn.Linear(k, 48)), correlated(256, k)
    errors = []
    for calibration in (None, correlated(2048, k).split(512)):
        model = convert(copy.deepcopy(plain), activations=activations, calibration=calibration)
        errors.append((model(x) - plain(x)).norm())
    assert errors[1] < gain * errors[0]
    assert hasattr(model[0], "input_rotation") == (activations == "mxfp4")


def test_correlations_that_are_mere_chance_do_no_harm():
    plain = nn.Sequential(nn.Linear(128, 256))
    rounded = convert(copy.deepcopy(plain))
    model = convert(copy.deepcopy(plain), calibration=torch.randn(128, 128))
    errors = [(each[0].weight - plain[0].weight).norm() for each in (model, rounded)]
    assert errors[0] < 1.02 * errors[1]


def test_gptq_on_a_stack_of_weights_treats_each_alone():
    weights, x = torch.randn(2, 8, 160), torch.stack([correlated(300, 160), torch.randn(300, 160)])
    arguments = weights, x.mT @ x, torch.tensor([300, 300])
    together = gptq.choose_weights(*arguments)
    for i in range(2):
        alone = gptq.choose_weights(*(argument[i] for argument in arguments))
        assert together[i].eq(alone).float().mean() > 0.99


@pytest.mark.parametrize(
    ("kind", "activations"),
    [("llama", "mxfp4"), ("gpt2", "bf16"), ("t5", "bf16"), ("mixtral", "mxfp4")],
)
def test_a_calibrated_model_is_closer_to_the_plain_one_and_comes_back(kind, activations, tmp_path):
    plain = tiny(kind, torch.float32)
    more = {"decoder_input_ids": TOKENS[0]} if kind == "t5" else {}
    batches = ({"input_ids": ids, "use_cache": True} | more for ids in TOKENS)
    model = convert(copy.deepcopy(plain).train(), activations=activations, calibration=batches)
    assert model.training
    assert model.config.use_cache
    rounded = convert(copy.deepcopy(plain), activations=activations)
    got, worse, expected = (m.eval()(TOKENS[0], **more).logits for m in (model, rounded, plain))
    assert (got - expected).norm() < (worse - expected).norm()
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load_pretrained(tmp_path)), logits(model))


def test_a_model_that_always_keeps_a_cache_is_calibrated_too(capsys):
    convert(architectures.build("xlm"), calibration=TOKENS[0])
    said = capsys.readouterr().err
    assert "Converted 12 layers" in said
    assert "Plainly rounded" not in said


@pytest.mark.parametrize(("model_type", "activations"), [("gpt_oss", "bf16"), ("mixtral", "mxfp4")])
def test_each_expert_is_fitted_to_its_own_tokens_or_plainly_rounded(
    model_type, activations, capsys
):
    experts = architectures.build(model_type).model.layers[0].mlp.experts
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.1)

    class Mixture(nn.Module):
        def forward(self, x, index):
            return self.experts(x, index, torch.ones(index.shape))

    plain, index = Mixture(), torch.randint(3, (1024, 1))  # the fourth expert gets no token
    plain.experts = experts

    def inputs():  # each expert's lie in other directions
        return {
            "x": correlated(1024, 64).gather(1, (torch.arange(64) + 9 * index) % 64),
            "index": index,
        }

    rounded = convert(copy.deepcopy(plain), activations=activations, verbose=False)
    model = convert(copy.deepcopy(plain), activations=activations, calibration=inputs())
    assert "Plainly rounded experts.3: too few tokens" in capsys.readouterr().err
    given = inputs()
    errors = [(each(**given) - plain(**given)).norm() for each in (model, rounded)]
    assert errors[0] < 0.85 * errors[1]
    given["index"] = index * 0 + 3
    errors = [(each(**given) - plain(**given)).norm() for each in (model, rounded)]
    assert errors[0] < 1.2 * errors[1]


def test_padding_counts_for_nothing():
    plain, ids = tiny("llama", torch.float32), TOKENS[0]
    mask = torch.cat([torch.ones_like(ids), torch.zeros_like(ids)], 1)
    first, second = (
        convert(
            copy.deepcopy(plain),
            calibration=[{"input_ids": torch.cat([ids, padding], 1), "attention_mask": mask}],
        )
        for padding in TOKENS[1:3]
    )
    assert torch.equal(logits(first), logits(second))


class Tangled(nn.Module):
    """No plain chain: it has a skip, a shared block, writes in place, and a layer that is idle."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(True), nn.Linear(32, 32)) for _ in range(3)
        )
        self.last, self.idle = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        early = self.blocks[0](x)
        x = self.blocks[1](early).mul_(2)
        x = self.blocks[1](self.blocks[2](x) + early)
        return self.last(input=x)


@torch.no_grad()
def test_a_replay_gives_each_layer_the_inputs_of_the_real_run():
    model, x, seen = Tangled(), torch.randn(5, 32), []
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    for layer in layers:
        layer.register_forward_hook(lambda layer, _, y: seen.append(y.clone()))
    recorded = replay.record(model, layers, lambda: model(x))
    recorded.run_through(len(recorded.calls) - 1)
    assert torch.equal(torch.stack(seen[:5]), torch.stack(seen[5:]))


def test_a_layer_that_saw_too_few_tokens_is_plainly_rounded_and_the_summary_says_so(capsys):
    plain, x = Tangled(), torch.randn(20, 32)
    given = x.clone()
    model = convert(copy.deepcopy(plain), activations="mxfp4", calibration=[given])
    assert torch.equal(given, x)
    said = capsys.readouterr().err
    assert "Calibrating" in said
    assert "Plainly rounded idle: too few tokens" in said
    for name, layer in quantised(model).items():
        rounded = MXFP4Linear.from_linear(plain.get_submodule(name))
        assert torch.equal(layer.weight, rounded.weight) == (name != "blocks.1.1")  # it runs twice


def test_it_holds_one_blocks_statistics_and_one_blocks_input(monkeypatch):
    sums, most, add = [], [], statistics.Moments.add

    def counting(self, x):
        add(self, x)
        sums.append(weakref.ref(self.sum))
        most.append(len({id(ref()) for ref in sums if ref() is not None}))

    monkeypatch.setattr(statistics.Moments, "add", counting)
    model = tiny("llama")
    layers = [module for module in model.model.modules() if isinstance(module, nn.Linear)]
    calls = replay.record(model, layers, lambda: model(TOKENS[0], use_cache=False)).calls
    assert [torch.is_tensor(call.arguments[0][0]) for call in calls] == [True, False]
    convert(model, calibration=TOKENS.unbind())
    assert max(most) == 7


@pytest.mark.parametrize(
    ("calibration", "error", "message"),
    [
        ([], ValueError, "calibration is empty"),
        (iter(()), ValueError, "calibration is empty"),
        ([TOKENS[0], TOKENS[0][:, :0]], ValueError, "batch 1 is empty"),
        ({"input_ids": TOKENS[0], "attention_mask": 0 * TOKENS[0]}, ValueError, "batch 0 is empty"),
        ([{"inputs_embeds": torch.full((1, 4, 64), torch.inf)}], ValueError, "batch 0 holds NaN"),
        ([TOKENS[0] % 90, TOKENS[0] * 0 + 95], ValueError, "batch 1, the input of .*q_proj holds"),
        (["some text"], TypeError, "batch 0 is a str"),
        ([{"input_ids": [1, 2]}], TypeError, "return_tensors"),
        ([TOKENS[0] + 96], IndexError, "out of range"),
    ],
)
def test_bad_data_is_an_error_that_leaves_the_model_as_it_was(calibration, error, message):
    model = tiny("llama").train()
    model.model.embed_tokens.weight.data[95] = torch.nan
    before = repr(model), model.config.to_dict()
    with pytest.raises(error, match=message):
        convert(model, calibration=calibration)
    assert (repr(model), model.config.to_dict()) == before
    for module in model.modules():
        assert module.training
        assert not module._forward_pre_hooks
