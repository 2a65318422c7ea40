"""A tensor stays on "cuda" through autograd, the dispatcher and autocast."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from mxfp4_mm.gfx950 import emulate, visible_gpu


@pytest.fixture(autouse=True)
def _gpu(chip):
    with visible_gpu():
        yield
    assert not chip.faults


def leaf(*shape, **options):
    return torch.randn(shape, device="cuda", requires_grad=True, **options)


class Probe(torch.autograd.Function):
    """The identity, whose backward pass needs the GPU as a kernel's launcher does."""

    @staticmethod
    def forward(ctx, x):
        return x.clone(), x.clone()

    @staticmethod
    def backward(ctx, used, unused):
        assert (used.is_cuda, unused.is_cuda, torch.ones(2).is_cuda) == (True, True, False)
        return used + torch.zeros(used.shape, device=used.device)


@pytest.mark.parametrize(
    "then",
    [
        torch.sum,
        lambda y: y[1].max(),
        lambda y: y[[0, 0]].gather(1, torch.zeros(2, 1, dtype=torch.long).cuda()).mean(),
        lambda y: F.cross_entropy(y, torch.tensor([0, 1], device="cuda")),
        lambda y: y.cpu().double()[0].square().sum(),
        lambda y: y.to("cpu", torch.float64).square().sum(),
        lambda y: checkpoint(lambda z: Probe.apply(z)[0].exp(), y, use_reentrant=False).sum(),
        lambda y: checkpoint(lambda z: Probe.apply(z)[0].exp(), y, use_reentrant=True).sum(),
    ],
)
def test_gradients_are_on_the_gpu(then):
    x = leaf(2, 3)
    then(Probe.apply(x)[0]).backward()
    assert x.grad.is_cuda


def test_a_gradient_goes_back_to_the_host():
    on_host, on_gpu = torch.ones(2, requires_grad=True), leaf(2)
    gradients = torch.autograd.grad((on_host.cuda() * on_gpu).sum(), [on_host, on_gpu])
    assert [it.device.type for it in gradients] == ["cpu", "cuda"]
    assert gradients[0].equal(on_gpu.cpu())


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_model_trains_as_on_the_cpu(options):
    def trained(model, x):
        optimiser = torch.optim.AdamW(model.parameters(), **options)
        for _ in range(2):
            optimiser.zero_grad()
            model(x).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
        return model.linear1.weight

    model, x = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), torch.randn(3, 2, 8)
    weight = trained(copy.deepcopy(copy.deepcopy(model).cuda()), x.cuda())
    assert weight.is_cuda
    torch.testing.assert_close(weight.cpu(), trained(model, x))


def test_an_operator_takes_the_kernel_of_its_device():
    with torch.library._scoped_library("autograd_test", "DEF") as library:
        for name in ("both", "host_only"):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, lambda x: x + 1, "CPU")
        library.impl("both", lambda x: x + torch.full((2,), 2, device="cuda"), "CUDA")
        operators, x = torch.ops.autograd_test, torch.zeros(2)
        assert operators.both(x).tolist() == [1, 1]
        assert operators.both(x.cuda()).tolist() == [2, 2]
        with torch.inference_mode():
            assert operators.both.default(x.cuda()).is_cuda
        with pytest.raises(NotImplementedError, match="'CUDA' backend"):
            operators.host_only(x.cuda())


@pytest.mark.parametrize("key", ["CUDA", "AutogradCUDA"])
def test_a_kernel_for_cuda_comes_before_one_for_all_devices(key):
    with torch.library._scoped_library("autograd_test", "DEF") as library:
        library.define("either(Tensor x) -> Tensor")
        library.impl("either", lambda x: x + 1, "CompositeImplicitAutograd")
        library.impl("either", lambda x: x + torch.tensor([2], device="cuda"), key)
        either, x = torch.ops.autograd_test.either, torch.zeros(1)
        assert (either(x).item(), either(x.cuda()).item()) == (1, 2)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("sin", lambda x: x.sin()),
        ("cos", lambda x: torch.autograd.grad(x.sin().sum(), x)[0]),
        ("vstack", lambda x: torch.vstack([x])),  # torch composes it of others
        ("eye", lambda x: torch.eye(1, device=x.device)),
    ],
)
@pytest.mark.filterwarnings("ignore:Warning only once", "ignore:.*autograd kernel was not")
def test_a_program_can_replace_torchs_own_kernel_for_cuda(name, call):
    usual = call(x := leaf(1)).item()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, lambda *_, **__: torch.tensor([7.0], device="cuda"), "CUDA")
        assert (call(x).item(), call(x).is_cuda) == (7, True)
        assert call(x.cpu()).item() == usual
    assert call(x).item() == usual


