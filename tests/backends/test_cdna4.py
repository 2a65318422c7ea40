"""The library's gfx950 kernels, forced, on the virtual MI355X."""

import math

import pytest
import torch

import mxfp4_mm
import reference
from mxfp4_mm._backends import cdna4
from mxfp4_mm._backends.call import Call, Rotation
from mxfp4_mm._backends.tuner import trial_inputs
from mxfp4_mm._exact import exact_gemm
from mxfp4_mm.gfx950 import emulate
from tests.backends.support import assert_same, forced


def plans(activations, rotation=None):
    for plan in cdna4.variants(Call(1, 16, 64, activations, rotation=rotation)):
        if plan.kernel == "split_k":
            plan = plan._replace(columns=96, splits=1 if "Unsplit" in plan.options else 3)
        yield plan._replace(columns=224) if plan.kernel == "medium" else plan


LARGE = [plan for plan in plans("mxfp4") if plan.kernel == "large"]
# The entry's tests run every variant of this kernel but those that count their splits in.
SPLIT_K = [plan for plan in plans("mxfp4") if plan.splits > 1 or plan.rows == 32][1:4]
MEDIUM = [plan for plan in plans("mxfp4") if plan.kernel == "medium"]


@pytest.fixture
def run():
    def run(plan, a, b, scales, bias=None, activations="mxfp4", rotation=None):
        emulated.protect(A=a, B=b, scales=scales)
        c = forced(plan, a, b, scales, bias, rotation, options=(activations, True))
        assert not any(launch.spills for launch in emulated.launches)
        return c

    with emulate() as emulated:
        yield run
    assert emulated.warnings == []


def ragged(m, n, k):
    """With NaN in the scales' padding and between the rows of A, and in one row of A."""
    a, _, _, b, scales = reference.generate_input(m, n, k, seed=0, device="cpu")
    a[m // 2, k // 2] = torch.nan
    return torch.cat([a, a[:, :8] * torch.nan], 1)[:, :k], b, scales


@pytest.mark.parametrize("shape", [(299, 304, 832), (1, 16, 64), (33, 48, 448)], ids=str)
def test_plans_with_quantised_a_are_exact_with_and_without_a_bias(run, shape):
    a, b, scales = ragged(*shape)
    expected = exact_gemm(a, b, scales)
    bias = torch.linspace(-9, 9, len(b)).bfloat16()
    for plan in [*LARGE, *SPLIT_K, MEDIUM[0]]:
        assert_same(run(plan, a, b, scales), expected, plan)
        assert_same(run(plan, a, b, scales, bias), expected + bias, plan)


@pytest.mark.parametrize("plan", MEDIUM, ids=str)
def test_medium_tiles_are_exact_whether_narrow_or_wide(run, plan):
    a, b, scales = ragged(115, 304, 1216)
    for sized in (plan._replace(columns=columns) for columns in (96, 160, 256)):
        assert_same(run(sized, a, b, scales), exact_gemm(a, b, scales), sized)


def test_the_default_tiles_fill_the_chip_only_once_while_they_can():
    for m in range(1, 513):
        call = Call(m, 7168, 2048, "mxfp4")
        plan = cdna4.candidates(call, 256)[0]
        (launch,) = cdna4.schedule(call, plan, 256, None, None).launches
        assert math.prod(launch.grid) <= 256, (m, plan)


def test_a_is_rotated_first_only_where_the_product_repays_a_launch():
    calls = (Call(1024, 2880, k, "bf16", rotation=Rotation(32, torch.float32)) for k in (512, 4096))
    assert [cdna4.candidates(call, 256)[0].kernel for call in calls] == ["split_k", "tiled"]


def test_a_is_quantised_first_where_it_would_overflow_l2():
    kernels = [cdna4.candidates(Call(m, 2112, 7168, "mxfp4"), 256)[0].kernel for m in (352, 448)]
    assert kernels == ["medium", "large"]


def test_large_plans_take_every_scale(run):
    inputs = trial_inputs(Call(40, 80, 1216), "cpu", spread=62)
    for plan in LARGE:
        assert_same(run(plan, *inputs), exact_gemm(*inputs), plan)


def test_plans_for_bf16_leave_a_unrounded(run):
    a, b, scales = ragged(35, 80, 1216)
    a.mul_(16).round_()  # whole numbers, so that fp32 sums are exact, but off the FP4 grid
    codes, plain = mxfp4_mm.unshuffle_weight(b), mxfp4_mm.unshuffle_scales(scales, 80, 1216)
    expected = (a.double() @ mxfp4_mm.dequantize(codes, plain, dtype=torch.float64).T).bfloat16()
    bias = torch.linspace(-9, 9, len(b)).bfloat16()
    for plan in plans("bf16"):
        assert_same(run(plan, a, b, scales, bias, "bf16"), expected + bias, plan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "dtype", "kind"),
    [
        (32, torch.bfloat16, "16x96, 8"),
        (32, torch.float32, "medium 64"),
        (64, torch.float32, "medium 32"),
        (128, torch.float32, "Fenced"),
        (128, torch.float32, "large"),
    ],
)
def test_a_rotation_comes_before_the_rounding_in_each_kind_of_plan(run, width, dtype, kind):
    a, b, scales = ragged(35, 80, 1664)
    a.mul_(4).round_()  # whole numbers, so that the rotation's sums are exact
    matrix = torch.randint(-99, 99, (width, width), generator=torch.Generator().manual_seed(0))
    rotated = (a.double().reshape(-1, width) @ matrix.double()).bfloat16().view_as(a)
    bias = torch.linspace(-9, 9, len(b)).bfloat16()
    plan = next(it for it in plans("mxfp4", Rotation(width, dtype)) if kind in str(it))
    c = run(plan, a, b, scales, bias, rotation=matrix.to(dtype))
    assert_same(c, exact_gemm(rotated, b, scales) + bias, plan)


