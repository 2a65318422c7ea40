"""Every CUDA kernel, forced, in each of its modes. tests/kernels holds them to the contract."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mxfp4_mm
import submission
from mxfp4_mm._exact import exact_gemm, round_once
from mxfp4_mm._hopper.plans import KINDS, Pipelined, SplitK
from tests.kernels.support import variants

pytestmark = pytest.mark.gpu

SHAPES = [(1, 16, 64), (83, 304, 1856), (411, 1072, 2368), (2000, 4112, 320)]
SHAPES += [(19, 80, 512), (19, 80, 2048)]  # each warp of a split-K kernel has one turn


def plans_of(mode, splits=(1, 2, 3, 8)):
    for kind in KINDS:
        for variant in variants(kind, mode):
            for more in [()] if kind is SplitK else zip(splits):
                yield kind(*variant, *more, mode=mode)


def operands(m, n, k):
    """With NaN in the scales' padding, and between the rows of A."""
    generator = torch.Generator("cuda").manual_seed(0)
    a = torch.randn(m, k + 8, device="cuda", generator=generator).bfloat16()
    a[:, k:] = torch.nan
    return a[:, :k], torch.randn(n, k, device="cuda", generator=generator)


def packed(weight):
    codes, scales = mxfp4_mm.quantize(weight)
    return mxfp4_mm.shuffle_weight(codes), mxfp4_mm.shuffle_scales(scales)


