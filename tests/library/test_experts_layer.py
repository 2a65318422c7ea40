"""`MXFP4Experts`, against float64 on its own decoded weights."""

import copy
import io
import math

import pytest
import torch
from torch.nn import functional

import mxfp4_mm
from mxfp4_mm import MXFP4Experts, _gates
from mxfp4_mm._rotation import Rotation

COUNT, TOKENS = 3, 6


def gpt_oss(y):
    g, u = y[:, ::2].clamp(max=7), y[:, 1::2].clamp(-7, 7)
    return (u + 1) * g * torch.sigmoid(1.702 * g)


def halves(function):
    return lambda y: function(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1]


def softcapped(y):
    return halves(functional.silu)(y.tanh())


GATES = {  # the argument, its function, and the first product's rows for each of the second's k
    "silu": ("silu", halves(functional.silu), 2),
    "gpt-oss": ("gpt-oss", gpt_oss, 2),
    "own": (softcapped, softcapped, 2),
    "ungated": (torch.relu, torch.relu, 1),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make(kind="silu", hidden=72, inner=40, **options):
    gate, _, parts = GATES[kind]
    weights = torch.randn(COUNT, parts * inner, hidden) / 8, torch.randn(COUNT, hidden, inner) / 6
    biases = torch.randn(COUNT, parts * inner), torch.randn(COUNT, hidden)
    return MXFP4Experts.from_weights(*weights, *biases, gate=gate, **options), weights


def tokens(hidden=72, dtype=torch.bfloat16):
    index = torch.randint(COUNT + 1, (TOKENS, 2))
    return torch.randn(TOKENS, hidden).to(dtype), index, torch.rand(TOKENS, 2).to(dtype)


def expected(layer, kind, x, index, weights):
    chosen, name = index.flatten() % COUNT, "up_proj" if kind == "ungated" else "gate_up_proj"

    def product(rows, name):
        weight, bias = (getattr(layer, key).double()[chosen] for key in (name, f"{name}_bias"))
        return (weight @ rows[..., None])[..., 0] + bias

    y = product(GATES[kind][1](product(x.double().repeat_interleave(2, 0), name)), "down_proj")
    return (y.view(TOKENS, 2, -1) * weights.where(index < COUNT, 0)[..., None]).sum(1)


def assert_close(got, wanted, limit=2**-6):
    assert got.shape == wanted.shape
    assert ((got - wanted).norm(dim=-1) <= limit * wanted.norm(dim=-1)).all()


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize(("hidden", "inner"), [(128, 64), (72, 40), (33, 7)])
def test_any_sizes_give_what_the_rounded_weights_do(kind, hidden, inner):
    (layer, weights), given = make(kind, hidden, inner), tokens(hidden)
    rounded = mxfp4_mm.dequantize(*mxfp4_mm.quantize(functional.pad(weights[0], (0, -hidden % 32))))
    assert torch.equal(next(layer.parameters()), rounded[..., :hidden].float())
    assert_close(layer(*given), expected(layer, kind, *given))
    assert f"hidden_size={hidden}, intermediate_size={inner}, bias=True" in repr(layer)
    assert layer(*(x[:0] for x in given)).shape == (0, hidden)


@pytest.mark.parametrize("kind", GATES)
def test_it_comes_back_from_its_codes_its_state_a_copy_and_a_pickle(kind):
    layer, given = make(kind, activations="mxfp4")[0], tokens()
    options = {"gate": GATES[kind][0], "has_gate": kind != "ungated"}
    biases = [x for name, x in layer.named_parameters() if name.endswith("bias")]
    again = MXFP4Experts.from_quantized(*layer.to_quantized(), *biases, **options)
    empty = MXFP4Experts(COUNT, 72, 40, bias=True, activations="bf16", **options)
    empty.load_state_dict(layer.state_dict())
    torch.save(layer, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in again, empty, copy.deepcopy(layer), pickled:
        assert torch.equal(other(*given), layer(*given))
    layer.activations = "bf16"
    assert not torch.equal(layer(*given), again(*given))


def test_a_larger_layers_state_is_refused_although_padding_gives_it_the_same_shapes():
    with pytest.raises(ValueError, match="gate_up_proj_b_shuffle holds a larger weight"):
        MXFP4Experts(COUNT, 72, 32).load_state_dict(make()[0].state_dict(), strict=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dtypes_follow_the_input_and_moves_leave_the_codes_alone(dtype):
    layer, given = make()[0], tokens(dtype=dtype)
    codes = layer.to_quantized()
    output = layer.to(dtype)(*given)
    assert output.dtype == layer.down_proj.dtype == layer.down_proj_bias.dtype == dtype
    assert all(map(torch.equal, codes, layer.to_quantized()))
    assert_close(output, expected(layer, "silu", *given))
    with torch.autocast("cpu"):
        assert layer(*given).dtype == torch.bfloat16
    assert layer.to("meta").gate_up_proj.is_meta


@pytest.mark.parametrize("width", [8, 20])  # the second does not divide the padded sizes
def test_each_product_may_have_a_rotation(width):
    layer, given = make(hidden=80)[0], tokens(80)
    for name in "gate_up_proj", "down_proj":
        rotation = Rotation(torch.linalg.qr(torch.randn(width, width)).Q)
        setattr(layer, f"{name}_input_rotation", rotation)
    assert_close(layer(*given), expected(layer, "silu", *given))
    other = MXFP4Experts(COUNT, 80, 40, bias=True)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(*given), layer(*given))


@pytest.mark.parametrize("kind", ["gpt-oss", "own"])
@pytest.mark.parametrize("way", ["eager", "compiled", "exported"])
def test_gradients_pass(kind, way):
    layer, (x, index, weights) = make(kind)[0], tokens(dtype=torch.float32)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if way == "compiled" else layer
    if way == "exported":
        run = torch.export.export(layer, (x, index, weights)).module()
    leaves, d_output = (x.requires_grad_(), weights.requires_grad_()), torch.randn(TOKENS, 72)
    got = torch.autograd.grad(run(x, index, weights), leaves, d_output)
    wanted = torch.autograd.grad(
        expected(layer, kind, x, index, weights), leaves, d_output.double()
    )
    for gradient, its_wanted in zip(got, wanted, strict=True):
        assert_close(gradient.flatten(), its_wanted.flatten())


def test_a_write_that_cannot_be_held_changes_no_expert():
    layer = make()[0]
    before = layer.down_proj.clone()
    with pytest.raises(RuntimeError, match="read-only"):
        layer.down_proj.mul_(torch.tensor([2, 1.1, 1])[:, None, None])
    assert torch.equal(layer.down_proj, before)
    layer.down_proj[1].mul_(2)
    assert torch.equal(layer.down_proj[1], 2 * before[1])


@pytest.mark.parametrize(
    ("function", "gate"),
    [
        (gpt_oss, _gates.NAMED["gpt-oss"]),
        (lambda y: gpt_oss(y.float()), _gates.NAMED["gpt-oss"]),
        (halves(functional.silu), _gates.NAMED["silu"]),
        (halves(functional.gelu), _gates.NAMED["gelu"]),
        (
            halves(lambda g: functional.gelu(g.float(), approximate="tanh")),
            _gates.NAMED["gelu_tanh"],
        ),
        (halves(torch.relu), _gates.NAMED["relu"]),
        (halves(lambda g: g * (2 * g).sigmoid()), MXFP4Experts.Gate("silu", False, 2.0, math.inf)),
        (halves(lambda g: functional.gelu(g).clamp(-10, 10)), None),
        (halves(lambda g: functional.silu(g).clamp(max=1000)), None),
        (halves(lambda g: g.relu() ** 2), None),
        (lambda y: halves(functional.silu)(y.flip(1)), None),
        (softcapped, None),
    ],
)
def test_a_function_is_fused_only_if_it_is_one_of_the_kernels_gates(function, gate):
    assert _gates.recognised(function, 24) == gate


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f, x, i, w: f(x[:, :64], i, w), ValueError, r"hidden_states has shape \[6, 64\]"),
        (lambda f, x, i, w: f(x.double(), i, w), TypeError, "hidden_states has dtype"),
        (lambda f, x, i, w: f(x.to("meta"), i, w), ValueError, "hidden_states is on meta"),
        (lambda f, x, i, w: f(x, w, w), TypeError, "top_k_index has dtype"),
        (lambda f, x, i, w: f(x, i, i), TypeError, "top_k_weights has dtype"),
        (lambda f, x, i, w: f(x, i, w[:, :1]), ValueError, r"top_k_weights \[6, 1\]"),
        (lambda f, *_: f.from_weights(f.down_proj, f.down_proj), ValueError, "gate_up_proj has sh"),
        (lambda f, *_: f.from_quantized(*f.to_quantized()[2:] * 2), ValueError, "scales of gate_"),
        (lambda f, *_: f.from_module(torch.nn.ReLU()), TypeError, "experts is a ReLU"),
        (lambda *_: MXFP4Experts(2, 8, 8, gate="swish"), ValueError, "gate is 'swish'"),
        (lambda *_: MXFP4Experts(2, 8, 8, has_gate=False), ValueError, "must be a function"),
        (lambda *_: MXFP4Experts(2, 0, 8), ValueError, "must be positive"),
        (lambda _, *x: MXFP4Experts(3, 72, 8, gate=abs)(*x), ValueError, "gate gave the shape"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(make()[0], *tokens())
