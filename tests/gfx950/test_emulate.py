"""What `emulate()` changes in torch and Triton, and how it builds extensions."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from torch.utils.cpp_extension import load_inline

from mxfp4_mm.gfx950 import current_chip, emulate, visible_gpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.float4_e2m1fn_x2])
def test_new_allocations_are_poisoned(chip, dtype):
    like = torch.zeros(8, dtype=torch.uint8).view(dtype)
    for tensor in (torch.empty(8, dtype=dtype), torch.empty_like(like), like.new_empty(8)):
        assert tensor.view(torch.uint8).eq(255).all()


def test_everything_is_put_back_even_after_an_error():
    def state():
        patched = (torch.Tensor.data_ptr, torch.cuda.synchronize, ctypes.CDLL.__getitem__)
        return triton.runtime.driver._active, torch._C._len_torch_function_stack(), *patched

    before = state()
    with pytest.raises(KeyError), emulate():
        assert triton.runtime.driver.active.get_current_target().arch == "gfx950"
        raise KeyError
    assert state() == before


def test_the_current_chip_is_this_threads_innermost():
    with emulate() as outer, ThreadPoolExecutor(1) as pool:
        with emulate() as inner:
            assert current_chip() is inner
            assert pool.submit(current_chip).result() is None
        assert current_chip() is outer
    assert current_chip() is None


def test_the_benchmarker_calls_nothing(chip):
    benchmark = triton.runtime.driver.active.get_benchmarker()
    assert benchmark(pytest.fail, quantiles=(0.5, 0.2, 0.8)) == [1.0] * 3
    assert triton.testing.do_bench(pytest.fail) == 1.0


def test_a_launch_goes_to_the_innermost_chip_from_any_thread(chip, build):
    extension, source = build("counts"), torch.arange(64, dtype=torch.int32)
    outs = [torch.zeros_like(source) for _ in range(4)]
    with emulate() as inner, ThreadPoolExecutor(4) as pool:
        errors = list(pool.map(lambda out: extension.run("strided_copy", out, source, 1), outs))
    assert errors == [0] * 4
    assert all(out.equal(source) for out in outs)
    assert (len(inner.launches), len(chip.launches)) == (4, 0)


@pytest.mark.parametrize(
    ("launch", "error"), [({"groups": 0}, 9), ({"threads": 1025}, 9), ({"lds": 163841}, 1)]
)
def test_an_impossible_launch_gives_the_launcher_an_error_once(chip, build, launch, error):
    extension, tensor = build("counts"), torch.zeros(1)
    assert extension.run("nops", tensor, tensor, **launch) == error
    assert not chip.launches
    assert extension.run("nops", tensor, tensor) == 0


def test_a_second_build_comes_from_the_cache(build, monkeypatch):
    first = build("counts")
    monkeypatch.setattr("subprocess.run", pytest.fail)
    assert build("counts").library._name == first.library._name


@pytest.mark.parametrize(
    ("body", "message"), [("oops;", "undeclared identifier"), ('asm("v_oops");', "v_oops")]
)
def test_a_failed_build_gives_the_compilers_message(chip, tmp_path, body, message):
    source = f"__attribute__((global)) void kernel() {{ {body} }}"
    with pytest.raises(RuntimeError, match=message) as caught:
        load_inline(
            "broken",
            "",
            source,
            build_directory=str(tmp_path),
            no_implicit_headers=True,
            is_python_module=False,
        )
    assert chip.faults == [caught.value]


def test_a_hip_error_that_nobody_read_ends_with_its_block():
    with emulate(), visible_gpu():
        hip = ctypes.CDLL("libamdhip64.so")
        assert hip.hipModuleLoad(ctypes.byref(ctypes.c_void_p()), b"absent.co") != 0
        assert hip.hipPeekAtLastError() != 0
    with emulate():
        assert hip.hipGetLastError() == 0
