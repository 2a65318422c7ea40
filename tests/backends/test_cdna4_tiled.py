"""gfx950's tiled kernel as the input's gradient, on the virtual MI355X, against float64."""

import pytest
import torch

import mxfp4_mm
from mxfp4_mm._backends.cdna4.tiled import PLANS
from mxfp4_mm._exact import round_once
from mxfp4_mm._ops.gradients import OPERATION
from mxfp4_mm.gfx950 import emulate
from tests.backends.support import assert_same, forced


def weights(n, k):
    """Scales differ along both axes, and their padding is NaN."""
    values = torch.randn(n, k) * 2.0 ** (20 * (torch.arange(k) // 32 % 3 - 1))
    codes, scales = mxfp4_mm.quantize(values * 2.0 ** (torch.arange(n) % 3)[:, None])
    exact = mxfp4_mm.dequantize(codes, scales, dtype=torch.float64)
    return mxfp4_mm.shuffle_weight(codes), mxfp4_mm.shuffle_scales(scales), exact


def output_gradient(m, n):
    """Whole numbers, so that sums are exact, with NaN between the rows and in one of them."""
    dc = torch.randn(m, n + 8).mul(4).round().bfloat16()
    dc[:, n:] = dc[m // 2, n - 1] = torch.nan
    return dc[:, :n]


def on_the_chip(plan, *tensors):
    with emulate() as chip:
        chip.protect(**{str(i): x for i, x in enumerate(tensors)})
        result = forced(plan, *tensors, operation=OPERATION, options=())
    assert not chip.warnings
    assert not chip.launches[0].spills
    return result


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_each_plan_is_exact(plan):
    torch.manual_seed(0)
    for m, n, k in (plan.rows + 3, 1072, 320), (2, 16, 64):
        dc, (*packed, values) = output_gradient(m, n), weights(n, k)
        assert_same(on_the_chip(plan, dc, *packed), round_once(dc.double() @ values))


@pytest.mark.slow
@pytest.mark.parametrize("plan", [*PLANS][::3], ids=str)
def test_each_experts_rows_meet_its_own_weights_and_the_rest_give_zeros(plan):
    torch.manual_seed(0)
    counts = 0, 1, plan.rows + 5, 0, 17
    *packed, values = map(torch.stack, zip(*(weights(272, 320) for _ in counts), strict=True))
    dc, offsets = output_gradient(sum(counts) + 3, 272), torch.tensor(counts).cumsum(0).int()
    parts = dc.double().split([*counts, 3])
    expected = torch.cat([*map(torch.matmul, parts, values), torch.zeros(3, 320)])
    assert_same(on_the_chip(plan, dc, *packed, offsets), round_once(expected))


def test_a_backward_pass_runs_the_kernel():
    torch.manual_seed(0)
    *packed, values = weights(48, 128)
    a, dc = torch.randn(5, 128).bfloat16().requires_grad_(), output_gradient(5, 48)
    with emulate() as chip:
        (da,) = torch.autograd.grad(mxfp4_mm.gemm(a, *packed), a, dc)
    assert "tiled" in chip.launches[-1].kernel
    assert_same(da, round_once(dc.double() @ values))
