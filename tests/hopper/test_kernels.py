"""Every CUDA kernel, forced, in each of its modes. tests/kernels holds them to the contract."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mxfp4_mm
from mxfp4_mm._backends import hopper as backend
from mxfp4_mm._backends.call import Call, Rotation
from mxfp4_mm._backends.hopper.plans import most_splits
from mxfp4_mm._backends.plan import Plan, chained
from mxfp4_mm._backends.tuner import trial_inputs
from mxfp4_mm._exact import exact_gemm, round_once
from mxfp4_mm._ops import gradients, grouped
from mxfp4_mm._ops.mixture import BACKWARD
from mxfp4_mm._ops.mixture import OPERATION as EXPERTS
from tests.backends.support import assert_same, forced, gpu_of
from tests.library import test_experts

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

SHAPES = [(1, 16, 64), (83, 304, 1856), (411, 1072, 2368), (2000, 4112, 320)]
SHAPES += [(1700, 3088, 1344)]  # spare warps prepare most of A, in more than one band
SHAPES += [(9000, 592, 2112)]  # a narrow layer, whose blocks have several tiles of any height
SHAPES += [(19, 80, 512), (19, 80, 2048)]  # each warp of `warp_split` has one slice
W4A4, W4A16, FP8 = ("mxfp4", True), ("bf16", True), ("mxfp4", False)


def plans_of(call, splits=(1, 2, 3, 8)):
    """Their kernels start to build, on several threads."""
    gpu, plans = gpu_of("cuda"), [*backend.variants(call)]
    plans = [it for it in plans if call.exact or it.kernel == "pipelined_fp8"]
    gpu.loader.load_ahead(it.kernel for plan in plans for it in gpu.schedule(call, plan).launches)
    for plan in (it for it in plans if it.splits == 1):
        for count in sorted({min(it, most_splits(plan, call)) for it in splits}):
            yield chained(*(part._replace(splits=count) for part in plan.parts))


def operands(m, n, k):
    """With NaN in the scales' padding, and between the rows of A."""
    generator = torch.Generator("cuda").manual_seed(0)
    a = torch.randn(m, k + 8, device="cuda", generator=generator).bfloat16()
    a[:, k:] = torch.nan
    return a[:, :k], torch.randn(n, k, device="cuda", generator=generator)


def packed(weight):
    codes, scales = mxfp4_mm.quantize(weight)
    return mxfp4_mm.shuffle_weight(codes), mxfp4_mm.shuffle_scales(scales)


