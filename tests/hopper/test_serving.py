"""What a server needs of `gemm`: no waits, little memory, and the same bits in every process."""

import functools
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import mxfp4_mm
from bench._measure import graphed
from mxfp4_mm import gemm
from mxfp4_mm._backends.call import Call
from mxfp4_mm._backends.gpu import Gpu
from mxfp4_mm._backends.plan import Plan
from mxfp4_mm._backends.tuner import trial_inputs
from mxfp4_mm._exact import exact_gemm
from tests.backends.support import forced
from tests.kernels.support import ones

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

MIB = 1 << 20
OPTIONS = [{}, {"exact": False}, {"activations": "bf16"}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_no_new_m_waits_for_the_gpu(hopper, options):
    a, *weights = ones(4096, 2880, 2880, "cuda")
    for m in 1, 4096:  # builds the kernels, and lets torch's allocator grow
        gemm(a[:m], *weights, **options)
    hopper.loader.wait()
    busy = torch.cuda.Event()
    torch.cuda._sleep(4 * 10**9)
    busy.record()
    for m in range(2, 4096, 37):
        gemm(a[:m], *weights, **options)
    assert not busy.query()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("m", [3, 96, 3000])
def test_memory_beyond_c_is_at_most_a_copy_of_a(m, options):
    a, *weights = ones(m, 3584, 18944, "cuda")
    gemm(a, *weights, **options)  # the first call on a stream makes its counters
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    for _ in range(2):
        size = gemm(a, *weights, **options).nbytes
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    assert peak - before <= size + a.nbytes
    assert torch.cuda.memory_stats()["requested_bytes.all.current"] == before


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_with_no_room_for_that_copy_a_slower_plan_runs(options):
    a, *weights = ones(8192, 4096, 8192, "cuda")
    out = gemm(a, *weights, **options)
    torch.cuda.empty_cache()
    _, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 8 * MIB) / total)
    try:
        hoard = []  # torch still holds the free parts of its segments
        with suppress(torch.OutOfMemoryError):
            while True:
                hoard.append(a.new_empty(8 * MIB))
        refusals = torch.cuda.memory_stats()["num_ooms"]
        gemm(a, *weights, out=out.zero_(), **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > refusals
    assert out.unique().tolist() == [8192]


def in_new_process(program):
    prelude = "import torch, mxfp4_mm, threading\nfrom tests.kernels.support import ones\n"
    root = Path(mxfp4_mm.__file__).parents[1]
    command = [sys.executable, "-c", prelude + program]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


OUTLIERS = """
torch.manual_seed(0)
a, weight = torch.randn(2, 2048, 7168, device="cuda").bfloat16()
a[:, ::900] *= 3000
weights = mxfp4_mm.pack_weights(weight)
sums = [int(mxfp4_mm.gemm(a[:m], *weights).view(torch.int16).sum()) for m in (5, 64, 300, 2048)]
"""


def test_outliers_give_the_same_bits_in_another_process():
    here = {"torch": torch, "mxfp4_mm": mxfp4_mm}
    exec(OUTLIERS, here)
    assert in_new_process(OUTLIERS + "print(*sums)") == [*map(str, here["sums"])]


def test_the_very_first_call_leaves_another_threads_capture_alive():
    program = """
small, large = ones(4, 64, 512, "cuda"), ones(1024, 2048, 512, "cuda")
stream, graph, results = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []
def first_calls():
    with torch.cuda.stream(stream):
        results.extend(mxfp4_mm.gemm(*inputs) for inputs in (small, large))
with torch.cuda.graph(graph):
    doubled = small[0] * 2
    (thread := threading.Thread(target=first_calls)).start()
    thread.join()
graph.replay(), torch.cuda.synchronize()
print(*(x.unique().item() for x in (doubled, *results)))
"""
    assert in_new_process(program) == ["2.0", "512.0", "512.0"]


def test_a_first_call_under_reduce_overhead_reserves_little():
    program = """
inputs = ones(64, 2880, 2880, "cuda")
torch.cuda.empty_cache()
before = torch.cuda.memory_reserved()
compiled = torch.compile(lambda *inputs: mxfp4_mm.gemm(*inputs), mode="reduce-overhead")
values = {compiled(*inputs).unique().item() for _ in range(3)}
print(*values, torch.cuda.memory_reserved() - before)
"""
    value, reserved = in_new_process(program)
    assert value == "2880.0"
    assert int(reserved) < 32 * MIB


def test_the_first_counters_do_not_come_from_a_compiled_graphs_memory():
    """They outlast it, which torch would report as an error."""
    program = """
inputs = ones(512, 2880, 2880, "cuda")
compiled = torch.compile(lambda *inputs: mxfp4_mm.gemm(*inputs), mode="reduce-overhead")
print(*{compiled(*inputs).unique().item() for _ in range(3)})
"""
    assert in_new_process(program) == ["2880.0"]


def test_a_repeated_call_reads_its_own_arguments():
    """The third call with the same shapes takes a shortcut past the checks."""
    a, *weights = ones(4, 64, 512, "cuda")
    bias = torch.full((64,), 4.0, device="cuda").bfloat16()
    gemm(a, *weights), gemm(a, *weights)
    unaligned = torch.cat([a.flatten()[:1], 2 * a.flatten()])[1:].view_as(a)
    assert gemm(unaligned, *weights).unique().tolist() == [1024]
    assert gemm(3 * a, *weights, bias=4 * bias).unique().tolist() == [1552]
    assert gemm(a, *weights, out=a.view(-1)[:256].view(4, 64)).unique().tolist() == [512]
    with pytest.raises(TypeError, match="bias has dtype"):
        gemm(a, *weights, bias=bias.float())
    with pytest.raises(ValueError, match="out has shape"):
        gemm(a, *weights, out=a.new_empty(64, 4))


@pytest.mark.parametrize("m", [4, 1000], ids=["no scratch", "scratch"])
def test_a_repeated_call_skips_the_long_way_and_follows_the_stream(m, monkeypatch):
    a, *weights = ones(m, 4096, 2048, "cuda")
    gemm(a, *weights), gemm(a, *weights)
    torch.ops.mxfp4_mm.gemm(a, *weights)
    monkeypatch.delattr(Gpu, "run")
    for value, stream in enumerate([torch.cuda.Stream(), torch.cuda.default_stream()] * 2):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)
            a.fill_(value)
            results = gemm(a, *weights), torch.ops.mxfp4_mm.gemm(a, *weights)
            assert torch.stack(results).unique().tolist() == [2048 * value]


