"""Extensions with torch's tensors, pybind11's modules and HIP's everyday headers."""

from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import load, load_inline

from mxfp4_mm import dequantize, quantize
from mxfp4_mm.gfx950 import KernelFault

SOURCE = Path(__file__).with_name("kernels") / "extension.cu"


@pytest.fixture
def extension(served, tmp_path):
    return load("example", [str(SOURCE)], build_directory=str(tmp_path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_go_in_and_come_out(chip, extension, dtype):
    x = torch.randn(70, device="cuda").to(dtype)
    out = extension.scale(x, factor=3)
    assert out.is_cuda
    assert out.equal(x * 3)
    assert extension.scale(x).equal(torch.ops.emulated_example.scale(x, 2.0))
    assert len(chip.launches) == 3


def test_an_operator_on_host_tensors_takes_its_cpu_kernel(chip, extension):
    assert torch.ops.emulated_example.scale(torch.arange(4.0).view(2, 2).T, 2.0).item() == 1
    assert not chip.launches


def test_an_operator_can_be_given_a_gradient(extension):
    operators = torch.ops.emulated_example
    with torch.library._scoped_library("emulated_example", "FRAGMENT") as library:
        torch.library.register_autograd(
            operators.scale.default,
            lambda _, dy: (operators.plain(dy, 3.0, 0), None),
            lib=library,
            setup_context=lambda ctx, inputs, keyword_only_inputs, output: None,
        )
        x = torch.ones(2, device="cuda", requires_grad=True)
        operators.scale(x, 3.0, beyond=0).backward(x.detach())
    assert x.grad.tolist() == [3, 3]


def test_a_fault_is_raised_through_the_binding(chip, extension):
    with pytest.raises(KernelFault, match="out of bounds in scale_kernel") as caught:
        extension.scale(torch.ones(4, device="cuda"), beyond=1)
    assert chip.faults == [caught.value]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda it, x: it.scale(x.cpu()), RuntimeError, r"x of \[4\] must be dense on the GPU"),
        (lambda it, x: it.scale(x.int()), RuntimeError, "not implemented for 'Int'"),
        (lambda it, x: it.maths(x.half()), RuntimeError, "scalar type Float but found Half"),
        (lambda it, x: it.scale(1.0), TypeError, "a float is no tensor"),
        (lambda it, x: it.scale(x, 1.0, 1 << 63), TypeError, "does not fit"),
        (lambda it, x: it.scale(x, size=1), TypeError, "incompatible function arguments"),
        (lambda it, x: it.rearrange(x[:3], None), RuntimeError, "invalid for input of size 3"),
    ],
)
def test_errors_are_torchs_own(chip, extension, call, error, message):
    with pytest.raises(error, match=message):
        call(extension, torch.ones(4, device="cuda"))
    assert not chip.faults


def test_operations_and_the_standard_library(extension, tmp_path):
    x = torch.arange(8.0, device="cuda")
    out, sizes = extension.rearrange(x, torch.ones(2, device="cuda", dtype=torch.bfloat16))
    assert (out.tolist(), out.dtype, sizes) == ([[3, 5], [4, 6]], torch.bfloat16, [2, 2])
    column = extension.clear_corner(x)
    assert (column.is_cuda, column.tolist(), x.sum().item()) == (True, [1, 0, 0, 0], 13)
    (tmp_path / "words").write_text("größe zwei", encoding="utf-8")
    assert extension.first_word(str(tmp_path / "words")) == "größe7"


def test_python_objects_go_in_and_come_out(extension):
    x = torch.arange(4.0, device="cuda").view(2, 2).T
    assert extension.column_sums((x, torch.Tensor.tolist)) == [1, 5]
    with pytest.raises(RuntimeError, match="Expected"):
        extension.column_sums((x,))


def test_device_maths(extension):
    x = 3 * torch.randn(64, device="cuda")
    size = x.abs()
    expected = [size.clamp(min=1), x * 8, size.log2().floor(), x.exp(), size.sqrt(), x.tanh()]
    expected += [size**1.5, x.round(), x.trunc().clamp(min=-1), x.sin()]
    torch.testing.assert_close(extension.maths(x).cpu(), torch.stack(expected).cpu())


def test_narrow_floats_round_as_torch_does(extension):
    x = torch.randn(32, device="cuda").clamp(-2.5, 2.5)
    x[0] = 3  # so that the block's scale is 1/2
    brain, fp4 = x.bfloat16(), dequantize(*quantize(x))
    expected = [brain, brain, brain.abs(), x.half(), x.half() + 1]
    expected += [x.to(torch.float8_e4m3fn), x.to(torch.float8_e5m2), fp4, fp4]
    assert extension.round(x).tolist() == [row.float().tolist() for row in expected]


def test_atomics_and_shuffles_of_bfloat16(extension):
    assert extension.sums(torch.arange(64.0, device="cuda") % 2 * 2).tolist() == [64, 128, 0, 64]


def test_a_graph_replays_an_extensions_launch(extension):
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = extension.scale(x)
    x.fill_(5)
    graph.replay()
    assert out.tolist() == [10] * 4


@pytest.mark.slow
def test_load_inline_binds_the_functions_that_it_is_given(chip, tmp_path):
    source = """
        __global__ void twice(float* x) { x[threadIdx.x] *= 2; }
        void run(torch::Tensor x) {
            TORCH_CHECK(x.is_cuda());
            twice<<<1, 2>>>(x.data_ptr<float>());
        }
    """
    declaration = "void run(torch::Tensor x);"
    module = load_inline(
        "twice", declaration, source, functions=["run"], build_directory=str(tmp_path)
    )
    x = torch.tensor([1.0, 2.0])
    assert module.run(x) is None
    assert x.tolist() == [2, 4]