def assert_every_plan_gives(options, expected, a, weights):
    bias = torch.linspace(-9, 9, expected.shape[1], device="cuda").bfloat16()
    for added, wanted in (None, expected), (bias, expected + bias):
        for plan in plans_of(Call(*expected.shape, a.shape[1], *options, bias=added is not None)):
            out = torch.full_like(expected, 7)
            assert_same(forced(plan, a, *weights, added, options=options, out=out), wanted, plan)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rounded_plans_are_exact_and_a_nan_keeps_to_its_row(shape):
    a, weight = operands(*shape)
    a[len(a) // 2 : -1 : 50, -1] = torch.nan
    weights = packed(weight)
    assert_every_plan_gives(W4A4, exact_gemm(a, *weights), a, weights)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_unrounded_plans_are_exact_and_an_infinity_keeps_to_its_row(shape):
    a, weight = operands(*shape)
    a.mul_(16).round_()  # whole numbers, so that fp32 sums are exact, but off the FP4 grid
    a[len(a) // 2 : -1 : 50, -1] = torch.inf
    values = mxfp4_mm.dequantize(*mxfp4_mm.quantize(weight), dtype=torch.float64)
    expected = round_once(a.double() @ values.T)
    assert_every_plan_gives(W4A16, expected, a, packed(weight))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rounded_plans_are_exact_for_scales_that_need_a_second_multiply(shape):
    a, *weights = trial_inputs(Call(*shape), "cuda", spread=40)
    assert_every_plan_gives(W4A4, exact_gemm(a, *weights), a, weights)


def sparse_operands(m, n, k):
    """With so few products in a sum that even the FP8 unit's short sums are exact."""
    a, weight = operands(m, n, k)
    a[:, torch.arange(k) % 61 > 0] = 0
    return a.sign_(), weight


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_fp8_plans_hold_rows_of_any_size_and_a_nan_keeps_to_its_row_or_column(shape):
    a, weight = sparse_operands(*shape)
    for x in a, weight:
        x *= 2.0 ** (torch.arange(len(x), device="cuda")[:, None] % 81 - 40)
        x[len(x) // 2 : -1 : 50, -1] = torch.nan
    weights = packed(weight.sign() * weight.abs().amax(1, keepdim=True))
    assert_every_plan_gives(FP8, exact_gemm(a, *weights), a, weights)


@pytest.mark.parametrize("wide", ["A", "B"])
@pytest.mark.parametrize(("large", "rest"), [(2.0**40, 1), (2.0**100, 2.0**100), (0, 2.0**-100)])
def test_a_row_that_fp8_cannot_hold_is_still_right(wide, large, rest):
    """Its large block meets zeros, so all of the result comes from values far below that."""
    a, weight = sparse_operands(*SHAPES[1])
    weight.sign_()
    own, other = (a, weight) if wide == "A" else (weight, a)
    own[5::37] *= rest
    own[5::37, :32], other[:, :32] = large, 0
    weights = packed(weight)
    assert_every_plan_gives(FP8, exact_gemm(a, *weights), a, weights)


@pytest.mark.parametrize("factor", [1, 3000])
def test_fp8_plans_are_as_close_as_one_rounding_to_bf16(factor):
    a, weight = operands(200, 304, 7168)
    a[:, ::900] *= factor
    weights = packed(weight)
    expected = exact_gemm(a, *weights).float()
    for plan in plans_of(Call(200, 304, 7168, *FP8), (1, 3)):
        errors = (forced(plan, a, *weights, options=FP8) - expected).norm(dim=1)
        assert (errors < 2**-8 * expected.norm(dim=1)).all(), plan


def test_more_rows_than_one_grid_holds():
    a, *weights = trial_inputs(Call(2**20 + 5, 16, 64), "cuda")
    expected = exact_gemm(a, *weights)
    tall = (Plan(kernel, 192, 128, (1,)) for kernel in ("pipelined_all", "pipelined_fp8"))
    for plan in Plan("warp_split", 8, 16, (8, 4)), Plan("pipelined_bf16", 16, 128, (1,)), *tall:
        assert_same(forced(plan, a, *weights), expected, plan)


def test_tensors_that_are_aligned_to_16_bytes_and_no_more():
    def shifted(x):
        memory = x.new_empty(x.numel() + 16 // x.itemsize)
        return memory[16 // x.itemsize :].view_as(x).copy_(x)

    inputs = trial_inputs(call := Call(83, 304, 1856), "cuda")
    expected = exact_gemm(*inputs)
    for plan in plans_of(call, (1, 3)):
        out = shifted(torch.zeros_like(expected))
        assert_same(forced(plan, *map(shifted, inputs), out=out), expected, plan)


@pytest.mark.parametrize(
    ("width", "dtype", "options"),
    [
        *((32, torch.bfloat16, W4A4), (32, torch.float32, W4A16)),
        *((64, torch.float32, W4A4), (128, torch.bfloat16, W4A16)),
    ],
)
def test_every_plan_rotates_as_a_separate_product_would(width, dtype, options):
    """The values are whole numbers, which need up to 13 bits in the matrix and 24 in a sum."""
    call = Call(83, 304, 1920 if width == 128 else 1856, *options, rotation=Rotation(width, dtype))
    a, weight = operands(*call[:3])
    matrix = torch.randint(-5000, 5000, (width, width), device="cuda").to(dtype)
    rotated = (a.round_().reshape(-1, width).double() @ matrix.double()).bfloat16().view(a.shape)
    weights = packed(weight.sign())
    for plan in plans_of(call, (1, 3)):
        expected = forced(plan, rotated, *weights, options=options)
        assert_same(forced(plan, a, *weights, None, matrix, options=options), expected, plan)


def stacked(experts, n, k, spread=0):
    """Packed weights with a leading axis of experts, and their values."""
    values = torch.randn(experts, n, k, device="cuda")
    values *= 2.0 ** (spread * (torch.arange(k, device="cuda") // 32 % 3 - 1))
    weights = [torch.stack(parts) for parts in zip(*map(packed, values), strict=True)]
    return weights, mxfp4_mm.dequantize(*mxfp4_mm.quantize(values), dtype=torch.float64)


def by_expert(a, matrices, counts):
    products = [rows.double() @ w for rows, w in zip(a.split([*counts, 3]), matrices, strict=False)]
    return round_once(torch.cat([*products, matrices.new_zeros(3, matrices.shape[2])]))


COUNTS = 0, 1, 200, 17, 0, 48, 433, 95


@pytest.mark.parametrize("options", [W4A4, W4A16])
def test_every_grouped_plan_is_exact(options):
    call = Call(sum(COUNTS) + 3, 304, 832, *options, bias=True, experts=len(COUNTS))
    a, (weights, values) = trial_inputs(call, "cuda")[0], stacked(len(COUNTS), call.n, call.k)
    counts = torch.tensor(COUNTS, device="cuda")
    bias = torch.randn(len(COUNTS), call.n, device="cuda").bfloat16()
    expected = by_expert(a, values.mT, COUNTS)
    expected[:-3] += bias.repeat_interleave(counts, 0)
    tensors = a, *weights, counts.cumsum(0).int(), bias
    for plan in plans_of(call):
        out = torch.full_like(expected, 7)
        forced(plan, *tensors, operation=grouped.OPERATION, options=options[:1], out=out)
        assert_same(out, expected, plan)


@pytest.mark.parametrize("counts", [(80,), COUNTS], ids=["dense", "grouped"])
@pytest.mark.parametrize(("n", "k", "spread"), [(16, 64, 0), (1072, 448, 40), (304, 2368, 0)])
def test_every_plan_for_the_inputs_gradient_is_exact(n, k, spread, counts):
    m, experts = sum(counts) + 3, len(counts) * (len(counts) > 1)
    dc = torch.randn(m, n + 8, device="cuda").mul(4).round().bfloat16()[:, :n]
    dc[-3:], dc[5, -1] = 0, torch.nan
    weights, values = stacked(len(counts), n, k, spread)
    offsets = torch.tensor(counts, device="cuda").cumsum(0).int()
    tensors = (*weights, offsets) if experts else (x[0] for x in weights)
    tensors, expected = (dc, *tensors), by_expert(dc, values, counts)
    for plan in plans_of(Call(m, k, n, "bf16", transposed=True, experts=experts)):
        out = torch.full_like(expected, 7)
        forced(plan, *tensors, operation=gradients.OPERATION, options=(), out=out)
        assert_same(out, expected, plan)


@pytest.mark.parametrize(("m", "k", "width"), [(83, 1856, 32), (83, 1920, 64), (2501, 1920, 128)])
def test_every_plan_rotates_by_a_matrix_of_signs_and_a_factor(m, k, width):
    call = Call(m, 304, k, rotation=Rotation(width, torch.float32))
    a, weight = operands(*call[:3])
    matrix, weights = torch.randn(width, width, device="cuda").sign() * 1025 / 4096, packed(weight)
    rotated = (a.round_().reshape(-1, width).double() @ matrix.double()).bfloat16().view(a.shape)
    for plan in plans_of(call, (1,)):
        assert_same(forced(plan, a, *weights, None, matrix), exact_gemm(rotated, *weights), plan)


@pytest.mark.parametrize(("interleaved", "activations"), [(True, "mxfp4"), (False, "bf16")])
def test_every_plan_for_a_layer_of_experts_is_right(interleaved, activations):
    layer, gate = test_experts.Layer("cuda"), test_experts.GPT_OSS._replace(interleaved=interleaved)
    hidden, index, weights = test_experts.routing(150, "cuda")
    index[1], index[2, 1], index[3, 0] = test_experts.EXPERTS, test_experts.EXPERTS, -1
    expected = layer.expected(hidden, index, weights, gate, activations)
    tensors, options = (hidden, index, weights, *layer.up, *layer.down), (activations, *gate)
    for plan in plans_of(EXPERTS.describe(*tensors, *options)[0], (1, 2)):
        output = forced(plan, *tensors, operation=EXPERTS, options=options)
        assert output[3].isnan().all(), plan
        output[3] = expected[3] = 0
        test_experts.assert_close(output, expected)


@pytest.mark.parametrize(("gate", "activations"), test_experts.RECIPES[:3:2])
def test_every_plan_for_a_layers_backward_pass_is_right(gate, activations):
    case = test_experts.BackwardPass(150, "cuda", gate, activations, torch.float32, inner=1344)
    for plan in plans_of(BACKWARD.describe(*case.tensors, *case.options)[0], (1, 2)):
        case.check(forced(plan, *case.tensors, operation=BACKWARD, options=case.options))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(monkeypatch, tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs an NVIDIA Hopper GPU, with compute-sanitizer on PATH")
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # so that each tensor has bounds
    monkeypatch.chdir(Path(__file__).parents[2])
    ours = "warpgroup|warp_split|pipelined|predecoded|prepare|list_tiles|route|gate|combine|spread"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode=1", "--kernel-name"]
    command += [f"regex=^_Z[0-9]+({ours})|_fused_kernel|_split_k_kernel|_merge_kernel"]
    command += [sys.executable, "-m", "tests.hopper.every_kernel"]
    result = subprocess.run(command, capture_output=True, text=True)
    findings = [line for line in result.stdout.splitlines() if line.startswith("=====")]
    assert result.returncode == 0, "\n".join(findings[:40]) + result.stderr[-2000:]
    assert " 0 errors" in result.stdout or "(0 errors, 0 warnings)" in result.stdout
