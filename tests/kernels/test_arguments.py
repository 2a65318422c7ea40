"""A bad argument or GPU gets an error that names it, before any launch."""

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import submission
from mxfp4_mm.gfx950 import emulate
from tests.kernels.support import ones

BAD = {
    "A is torch.float16, but must be torch.bfloat16": lambda a, b, s: (a.half(), b, s),
    "A is a list, but must be a tensor": lambda a, b, s: (a.tolist(), b, s),
    r"A has shape \[512\], but must have 2": lambda a, b, s: (a[0], b, s),
    "A has k = 96, but k must be a multiple of 64": lambda a, b, s: (a[:, :96], b[:, :48], s),
    "A has k = 0": lambda a, b, s: (a[:, :0], b[:, :0], s),
    "B_shuffle is torch.int8, but must be": lambda a, b, s: (a, b.view(torch.int8), s),
    "B_shuffle has n = 24, but n must be a multiple of 16": lambda a, b, s: (a, b[:24], s),
    r"B_shuffle has shape \[64, 128\], but must have \[64, 256\] .* A's k = 512": (
        lambda a, b, s: (a, b[:, :128], s)
    ),
    "B_scale_sh is torch.float32, but must be": lambda a, b, s: (a, b, s.float()),
    r"B_scale_sh has shape \[64, 16\], but must have \[256, 16\]": lambda a, b, s: (a, b, s[:64]),
    "B_scale_sh is on meta, but must be on cpu": lambda a, b, s: (a, b, s.to("meta")),
    "A is on meta, but must be on a cpu device": lambda *all: [x.to("meta") for x in all],
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_argument_is_named(message):
    a, b_shuffle, b_scale_sh = BAD[message](*ones(4, 64, 512, "cpu"))
    with emulate() as chip:
        with pytest.raises((TypeError, ValueError), match=message):
            submission.custom_kernel((a, None, None, b_shuffle, b_scale_sh))
        with pytest.raises((TypeError, ValueError), match=message):
            submission.run(submission._PLAIN, a, b_shuffle, b_scale_sh)
    assert chip.launches == []


@pytest.mark.gpu
def test_a_cpu_tensor_among_gpu_ones_is_named(device):
    a, b_shuffle, b_scale_sh = ones(4, 64, 512, device)
    with pytest.raises(ValueError, match="B_shuffle is on cpu, but must be on cuda:0"):
        submission.best_plan(a, b_shuffle.cpu(), b_scale_sh)
    with pytest.raises(ValueError, match="A is on cpu, but must be on a cuda device"):
        submission.best_plan(a.cpu(), b_shuffle.cpu(), b_scale_sh.cpu())


def test_a_bad_plan_or_out_is_named():
    inputs = ones(4, 64, 512, "cpu")
    with emulate():
        with pytest.raises(TypeError, match="plan is a str"):
            submission.run("fused", *inputs)
        with pytest.raises(ValueError, match=r"out has shape \[4, 512\], but must have \[4, 64\]"):
            submission.run(submission._PLAIN, *inputs, out=inputs[0].clone())


@pytest.mark.parametrize(
    ("target", "name"),
    [(GPUTarget("hip", "gfx942", 64), "gfx942"), (GPUTarget("cuda", 80, 32), "sm80")],
)
def test_an_unsupported_gpu_is_told_the_supported_ones(monkeypatch, target, name):
    with emulate(), monkeypatch.context() as patch:
        patch.setattr(triton.runtime.driver.active, "get_current_target", lambda: target)
        with pytest.raises(RuntimeError, match=f"this GPU is {name}.*MI355X.*H100"):
            submission.best_plan(*ones(4, 64, 512, "cpu"))


def test_a_launch_error_is_raised():
    too_wide = submission._HipSplitK(16, 4, "CACHED", pairs=32)
    with emulate(), pytest.raises(RuntimeError, match=r"split-K 16x1024x512 failed to launch: \w+"):
        submission.run(too_wide, *ones(4, 64, 512, "cpu"))
