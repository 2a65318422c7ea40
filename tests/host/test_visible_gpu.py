"""torch and Triton as an entry sees them on the runner."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from mxfp4_mm._evaluator import runner
from mxfp4_mm.gfx950 import BuildFailure, KernelFault, NotEmulated, emulate


@triton.jit
def double(x, out):
    lanes = tl.arange(0, 2)
    tl.store(out + lanes, 2 * tl.load(x + lanes))


def on_gpu(*values):
    return torch.tensor(values, device="cuda")


def saved_and_loaded(tensor, **options):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_a_compiled_kernel_knows_its_registers(chip):
    compiled = double[(1,)](torch.ones(2), torch.ones(2))
    assert (compiled.n_regs, compiled.n_spills) == (chip.launches[0].vector_registers, 0)


def test_only_the_runner_has_a_gpu(chip):
    before = torch.cuda.is_available(), torch.version.hip, torch.Generator, open
    with runner.emulated(None):
        assert torch.cuda.is_available()
        assert torch.version.hip.startswith("7.1")
        assert torch.cuda.get_device_properties(0).gcnArchName == "gfx950"
        with torch.accelerator.device_index(0):
            assert torch.accelerator.current_stream() == torch.cuda.default_stream()
        assert triton.runtime.driver.active.get_active_torch_device().type == "cuda"
        assert triton.testing.get_dram_gbps() > 1000
    assert (torch.cuda.is_available(), torch.version.hip, torch.Generator, open) == before
    assert on_gpu(1).is_cpu


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x[1:].view(torch.int32),
        lambda x: x.new_empty(2),
        lambda x: torch.cat([x, x]).max(0).indices,
        lambda x: x * torch.tensor(2),
        lambda x: x[torch.tensor([0])],
        lambda x: torch.ones(2).to(x),
        lambda x: torch.ones(2).to(0, torch.int8),
        lambda x: torch.ones(2).cuda(),
        lambda x: torch.ones(2).type(x.type()),
        lambda x: torch.asarray(torch.ones(2), device="cuda"),
        lambda x: saved_and_loaded(x),
        lambda x: saved_and_loaded(x.cpu(), map_location="cuda"),
        lambda x: torch.empty(2, device=x.device),
        lambda x: torch.randn(2, device="cuda", generator=torch.Generator("cuda")),
        lambda x: torch.nn.Linear(2, 2).cuda()(x),
        lambda x: torch.vmap(lambda item: item * x)(x),
        lambda x: torch.sparse.mm(x[None].to_sparse(), x[:, None]),
        lambda x: torch.jit.trace(torch.neg, x)(x),
        lambda x: ThreadPoolExecutor(1).submit(torch.empty, 2, device="cuda").result(),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
def test_what_is_on_the_gpu_says_so(served, make):
    made = make(on_gpu(1.0, 2.0))
    assert (made.device, made.is_cuda, made.is_cpu) == (torch.device("cuda:0"), True, False)


def test_the_default_device_can_be_the_gpu(served):
    with torch.device("cuda"):
        assert torch.ones(1).is_cuda
    assert torch.ones(1).is_cpu


def test_the_host_has_memory_of_its_own(served):
    x = torch.ones(2)
    moved = x.cuda()
    back = moved.cpu()
    moved.zero_()
    assert moved.cuda() is moved
    assert repr(moved) == "tensor([0., 0.], device='cuda:0')"
    assert (x.is_cpu, x.tolist(), back.is_cpu, back.tolist()) == (True, [1, 1], True, [1, 1])
    assert torch.empty_like(moved, device="cpu").is_cpu
    with pytest.raises(RuntimeError, match="same device"):
        moved + x
    with pytest.raises(RuntimeError, match="same device"):
        x[on_gpu(0)]
    assert torch.tensor([moved[0], moved[1]]).is_cpu
    with pytest.raises(TypeError, match="numpy"):
        moved.numpy()
    with pytest.raises(ValueError, match="out cannot be accessed from Triton"):
        double[(1,)](moved, x)


@pytest.mark.parametrize(
    "move", [lambda x: x.cuda(1), lambda x: x.to("cuda:1"), lambda x: x.new_ones(1, device=1)]
)
def test_there_is_no_second_gpu(served, move):
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        move(torch.ones(1))


def test_triton_takes_anything_with_an_address(served):
    x, out = on_gpu(1.0, 2.0, 3.0), on_gpu(0.0, 0.0)

    def shifted(by):
        return SimpleNamespace(dtype=x.dtype, data_ptr=lambda: x.data_ptr() + by)

    double[(1,)](shifted(4), triton.reinterpret(out, tl.float32))
    assert out.tolist() == [4, 6]
    with pytest.raises(KernelFault, match="offset 12 of x"):
        double[(1,)](shifted(8), out)


def test_a_grid_that_the_chip_cannot_count_is_refused(served):
    with pytest.raises(RuntimeError, match="invalid argument"):
        double[(1 << 24,)](on_gpu(1.0, 2.0), on_gpu(0.0, 0.0))


def test_a_graph_replays_kernels_and_torchs_operations(chip, served):
    x, total, graph = on_gpu(1.0, 2.0), on_gpu(0.0, 0.0), torch.cuda.CUDAGraph()
    with torch.inference_mode(), torch.cuda.graph(graph):
        doubled = torch.empty_like(x)
        double[(1,)](x + 1, doubled)
        total += doubled
        result = total.sum()
    assert (total.tolist(), chip.launches) == ([0, 0], [])
    assert result.isnan()
    graph.replay()
    x.zero_()
    graph.replay()
    assert (total.tolist(), result.item(), len(chip.launches)) == ([6, 8], 14, 2)


def test_a_stream_that_waits_for_a_capture_joins_it(served):
    x, side, graph = on_gpu(1.0), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)
            with pytest.raises(RuntimeError, match="capturing"):
                x.item()
    assert x.item() == 1
    graph.replay()
    assert x.item() == 2


def test_events_and_torchs_operations_get_estimates():
    def milliseconds(work):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        return start.elapsed_time(end)

    with emulate(estimate=True), runner.emulated(None):
        small, large = torch.ones(8, device="cuda"), torch.ones(1 << 22, device="cuda")
        nothing = milliseconds(lambda: None)
        assert milliseconds(lambda: torch.empty_like(large)[1:].t()) == nothing
        assert nothing <= milliseconds(small.neg) < milliseconds(large.neg)
        assert triton.testing.do_bench(small.neg) < triton.testing.do_bench(large.neg)


def test_torch_compile_runs_eagerly_and_says_so(served):
    compiled = torch.compile(mode="max-autotune")(torch.neg)
    assert not served.stand_ins
    assert compiled(on_gpu(1)).item() == -1
    assert served.stand_ins == {"torch.compile"}


def test_a_custom_operators_body_has_the_gpu_too(served):
    @torch.library.custom_op("visible_gpu_test::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty(2, device="cuda")
        double[(1,)](x, out)
        return out

    assert torch.ops.visible_gpu_test.doubled(doubled(on_gpu(1.0, 2.0))).tolist() == [4, 8]


def test_an_operation_that_only_gpus_have_is_our_limit(served):
    x = torch.ones(1, 1, dtype=torch.bfloat16, device="cuda")
    with pytest.raises(NotEmulated, match="mm runs on the CPU here"):
        torch.mm(x, x, out_dtype=torch.float32)


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda: torch.utils.cpp_extension.CUDAExtension("it", []), "only with load_inline"),
        (lambda: torch._C._cuda_getCurrentStream(0), "_cuda_getCurrentStream"),
        (lambda: torch.cuda.CUDAGraph().enable_debug_mode(), "CUDAGraph.enable_debug_mode"),
        (
            lambda: torch.zeros(2, 2, dtype=torch.float4_e2m1fn_x2).cuda()[on_gpu(0)],
            "Float4_e2m1fn_x2",
        ),
    ],
)
def test_what_only_torch_for_rocm_has_is_our_limit(chip, served, use, name):
    with pytest.raises(NotEmulated, match=name) as caught:
        use()
    assert chip.faults == [caught.value]


def test_a_name_that_no_torch_has_is_the_programs_mistake(chip, served):
    assert not hasattr(torch.cuda.CUDAGraph(), "misspelt")
    assert not hasattr(torch._C, "misspelt")
    assert not chip.faults


def test_utils_is_there(served):
    from utils import make_match_reference

    check = make_match_reference(torch.neg, rtol=0, atol=0.5)
    assert check(on_gpu(1.0, 2.0), on_gpu(-1.25, -2.0))[0]
    right, message = check(on_gpu(1.0, 2.0), on_gpu(-1.0, 2.0))
    assert not right
    assert "ERROR at (1,): 2.0 -2.0" in message


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda: __import__("flydsl"), "FlyDSL"),
        (lambda: __import__("_mlir"), "FlyDSL"),
        (lambda: torch._scaled_mm(*[on_gpu(1.0)] * 4), "hipBLASLt"),
        (lambda: __import__("ctypes").CDLL("/opt/rocm/lib/libhipblaslt.so"), "hipblaslt"),
    ],
)
def test_what_is_out_of_scope_is_recorded_as_our_limit(chip, served, use, name):
    with pytest.raises(NotEmulated, match=f"{name}.*outside the emulator's scope") as caught:
        use()
    assert chip.faults == [caught.value]


def test_a_package_that_only_the_runner_has_is_our_limit(served, monkeypatch):
    monkeypatch.setattr("sys.path", [])
    monkeypatch.delitem(sys.modules, "einops", raising=False)
    with pytest.raises(NotEmulated, match="pip install einops"):
        exec("import einops", {"__name__": "submission"})
    with pytest.raises(ImportError):
        exec("import einops", {"__name__": "some_library"})


@triton.jit(debug=True)
def talk(x):
    value = tl.load(x + tl.arange(0, 2))
    tl.device_print("value", value)
    tl.device_assert(value > 0, "value must be positive")


def test_triton_prints_and_asserts(chip, capsys):
    talk[(1,)](torch.tensor([1.5, 2.0]), num_warps=1)
    assert {*capsys.readouterr().out.splitlines()} == {
        "pid (0, 0, 0) idx (0) value: 1.500000",
        "pid (0, 0, 0) idx (1) value: 2.000000",
    }
    with pytest.raises(KernelFault, match="value must be positive"):
        talk[(1,)](torch.tensor([1.5, -2.0]), num_warps=1)


@triton.jit
def misshapen(size: tl.constexpr):
    tl.static_assert(size < 8)
    tl.arange(0, size)


def test_a_failed_triton_build_is_recorded_unless_the_kernel_declined(chip):
    with pytest.raises(triton.CompilationError):
        misshapen[(1,)](8)
    assert not chip.faults
    with pytest.raises(triton.CompilationError):
        misshapen[(1,)](3)
    (failure,) = chip.faults
    assert isinstance(failure, BuildFailure)
    assert "power of 2" in str(failure)
