"""`grouped_gemm` and the operator for a whole layer of experts, against float64."""

import math

import pytest
import torch

import mxfp4_mm
from mxfp4_mm import grouped_gemm
from mxfp4_mm._backends import plain
from mxfp4_mm._ops import Gate, Projection, experts

EXPERTS, HIDDEN, INNER, CHOICES = 5, 192, 64, 3
GPT_OSS = Gate("silu", interleaved=True, alpha=1.702, limit=1.5, offset=1.0)


@pytest.fixture(params=["plain torch", "kernels"])
def any_device(request):
    return request.getfixturevalue("device") if request.param == "kernels" else "cpu"


def on_the_grid(x):
    return mxfp4_mm.dequantize(*mxfp4_mm.quantize(x.bfloat16()), dtype=torch.float64)


def randn(*shape, device, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def projection(n, k, device, seed):
    values = on_the_grid(randn(EXPERTS, n, k, device=device, seed=seed) / math.sqrt(k))
    packed = zip(*(mxfp4_mm.pack_weights(w.float()) for w in values), strict=True)
    bias = randn(EXPERTS, n, device=device, seed=seed).bfloat16()
    return Projection(*map(torch.stack, packed), bias), values


def routing(tokens, device, seed=0):
    index = randn(tokens, EXPERTS, device=device, seed=seed).topk(CHOICES).indices
    weights = randn(tokens, CHOICES, device=device, seed=seed + 1).softmax(1).bfloat16()
    return randn(tokens, HIDDEN, device=device, seed=seed + 2).bfloat16(), index, weights


class Layer:
    def __init__(self, device, inner=INNER):
        self.up, self.up_values = projection(2 * inner, HIDDEN, device, 1)
        self.down, self.down_values = projection(HIDDEN, inner, device, 2)

    def __call__(self, *tokens, gate=GPT_OSS, activations="bf16"):
        return experts(*tokens, self.up, self.down, gate, activations)

    def expected(self, hidden, index, weights, gate=GPT_OSS, activations="bf16"):
        """It rounds where the layer does, and its gradients pass straight through that."""

        def rounded(x, how=torch.Tensor.bfloat16):
            return x + (how(x.detach()).double() - x.detach())

        def product(x, values, by):
            x = rounded(x, on_the_grid) if activations == "mxfp4" else x
            return rounded(rounded((values[chosen] @ x[..., None])[..., 0]) + by.bias[chosen])

        chosen = index.clamp(0, EXPERTS - 1)
        y = product(hidden.double()[:, None], self.up_values, self.up)
        g, u = (y[..., ::2], y[..., 1::2]) if gate.interleaved else y.chunk(2, -1)
        g, u = g.clamp(max=gate.limit), u.clamp(-gate.limit, gate.limit) + gate.offset
        factor = {
            "silu": torch.sigmoid(gate.alpha * g),
            "gelu": (1 + torch.erf(g / math.sqrt(2))) / 2,
            "gelu_tanh": (1 + torch.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2,
            "relu": g > 0,
        }[gate.function]
        y = product(rounded(g * factor * u), self.down_values, self.down)
        return (y * weights.double().where(index != EXPERTS, 0)[..., None]).sum(1)


def assert_close(got, expected, limit=2**-8):
    """In each token's norm: one rounding to bfloat16 costs less than half the default limit."""
    assert got.shape == expected.shape
    assert ((got.double() - expected).norm(dim=-1) <= limit * expected.norm(dim=-1)).all()


class BackwardPass:
    """It has skipped choices, one that names no expert, and an expert twice in a token."""

    def __init__(self, count, device, gate, activations, dtype=torch.bfloat16, inner=INNER):
        layer, (hidden, index, weights) = Layer(device, inner), routing(count, device)
        index[0], index[1, 0], index[2, :2] = EXPERTS, EXPERTS, 3
        d_output = randn(count, HIDDEN, device=device, seed=9).bfloat16()
        leaves = hidden.double().requires_grad_(), weights.double().requires_grad_()
        output = layer.expected(leaves[0], index.clone(), leaves[1], gate, activations)
        self.expected = torch.autograd.grad(output, leaves, d_output.double())
        index[1, 0], self.d_weights = -1, torch.full_like(weights, torch.nan, dtype=dtype)
        inputs = hidden, index, weights.to(dtype), *layer.up, *layer.down
        self.tensors, self.options = (*inputs, d_output, self.d_weights), (activations, *gate)

    def check(self, d_hidden):
        assert_close(d_hidden, self.expected[0], limit=2**-6)
        assert_close(self.d_weights.flatten(), self.expected[1].flatten(), limit=2**-7)
        assert not self.d_weights[0].any()
        self.d_weights.fill_(torch.nan)


@pytest.mark.parametrize("activations", ["mxfp4", "bf16"])
@pytest.mark.parametrize(
    "offsets",
    [[0, 17, 17, 18, 40], [0, 0, 0, 0, 0], [40] * 5, [3, 9, 9, 20, 31], [9, -4, 5, 99, 7]],
)
def test_each_experts_rows_meet_its_own_weights(any_device, offsets, activations):
    by, values = projection(48, HIDDEN, any_device, 0)
    a = randn(40, HIDDEN, device=any_device).mul(4).round().bfloat16()  # so that sums are exact
    rows = on_the_grid(a) if activations == "mxfp4" else a.double()
    expected, start = a.new_zeros(40, 48), 0
    for expert, end in enumerate(offsets):
        own = slice(start, start := max(start, end))
        expected[own] = (rows[own] @ values[expert].T).bfloat16() + by.bias[expert]
    ends = torch.tensor(offsets, dtype=torch.int32, device=any_device)
    c = grouped_gemm(a, *by[:2], ends, bias=by.bias, activations=activations)
    assert torch.equal(c, expected)


RECIPES = [
    *((GPT_OSS, "mxfp4"), (GPT_OSS, "bf16"), (Gate(), "bf16")),
    *((Gate(function), "bf16") for function in ("gelu", "gelu_tanh", "relu")),
]


@pytest.mark.parametrize(("gate", "activations"), RECIPES)
@pytest.mark.slow
def test_the_layer_with_each_activation(any_device, gate, activations):
    layer, tokens = Layer(any_device), routing(7, any_device)
    options = {"gate": gate, "activations": activations}
    assert_close(layer(*tokens, **options), layer.expected(*tokens, **options))


def test_any_other_activation_runs_between_the_products(any_device):
    layer, tokens = Layer(any_device), routing(7, any_device)
    output = layer(*tokens, gate=lambda y: y[:, :INNER].relu() * y[:, INNER:])
    assert_close(output, layer.expected(*tokens, gate=Gate("relu")))


ROUTINGS = {
    "every token on one expert, thrice": lambda index: torch.full_like(index, 3),
    "all skipped": lambda index: torch.full_like(index, EXPERTS),
    "some skipped": lambda index: index.where(index > 1, EXPERTS),
    "int32": lambda index: index.int(),
    "strided": lambda index: index.T.contiguous().T,
}


@pytest.mark.parametrize("change", ROUTINGS.values(), ids=ROUTINGS)
def test_hard_routing(any_device, change):
    layer, (hidden, index, weights) = Layer(any_device), routing(21, any_device)
    tokens = hidden, change(index), weights.float().where(change(index) != EXPERTS, torch.nan)
    assert_close(layer(*tokens), layer.expected(*tokens))


def test_no_tokens(any_device):
    assert Layer(any_device)(*routing(0, any_device)).shape == (0, HIDDEN)


def test_a_nan_or_an_index_of_no_expert_spoils_only_its_own_token(any_device):
    layer, (hidden, index, weights) = Layer(any_device), routing(9, any_device)
    before = layer(hidden, index, weights)
    hidden[1, 5], weights[2, 0] = torch.nan, torch.nan
    index[3, 0], index[4, 1], index[5, 2] = -1, EXPERTS + 1, 2**32
    after, clean = layer(hidden, index, weights), [0, 6, 7, 8]
    assert after[1:6].isnan().all()
    assert torch.equal(after[clean], before[clean])


def test_rotations_come_before_each_product(any_device):
    layer, tokens = Layer(any_device), routing(7, any_device)
    orders = [randn(size, device=any_device).argsort() for size in (32, 64)]
    first, second = (torch.eye(len(it), device=any_device)[it] for it in orders)
    layer.up, layer.down = layer.up._replace(rotation=first), layer.down._replace(rotation=second)
    for name, matrix in ("up_values", first), ("down_values", second):
        runs = getattr(layer, name).unflatten(-1, (-1, len(matrix)))
        setattr(layer, name, (runs @ matrix.double().T).flatten(-2))
    assert_close(layer(*tokens), layer.expected(*tokens))


@pytest.mark.parametrize("way", ["eager", "compiled", "exported"])
def test_gradients_reach_the_input_and_the_routing_weights(any_device, way):
    layer, (hidden, index, weights) = Layer(any_device), routing(7, any_device)
    index[0, 0] = EXPERTS
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if way == "compiled" else layer
    if way == "exported":
        module = type("Module", (torch.nn.Module,), {"forward": lambda _, *x: layer(*x)})()
        run = torch.export.export(module, (hidden, index, weights)).module()
    leaves = hidden.requires_grad_(), weights.requires_grad_()
    d_output = randn(7, HIDDEN, device=any_device, seed=9).bfloat16()
    got = torch.autograd.grad(run(hidden, index, weights), leaves, d_output)
    wanted = torch.autograd.grad(layer.expected(hidden, index, weights), leaves, d_output.double())
    for gradient, expected in zip(got, wanted, strict=True):
        assert_close(gradient, expected.double(), limit=2**-6)  # after four roundings


@pytest.mark.parametrize(("gate", "activations"), RECIPES)
def test_the_backward_pass_as_one_operator(any_device, gate, activations):
    case = BackwardPass(7, any_device, gate, activations, torch.float32)
    *inputs, d_output, d_weights = case.tensors
    d_hidden, found = torch.ops.mxfp4_mm.experts_backward(d_output, *inputs, *case.options)
    d_weights.copy_(found)
    case.check(d_hidden)


@pytest.mark.parametrize("wanted", [{0}, {1}, {2, 3}, {0, 1, 2, 3}], ids=str)
def test_the_backward_pass_agrees_with_autograd_on_the_steps(wanted):
    layer, (hidden, index, weights) = Layer("cpu"), routing(7, "cpu")
    index[0, 0], index[1, 1], index[2, :2] = EXPERTS, -1, 3
    rotation = torch.linalg.qr(randn(32, 32, device="cpu")).Q
    layer.down = layer.down._replace(rotation=rotation)
    tensors = hidden, weights, layer.up.bias, rotation
    leaves = [tensors[i].requires_grad_() for i in wanted]
    d_output = randn(7, HIDDEN, device="cpu", seed=9).bfloat16()
    got, expected = (
        torch.autograd.grad(layer(hidden, index, weights, gate=gate), leaves, d_output)
        for gate in (GPT_OSS, lambda rows: plain.gated(rows, GPT_OSS))
    )
    for gradient, its_expected in zip(got, expected, strict=True):
        assert_close(gradient.flatten(), its_expected.flatten().double())


@pytest.mark.parametrize(
    ("position", "spoil", "error", "message"),
    [
        (0, lambda x: x.half(), TypeError, "hidden has dtype torch.float16"),
        (0, lambda x: x[None], ValueError, r"hidden has shape \[1, 4, 192\]"),
        (0, lambda x: x[:, :128], ValueError, "up.b_shuffle has shape"),
        (1, lambda x: x.float(), TypeError, "top_k_index has dtype torch.float32"),
        (1, lambda x: x[:3], ValueError, r"top_k_index has shape \[3, 3\]; it must be \[4, 3\]"),
        (1, lambda x: x.tolist(), TypeError, "top_k_index is a list"),
        (2, lambda x: x[:, :2], ValueError, r"top_k_weights has shape \[4, 2\]"),
        (2, lambda x: x.to("meta"), ValueError, "top_k_weights is on meta"),
    ],
)
def test_a_bad_argument_is_named(position, spoil, error, message):
    tokens = [*routing(4, "cpu")]
    tokens[position] = spoil(tokens[position])
    with pytest.raises(error, match=message):
        Layer("cpu")(*tokens)


@pytest.mark.parametrize(
    ("offsets", "error", "message"),
    [
        (torch.zeros(EXPERTS, dtype=torch.int64), TypeError, "offsets has dtype torch.int64"),
        (torch.zeros(EXPERTS + 1, dtype=torch.int32), ValueError, r"offsets has shape \[6\]"),
        ([0] * EXPERTS, TypeError, "offsets is a list"),
    ],
)
def test_bad_offsets_are_named(offsets, error, message):
    with pytest.raises(error, match=message):
        grouped_gemm(routing(4, "cpu")[0], *Layer("cpu").up[:2], offsets)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 40, 3000])
def test_a_graph_follows_its_routing_and_gives_the_same_bits_every_time(count):
    layer, tokens = Layer("cuda"), routing(count, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(*tokens)
    for seed in range(1, 6):
        for own, new in zip(tokens, routing(count, "cuda", seed), strict=True):
            own.copy_(new)
        graph.replay()
        assert_close(output, layer.expected(*tokens))
        assert all(torch.equal(output, layer(*tokens)) for _ in range(5))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 3000])
def test_a_backward_pass_gives_the_same_bits_in_a_graph_and_compiled(count):
    layer, tokens = Layer("cuda"), routing(count, "cuda")
    d_output = randn(count, HIDDEN, device="cuda").bfloat16()

    def gradients(run):
        hidden, weights = (x.detach().requires_grad_() for x in tokens[::2])
        return torch.autograd.grad(run(hidden, tokens[1], weights), (hidden, weights), d_output)

    gradients(layer)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = gradients(layer)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for seed in range(1, 4):
        for own, new in zip(tokens, routing(count, "cuda", seed), strict=True):
            own.copy_(new)
        graph.replay()
        for run in layer, compiled:
            assert all(map(torch.equal, replayed, gradients(run)))
