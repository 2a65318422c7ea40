"""The entry's gfx950 kernel built for Hopper: the only run of its indexing on silicon."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import submission
from mxfp4_mm._backends import cdna4
from mxfp4_mm._backends.call import Call
from mxfp4_mm._backends.gpu import Gpu
from mxfp4_mm._backends.plan import Plan, kernel
from mxfp4_mm._backends.repeats import Repeats

pytestmark = pytest.mark.gpu

S2 = 16, 2112, 7168
SOURCE = str(Path(__file__).with_name("kernels") / "split_k_on_hopper.cu")


def plan_of(pairs, splits):
    """A tile is one fragment high, which on Hopper is 8 rows."""
    options = 4, "CACHED", "ONCE", "Polled" if splits > 1 else "Unsplit"
    return Plan("split_k", 8, 32 * pairs, options, splits)


def schedule(*arguments):
    """gfx950's own, with half as many lanes to a wave."""
    original = cdna4.schedule(*arguments)
    (launch,) = original.launches
    function = "entry::" + launch.kernel.function.replace("SplitK", "entry::SplitK")
    for name in "Unsplit", "Polled":
        function = function.replace(name, f"entry::{name}")
    own = kernel(SOURCE, function, ROUNDS_A=True, Epilogue="Unchanged")
    return original._replace(launches=[launch._replace(kernel=own, threads=launch.threads // 2)])


@pytest.fixture
def launch(hopper, monkeypatch):
    monkeypatch.setattr(hopper.runtime, "compiles_ahead", False)
    gpu = Gpu(SimpleNamespace(schedule=schedule), hopper.runtime, Repeats())

    def launch(plan, a, b, scales, out=None):
        call = Call(len(a), len(b), a.shape[1])
        return gpu.run(call, plan, ("a", "b", "scales", "c"), (a, b, scales, out), call[:2])

    return launch


def trial(shape, seed=0):
    inputs = submission._trial_inputs(*shape, "cuda", spread=40 + seed)
    return inputs, submission._plain_product(*inputs)


@pytest.mark.parametrize("shape", [(83, 304, 1856), (1, 16, 64), (17, 48, 192), S2], ids=str)
def test_every_partition_is_exact(launch, shape):
    inputs, expected = trial(shape)
    for pairs in range(1, 5):
        for splits in 1, 2, 7, 8:
            plan = plan_of(pairs, splits)
            out = torch.full_like(expected, torch.nan)
            assert torch.equal(launch(plan, *inputs, out), expected), plan


def count_wrong(launch, trials, calls):
    plan, wrong = plan_of(2, 7), torch.zeros((), device="cuda")
    for call in range(calls):
        inputs, expected = trials[call % len(trials)]
        wrong += launch(plan, *inputs).ne(expected).any()
    return int(wrong)


def test_the_reduction_is_right_for_100_000_calls_on_changing_inputs(launch):
    trials = [trial(S2, seed) for seed in range(6)] + [trial((5, 304, 1856))]
    assert count_wrong(launch, trials, 100_000) == 0


def test_streams_and_threads_do_not_share_counters(launch):
    trials = [trial((16, 256, 7168), seed) for seed in range(3)]
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # so that every stream has a queue of launches
            return count_wrong(launch, trials, 200)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [0] * 4


@pytest.mark.parametrize("warmed_up", [False, True])
def test_graphs_that_replay_at_once_do_not_share_counters(launch, warmed_up):
    plan, trials = plan_of(2, 7), [trial((16, 256, 7168), i) for i in (0, 1)]
    launch(plan if warmed_up else plan_of(1, 1), *trials[0][0])
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in trials], []
    for graph, (inputs, _) in zip(graphs, trials, strict=True):
        with torch.cuda.graph(graph):
            outputs.append([launch(plan, *inputs) for _ in range(50)])
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            graph.replay()
    torch.cuda.synchronize()
    for results, (_, expected) in zip(outputs, trials, strict=True):
        assert all(torch.equal(c, expected) for c in results)
