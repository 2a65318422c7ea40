"""The kernels against results that AITER's own functions made."""

import pytest
import torch

import mxfp4_mm
from tests.kernels.support import assert_gives, every_kernel, every_plan, identity
from tests.vectors import load


@pytest.mark.parametrize(
    ("case", "plans"),
    [
        ("m4_n64_k512_", every_kernel),
        ("m17_n48_k192_", every_plan),
        ("m32_n128_k256_", every_kernel),
        ("m1_n16_k64_", every_kernel),
    ],
)
def test_products(device, case, plans):
    data = load("gemm", case, device=device)
    assert_gives(data["C_bf16"], plans(), data["A"], data["B_shuffle"], data["B_scale_sh"])


def rounded_at_scale_byte_1(values):
    """The contract lets a kernel raise A's scale byte 0 to 1, and ours do."""
    blocks = values.new_zeros((*values.shape, 32), dtype=torch.float64)
    blocks[..., 0], blocks[..., 1] = values.double() * 2.0**126, 4  # the 4 pins the scale at 1
    rounded = mxfp4_mm.dequantize(*mxfp4_mm.quantize(blocks.bfloat16()), dtype=torch.float64)
    return (rounded[..., 0] * 2.0**-126).bfloat16()


def test_a_is_quantised_as_aiter_does_at_every_scale(device):
    data = load("quant", device=device)
    expected = torch.where(
        data["scale"].repeat_interleave(32, dim=1) == 0,
        rounded_at_scale_byte_1(data["x"]),
        mxfp4_mm.dequantize(data["packed"], data["scale"]),
    )
    assert_gives(expected, every_kernel(), data["x"], *identity(64, device))