def test_a_rotated_block_takes_its_scale_from_its_rounded_values(run):
    """Some largest values reach 1.75 times a power of two only by rounding, and one overflows."""
    a = trial_inputs(Call(16, 512, 512), "cpu", spread=20)[0]
    a[3, 40] = 1.5 * 2.0**127
    matrix = torch.eye(32).roll(5, 1) * (1.75 - 2**-10) / 1.5
    rotated = (a.double().view(-1, 32) @ matrix.double()).bfloat16().view_as(a)
    weights = mxfp4_mm.pack_weights(torch.eye(512))
    c = run(next(plans("mxfp4")), a, *weights, rotation=matrix)
    assert_same(c, exact_gemm(rotated, *weights))


@pytest.mark.parametrize(("width", "dtype"), [(32, torch.bfloat16), (128, torch.float32)])
def test_a_rotation_comes_before_the_tiled_kernel(run, width, dtype):
    a, b, scales = ragged(35, 80, 640)
    a.round_()  # whole numbers, so that all sums are exact
    matrix = torch.randint(-2, 3, (width, width), generator=torch.Generator().manual_seed(0))
    rotated = (a.double().reshape(-1, width) @ matrix.double()).bfloat16().view_as(a)
    plan = next(it for it in plans("bf16", Rotation(width, dtype)) if it.kernel == "tiled")
    c = run(plan, a, b, scales, None, "bf16", matrix.to(dtype))
    assert_same(c, run(next(plans("bf16")), rotated, b, scales, None, "bf16"), plan)


@pytest.mark.slow
def test_a_rotation_uses_every_bit_of_a_float32_matrix(run):
    """With only two of its three bfloat16 terms, some fifty values would round the other way."""
    generator = torch.Generator().manual_seed(0)
    a, matrix = (torch.randn(shape, generator=generator) for shape in ((64, 512), (64, 64)))
    a, plan = a.bfloat16(), next(plans("bf16"))
    c = run(plan, a, *mxfp4_mm.pack_weights(torch.eye(512)), None, "bf16", matrix)
    expected = (a.double().view(-1, 64) @ matrix.double()).bfloat16().view_as(a)
    assert c.ne(expected).sum() <= 8


@pytest.mark.parametrize("activations", ["mxfp4", "bf16"])
@pytest.mark.parametrize("m", [1, 16, 64, 4096])
@pytest.mark.parametrize(("n", "k"), [(48, 1856), (2112, 7168), (7168, 512)])
def test_every_shape_has_a_plan_that_needs_no_memory(m, n, k, activations):
    call = Call(m, n, k, activations)
    offered = cdna4.candidates(call, 256)
    assert not all(cdna4.schedule(call, it, 256, None, None).scratch_bytes for it in offered)
