"""What `emulate()` changes in torch and Triton, and how it builds extensions."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.cpp_extension import load_inline

import mxfp4_mm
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


def test_a_chip_takes_the_tensors_of_one_device():
    devices = torch.device("cpu"), torch.device("cuda")
    with emulate() as chip:
        assert list(map(current_chip, devices)) == [chip, None]
        with visible_gpu(), ThreadPoolExecutor(1) as pool:
            assert list(map(current_chip, devices)) == [None, chip]
            assert list(pool.map(current_chip, devices)) == [None, chip]


@triton.jit
def increment(x):
    tl.store(x, tl.load(x) + 1)


def test_blocks_that_overlap_on_two_threads_stay_apart():
    a, weights = torch.ones(4, 512).bfloat16(), mxfp4_mm.pack_weights(torch.ones(32, 512))
    first_in, second_in, first_out = (threading.Event() for _ in range(3))
    before = torch.Tensor.data_ptr, torch.cuda.is_available, threading.Thread.start

    def first():
        try:
            with emulate() as chip, ThreadPoolExecutor(1) as helper:
                first_in.set(), second_in.wait()
                increment[(1,)](x := torch.zeros(1))
                helper.submit(increment[(1,)], x).result()
        finally:
            first_out.set()
        return x.item(), len(chip.launches)

    def second():
        first_in.wait()
        with emulate() as chip, visible_gpu():
            second_in.set(), first_out.wait()
            increment[(1,)](x := torch.zeros(1, device="cuda"))
        return x.item(), len(chip.launches)

    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(first), pool.submit(second)]
    assert [job.result() for job in jobs] == [(2, 2), (1, 1)]
    assert (torch.Tensor.data_ptr, torch.cuda.is_available, threading.Thread.start) == before
    assert mxfp4_mm.gemm(a, *weights).unique().item() == 512


def test_a_thread_with_no_block_keeps_its_real_gpu(monkeypatch):
    monkeypatch.setattr("mxfp4_mm.gfx950._host.current.has_real_gpu", lambda: True)
    monkeypatch.setattr(triton.runtime.driver, "_active", "the real driver")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: "waited")

    def seen():
        return triton.runtime.driver.active, torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(seen).result() == ("the real driver", "waited")
        with emulate():
            assert pool.submit(seen).result() == ("the real driver", "waited")
            assert triton.runtime.driver.active.get_current_target().arch == "gfx950"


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