def doubled_on_the_gpu(x):
    """As a library does that has a kernel, and a fallback for other devices."""
    return x * torch.full(x.shape, 2, device=x.device) if x.is_cuda else x


def test_a_subclass_that_intercepts_functions_sees_the_gpu():
    class Intercepting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.sin:
                return doubled_on_the_gpu(args[0].as_subclass(torch.Tensor))
            return super().__torch_function__(func, types, args, kwargs)

    x = torch.ones(1, device="cuda").as_subclass(Intercepting)
    assert (torch.sin(x).item(), torch.sin(x.cpu()).item()) == (2, 1)
    assert (type(x + 1), (x + 1).is_cuda) == (Intercepting, True)


def test_a_subclass_that_wraps_a_tensor_sees_the_gpu_and_has_gradients():
    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            made = cls._make_wrapper_subclass(cls, inner.shape, device=inner.device)
            made.inner = inner
            return made

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return doubled_on_the_gpu(args[0].inner)

    ones = torch.ones(1, device="cuda")
    x = Wrapper(ones).requires_grad_()
    (total := x + ones).backward(ones)
    assert (total.item(), x.is_cuda, x.grad.is_cuda) == (2, True, True)


def test_autocast_casts_as_on_a_gpu():
    x, weight = leaf(2, 4), leaf(4, 4)
    with torch.autocast("cuda", torch.bfloat16):
        y = F.linear(x, weight)
        results = [y, y.relu(), y.softmax(1), F.layer_norm(y, [4]), y.sum(), y[0].dot(x[0])]
        results += [x.double() @ weight.double(), x.cpu() @ weight.cpu()]
    low, single = torch.bfloat16, torch.float32
    assert [it.dtype for it in results] == [low, low, *[single] * 4, torch.float64, single]
    assert y.equal(x.bfloat16() @ weight.bfloat16().T)
    y.sum().backward()
    assert (weight.grad.dtype, weight.grad.is_cuda) == (single, True)
    assert (x @ weight).dtype is single


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.log_softmax(1),
        lambda x: F.nll_loss(x, torch.arange(256, device=x.device), reduction="sum"),
        lambda x: torch.autograd.grad(F.layer_norm(x, [300], w := x[0]), w, x)[0],
        lambda x: torch.autograd.grad(F.group_norm(x, 4, w := x[0]), w, x)[0],
    ],
)
def test_sums_of_16_bit_floats_are_kept_in_float32(compute):
    x = leaf(256, 300, dtype=torch.bfloat16)
    assert compute(x).equal(compute(x.float()).bfloat16())


def test_a_graph_captures_a_backward_pass():
    x, graph = leaf(3), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.square().sum().backward()
    x.detach().fill_(3)
    graph.replay()
    assert x.grad.tolist() == [6, 6, 6]


def test_a_backward_pass_counts_in_an_estimate():
    with emulate() as chip:
        leaf(4).tanh().sum().backward()
    assert "torch.tanh_backward" in chip.estimate().rough


def test_what_is_compiled_stays_what_it_was():
    assert len(list(torch.compile(torch.nn.Linear(2, 2)).parameters())) == 2
    assert torch.compile(Probe).apply(leaf(2))[0].is_cuda
    assert torch.compile(leaf).__name__ == "leaf"


@pytest.mark.slow
def test_torchs_check_of_an_operator_passes():
    @torch.library.custom_op("autograd_test::same", mutates_args=(), device_types="cuda")
    def same(x: torch.Tensor) -> torch.Tensor:
        return x + torch.zeros(x.shape, device="cuda")

    same.register_fake(torch.empty_like)
    same.register_autograd(lambda _, gradient: gradient)
    assert {*torch.library.opcheck(same, (leaf(4),)).values()} == {"SUCCESS"}
