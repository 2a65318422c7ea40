"""Choosing a compiler, and telling a program's mistakes from the emulator's limits."""

import ctypes
import re

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.cpp_extension import load_inline

from mxfp4_mm._evaluator import runner
from mxfp4_mm.gfx950 import BuildFailure, NotEmulated, hip_compiler
from mxfp4_mm.gfx950._host.hip import toolchain

VARIABLE = "MXFP4_MM_HIP_COMPILER"


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ("#include <hipblaslt/hipblaslt.h>", NotEmulated, "hipBLASLt.*outside"),
        ("#include <hip/hip_fp6.h>", NotEmulated, "hip_fp6.h"),
        ("__device__ float f() { return __hmax_nan(1, 2); }", NotEmulated, "__hmax_nan"),
        ('extern "C" int hipMemPoolCreate(); int f() { return hipMemPoolCreate(); }',)
        + (NotEmulated, "function hipMemPoolCreate"),
        ("namespace std {} int f() { return std::gcd(4, 6); }", NotEmulated, "gcd"),
        ("#include <mine.h>", BuildFailure, "'mine.h' file not found"),
        ("int mine(); int f() { return mine(); }", BuildFailure, r"nothing defines mine\(\)"),
        ("__device__ int f() { return min(1); }", BuildFailure, "no matching function"),
    ],
)
def test_a_build_fails_as_ours_or_the_programs(chip, build, source, kind, message):
    with pytest.raises(kind, match=message) as caught:
        build(source)
    assert chip.faults == [caught.value]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ("x.cumprod(0);", NotEmulated, "cumprod"),
        ("using namespace torch::autograd;", NotEmulated, "autograd"),
        ("x.is_contiguos();", BuildFailure, "did you mean 'is_contiguous'"),
        ("x.data_ptr<__hip_bfloat16>();", BuildFailure, "at::BFloat16"),
    ],
)
def test_what_torch_has_and_its_stand_in_lacks_is_our_limit(build, line, kind, message):
    with pytest.raises(kind, match=message):
        build(f"#include <torch/types.h>\nvoid f(torch::Tensor x) {{ {line} }}")


def test_a_changed_header_is_built_again(build, tmp_path):
    def value(number):
        (tmp_path / "value.h").write_text(f"#define VALUE {number}")
        return build('#include "value.h"\nextern "C" int value() { return VALUE; }').value()

    assert (value(1), value(2)) == (1, 2)


def test_flags_and_headers_are_as_torch_on_rocm_has_them(served, tmp_path, monkeypatch):
    """HIP gets the C++ flags and its runtime's header, and runs only if gfx950 is a target."""
    source = """
        __global__ void fill(int* out) { out[threadIdx.x] = VALUE; }
        extern "C" void run(int* out) { fill<<<1, 1>>>(out); }
    """

    def filled(*flags):
        options = {"no_implicit_headers": True, "is_python_module": False}
        options |= {"extra_cflags": ["-DVALUE=3"], "extra_cuda_cflags": flags}
        path = load_inline("fill", "", source, build_directory=str(tmp_path), **options)
        out = torch.zeros(1, dtype=torch.int32, device="cuda")
        ctypes.CDLL(path).run(ctypes.c_void_p(out.data_ptr()))
        return out.item()

    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942")
    assert filled("--offload-arch=gfx950") == 3
    with pytest.raises(BuildFailure, match="built only for gfx942"):
        filled()


@triton.jit
def nothing(x):
    tl.store(x, 0)


@pytest.mark.parametrize(
    ("variable", "use"),
    [
        ("TRITON_CACHE_DIR", lambda build: build("// device code")),
        ("TRITON_CACHE_DIR", lambda _: nothing[(1,)](torch.ones(1))),
        ("TORCH_EXTENSIONS_DIR", lambda _: load_inline("name", "", "// device code")),
        ("TORCH_EXTENSIONS_DIR", lambda _: runner.emulated(None).__enter__()),
    ],
)
def test_an_unwritable_cache_is_named_with_its_variable(
    chip, build, tmp_path, monkeypatch, variable, use
):
    (tmp_path / "file").touch()
    folder = tmp_path / "file" / "cache"
    monkeypatch.setenv(variable, str(folder))
    with pytest.raises(NotEmulated, match=f"{re.escape(str(folder))}.*{variable}") as caught:
        use(build)
    assert chip.faults == [caught.value]


def test_the_variable_chooses_the_compiler(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    assert hip_compiler().startswith("ROCm 7.1")
    monkeypatch.setenv(VARIABLE, "zig")
    assert hip_compiler().startswith("clang")
    monkeypatch.setenv(VARIABLE, "gcc")
    with pytest.raises(NotEmulated, match="rocm or zig"):
        hip_compiler()


def test_a_compiler_that_the_machine_kills_is_our_limit(chip, tmp_path):
    with pytest.raises(NotEmulated, match="stopped a compiler: Killed"):
        toolchain.run(tmp_path, "sh", "-c", "kill -KILL $$")