@pytest.mark.parametrize("in_graphs", [False, True])
def test_products_whose_blocks_wait_for_each_other_can_share_the_gpu(hopper, in_graphs):
    """Each stream's sizes and priority differ, so a product often has only part of the chip."""
    calls = [Call(m, 3088, 2368) for m in (300, 700, 1700, 2500)]
    calls += [Call(8000, 768, 2368), Call(4096, 576, 7168)]
    assert {"pipelined_all", "predecoded"} <= {hopper.plan(call).kernel for call in calls}
    inputs = [trial_inputs(call, "cuda") for call in calls]
    expected = [exact_gemm(*own) for own in inputs]
    wrong = torch.zeros(len(inputs), device="cuda")

    def count_wrong(index):
        a, codes, scales = inputs[index]
        # A, B and C all change, or else an earlier call's scratch or result would be right.
        for factor, signs in ((1, 0), (-2, 0x88)) * 50:
            c = gemm(factor * a, codes ^ signs, scales)
            wrong[index] += c.ne(abs(factor) * expected[index]).any()

    works = [functools.partial(count_wrong, index) for index in range(len(inputs))]
    works = [*map(graphed, works)] if in_graphs else works
    torch.cuda.synchronize()
    for index, work in enumerate(works):
        with torch.cuda.stream(torch.cuda.Stream(priority=-index)):
            torch.cuda._sleep(200_000_000)
            work()
    torch.cuda.synchronize()
    assert not wrong.any()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_an_early_launch_waits_for_the_product_before_it(options):
    """Each product reads the last one's C, and may be given the last one's scratch."""
    a = ones(2048, 16, 2048, "cuda")[0]
    weights = mxfp4_mm.pack_weights(2 * torch.eye(2048, device="cuda"))
    for _ in range(40):
        a = gemm(a, *weights, **options)
    assert a.unique().tolist() == [2**40]


@pytest.mark.parametrize("m", [1, 32, 2048])
def test_an_early_launch_sees_weights_that_the_product_before_it_wrote(m):
    """The first product's C holds the second one's codes: 0x2222 is four ones, 0x4444 four twos."""
    a, codes, scales = ones(m, 4096, 4096, "cuda")
    scales = torch.full_like(scales, 127)
    identity = mxfp4_mm.pack_weights(torch.eye(1024, device="cuda"))
    out, results = codes.view(torch.bfloat16), []
    patterns = [torch.full_like(codes, byte).view(torch.bfloat16) for byte in (0x22, 0x44)]
    for pattern in patterns * 50:
        gemm(pattern, *identity, out=out, activations="bf16")
        results.append(gemm(a, codes, scales))
    assert [c.unique().tolist() for c in results] == [[4096], [8192]] * 50


def test_the_first_call_needs_no_compiler_on_the_path(monkeypatch, tmp_path):
    for variable in "PATH", "CUDA_HOME", "MXFP4_MM_CACHE_DIR":
        monkeypatch.setenv(variable, str(tmp_path))
    program = 'print(mxfp4_mm.gemm(*ones(300, 4096, 512, "cuda")).unique().item())'
    assert in_new_process(program) == ["512.0"]


def test_a_launch_error_is_raised():
    too_many = Plan("warpgroup", 16, 64, splits=32)
    with pytest.raises(RuntimeError, match=r"launching .*warpgroup.* failed: \w+"):
        forced(too_many, *ones(4, 64, 4096, "cuda"))