def assert_every_plan_gives(chip, mode, expected, a, weights):
    bias = torch.linspace(-9, 9, expected.shape[1], device="cuda").bfloat16()
    for plan in plans_of(mode):
        for added, wanted in (None, expected), (bias, expected + bias):
            c = chip.launch(plan, a, *weights, torch.full_like(expected, 7), added)
            torch.testing.assert_close(
                c, wanted, rtol=0, atol=0, equal_nan=True, msg=lambda why, it=plan: f"{it}: {why}"
            )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rounded_plans_are_exact_and_a_nan_keeps_to_its_row(hopper, shape):
    a, weight = operands(*shape)
    a[len(a) // 2 : -1 : 50, -1] = torch.nan
    weights = packed(weight)
    assert_every_plan_gives(hopper, "ROUNDED", exact_gemm(a, *weights), a, weights)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_unrounded_plans_are_exact_and_an_infinity_keeps_to_its_row(hopper, shape):
    a, weight = operands(*shape)
    a.mul_(16).round_()  # whole numbers, so that fp32 sums are exact, but off the FP4 grid
    a[len(a) // 2 : -1 : 50, -1] = torch.inf
    values = mxfp4_mm.dequantize(*mxfp4_mm.quantize(weight), dtype=torch.float64)
    expected = round_once(a.double() @ values.T)
    assert_every_plan_gives(hopper, "UNROUNDED", expected, a, packed(weight))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rounded_plans_are_exact_for_scales_that_need_a_second_multiply(hopper, shape):
    a, *weights = submission._trial_inputs(*shape, "cuda", spread=40)
    assert_every_plan_gives(hopper, "ROUNDED", exact_gemm(a, *weights), a, weights)


def sparse_operands(m, n, k):
    """With so few products in a sum that even the FP8 unit's short sums are exact."""
    a, weight = operands(m, n, k)
    a[:, torch.arange(k) % 61 > 0] = 0
    return a.sign_(), weight


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_fp8_plans_hold_rows_of_any_size_and_a_nan_keeps_to_its_row_or_column(hopper, shape):
    a, weight = sparse_operands(*shape)
    for x in a, weight:
        x *= 2.0 ** (torch.arange(len(x), device="cuda")[:, None] % 81 - 40)
        x[len(x) // 2 : -1 : 50, -1] = torch.nan
    weights = packed(weight.sign() * weight.abs().amax(1, keepdim=True))
    assert_every_plan_gives(hopper, "NARROWED", exact_gemm(a, *weights), a, weights)


@pytest.mark.parametrize("wide", ["A", "B"])
@pytest.mark.parametrize(("large", "rest"), [(2.0**40, 1), (2.0**100, 2.0**100), (0, 2.0**-100)])
def test_a_row_that_fp8_cannot_hold_is_still_right(hopper, wide, large, rest):
    """Its large block meets zeros, so all of the result comes from values far below that."""
    a, weight = sparse_operands(*SHAPES[1])
    weight.sign_()
    own, other = (a, weight) if wide == "A" else (weight, a)
    own[5::37] *= rest
    own[5::37, :32], other[:, :32] = large, 0
    weights = packed(weight)
    assert_every_plan_gives(hopper, "NARROWED", exact_gemm(a, *weights), a, weights)


@pytest.mark.parametrize("factor", [1, 3000])
def test_fp8_plans_are_as_close_as_one_rounding_to_bf16(hopper, factor):
    a, weight = operands(200, 304, 7168)
    a[:, ::900] *= factor
    weights = packed(weight)
    expected = exact_gemm(a, *weights).float()
    for plan in plans_of("NARROWED", (1, 3)):
        errors = (hopper.launch(plan, a, *weights) - expected).norm(dim=1)
        assert (errors < 2**-8 * expected.norm(dim=1)).all(), plan


def test_more_rows_than_one_grid_holds(hopper):
    a, *weights = submission._trial_inputs(2**20 + 5, 16, 64, "cuda")
    expected = exact_gemm(a, *weights)
    pipelined = Pipelined(16, 128), Pipelined(192, 128), Pipelined(192, 128, mode="NARROWED")
    for plan in SplitK(8, 16, 8), *pipelined:
        assert torch.equal(hopper.launch(plan, a, *weights), expected), plan


EVERY_KERNEL = """
import torch, submission
from mxfp4_mm import _runtime
from mxfp4_mm._hopper.plans import Pipelined, SplitK, Warpgroup
from tests.hopper.test_kernels import plans_of
from tests.kernels.support import TRITON_KERNELS, is_cpp, variants

modes = "ROUNDED", "UNROUNDED", "NARROWED"
every = [plan for mode in modes for plan in plans_of(mode, (1, 2, 3))]
cases = [((19, 80, 1856), [*every, Warpgroup(16, 192, 8), Pipelined(64, 128, 8), *TRITON_KERNELS])]
cases += [((9, 48, k), [SplitK(*it) for it in variants(SplitK)]) for k in (64, 512, 2048)]
cases += [((26000, 16, 320), [Pipelined(64, 128, mode=mode) for mode in modes])]  # many pieces
chip = _runtime._chip(submission._driver(), torch.device("cuda", 0))
for shape, plans in cases:
    a, b, scales = submission._trial_inputs(*shape, "cuda")
    a[0, 0] = 2.0**40  # more than FP8 can hold beside the rest
    for index, plan in enumerate(plans):
        print(plan, flush=True)
        bias = a.new_ones(len(b)) if index % 3 and is_cpp(plan) else None
        chip.launch(plan, a, b, scales, bias=bias).cpu()
"""


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(hopper, monkeypatch, tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs an NVIDIA Hopper GPU, with compute-sanitizer on PATH")
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # so that each tensor has bounds
    monkeypatch.chdir(Path(submission.__file__).parent)
    ours = "regex=warpgroup|warp_split|pipelined|prepare_|split_k|_fused_kernel|_merge_kernel"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode=1", "--kernel-name", ours]
    result = subprocess.run(
        [*command, sys.executable, "-c", EVERY_KERNEL], capture_output=True, text=True
    )
    findings = [line for line in result.stdout.splitlines() if line.startswith("=====")]
    assert result.returncode == 0, "\n".join(findings[:40]) + result.stderr[-2000:]
    assert " 0 errors" in result.stdout or "(0 errors, 0 warnings)" in result.stdout
