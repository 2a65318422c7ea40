"""Where gemm's launches go: streams, graphs and devices."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mxfp4_mm import gemm, pack_weights
from mxfp4_mm._backends.call import Call
from tests.backends.support import forced, gpu_of

pytestmark = pytest.mark.gpu


def ones(rows, columns, device="cuda"):
    return torch.ones(rows, columns, dtype=torch.bfloat16, device=device)


def replayed_on_doubled_input(a, weights, multiply=gemm):
    """A launch on another stream than the capturing one would be missing from the graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        c = multiply(a, *weights)
    a *= 2
    graph.replay()
    return c.unique().tolist()


@pytest.mark.parametrize(("m", "k"), [(4, 512), (16, 2048), (64, 1024), (2048, 4096)])
def test_a_graph_captures_a_shapes_first_call(m, k):
    a, weights = ones(m, k), pack_weights(ones(208, k))
    assert replayed_on_doubled_input(a, weights) == [2 * k]


def test_a_graph_captures_a_later_call():
    a, weights = ones(4, 512), pack_weights(ones(64, 512))
    gemm(a, *weights)
    assert replayed_on_doubled_input(a, weights) == [1024]


@pytest.mark.parametrize(("m", "k"), [(16, 2048), (64, 1024), (1024, 4096)])
@pytest.mark.parametrize("options", [("mxfp4", True), ("mxfp4", False), ("bf16", True)], ids=str)
def test_every_plan_launches_on_the_current_stream(m, k, options):
    weights = pack_weights(ones(2048, k))
    for plan in gpu_of("cuda").candidates(Call(m, 2048, k, *options)):
        multiply = functools.partial(forced, plan, options=options)
        assert replayed_on_doubled_input(ones(m, k), weights, multiply) == [2 * k], plan


@pytest.mark.parametrize(("m", "n"), [(4, 64), (2048, 2048)])
def test_each_thread_keeps_to_its_own_stream(m, n):
    weights = pack_weights(ones(n, 512))
    gemm(ones(m, 512), *weights)
    torch.cuda.synchronize()

    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            a = ones(m, 512)
            torch.cuda._sleep(50_000_000)  # a launch on any other stream would overtake the fill
            a.fill_(value)
            return torch.stack([gemm(a, *weights) for _ in range(20)]).unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, (2, 3, 4, 6))) == [[1024], [1536], [2048], [3072]]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used_not_the_current_one():
    with torch.cuda.device(0):
        c = gemm(ones(4, 512, "cuda:1"), *pack_weights(ones(64, 512, "cuda:1")))
        assert torch.cuda.current_device() == 0
    assert c.device == torch.device("cuda:1")
    assert c.unique().tolist() == [512]


def test_a_cpu_tensor_among_gpu_ones_is_named():
    with pytest.raises(ValueError, match="b_shuffle is on cpu; it must be on cuda:0"):
        gemm(ones(4, 512), *pack_weights(ones(64, 512, "cpu")))
