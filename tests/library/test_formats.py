"""Quantisation and the shuffled layouts, against AITER's vectors and the stated rules."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mxfp4_mm
from mxfp4_mm import unshuffle_scales, unshuffle_weight

GRID = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def uint8(*shape, device="cpu"):
    return torch.zeros(shape, dtype=torch.uint8, device=device)


def test_quantize_gives_aiters_bytes(vectors):
    quant = vectors("quant")
    codes, scales = mxfp4_mm.quantize(quant["x"])
    assert torch.equal(scales, quant["scale"])
    assert torch.equal(codes, quant["packed"])


@pytest.mark.parametrize(("n", "k"), [(16, 64), (48, 192), (64, 256), (272, 320), (96, 512)])
def test_shuffles_give_aiters_layouts_and_can_be_undone(vectors, n, k):
    layout = vectors("layout", f"n{n}_k{k}_")
    assert torch.equal(mxfp4_mm.shuffle_weight(layout["B_q"]), layout["B_shuffle"])
    assert torch.equal(mxfp4_mm.shuffle_scales(layout["B_scale"]), layout["B_scale_sh"])
    assert torch.equal(unshuffle_weight(layout["B_shuffle"]), layout["B_q"])
    assert torch.equal(unshuffle_scales(layout["B_scale_sh"], n, k), layout["B_scale"])


def test_pack_weights_gives_aiters_operands_from_any_strides(vectors):
    case = vectors("gemm", "m17_n48_k192_")
    b_shuffle, b_scale_sh = mxfp4_mm.pack_weights(case["B"].T.contiguous().T)
    assert torch.equal(b_shuffle, case["B_shuffle"])
    assert torch.equal(b_scale_sh, case["B_scale_sh"])
    assert b_shuffle.is_contiguous()
    assert b_scale_sh.is_contiguous()


def test_dequantize_decodes_every_code_at_every_scale():
    codes = torch.tensor([code | code << 4 for code in range(16)], dtype=torch.uint8)
    scales = torch.arange(256).to(torch.uint8)[:, None]
    values = mxfp4_mm.dequantize(codes.expand(256, 16), scales, dtype=torch.float64)
    signed_grid = [sign * value for sign in (1, -1) for value in GRID for _ in range(2)]
    expected = [[math.ldexp(value, byte - 127) for value in signed_grid] for byte in range(255)]
    assert values[:255].tolist() == expected
    assert values[255].isnan().all()


def test_dequantize_takes_codes_by_block():
    codes, scales = mxfp4_mm.quantize(torch.arange(3 * 5 * 64.0).view(3, 5, 64))
    by_block = mxfp4_mm.dequantize(codes.view(3, 5, 2, 16), scales)
    assert torch.equal(by_block, mxfp4_mm.dequantize(codes, scales))


def test_bfloat16_holds_every_quantised_value(vectors):
    quant = vectors("quant")
    values = mxfp4_mm.dequantize(quant["packed"], quant["scale"])
    exact = mxfp4_mm.dequantize(quant["packed"], quant["scale"], dtype=torch.float64)
    assert values.dtype == torch.bfloat16
    assert torch.equal(values.double(), exact)


@pytest.mark.parametrize("bits", [0x7F60, 0x7F7F, 0x7F80, 0x7FC0, 0x7FFF, -0x80, -1])
def test_an_unrepresentable_value_makes_only_its_own_block_nan(bits):
    x = torch.ones(96, dtype=torch.bfloat16)
    x.view(torch.int16)[40] = bits
    codes, scales = mxfp4_mm.quantize(x)
    assert scales.tolist() == [125, 255, 125]
    assert codes.tolist() == [0x66] * 16 + [0] * 16 + [0x66] * 16


def test_float32_is_rounded_once_not_through_bfloat16():
    x = torch.zeros(32)
    x[:4] = torch.tensor([6, 0.25 + 2**-25, 2.5 + 2**-22, 3.5 - 2**-22])
    assert mxfp4_mm.dequantize(*mxfp4_mm.quantize(x))[:4].tolist() == [6, 0.5, 3, 3]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.floats(-(2.0**127), 2.0**127, width=32), min_size=32, max_size=32))
def test_each_value_goes_to_the_nearest_point_of_its_grid(block):
    codes, scales = mxfp4_mm.quantize(torch.tensor(block))
    scale = math.ldexp(1, scales.item() - 127)
    largest = max(map(abs, block))
    assert largest < 7 * scale
    assert largest >= 3.5 * scale or scales.item() == 0
    for value, result in zip(block, mxfp4_mm.dequantize(codes, scales).tolist(), strict=True):
        scaled = abs(value) / scale
        code = min(range(8), key=lambda code: (abs(GRID[code] - scaled), code % 2))
        assert result == math.copysign(GRID[code] * scale, value)


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_leading_dimensions_are_kept_and_the_input_is_not_written(leading, dtype):
    x = torch.full((*leading, 64), -3.0, dtype=dtype, requires_grad=True)
    codes, scales = mxfp4_mm.quantize(x)
    assert (codes.shape, scales.shape) == ((*leading, 32), (*leading, 2))
    assert (x == -3).all()
    assert torch.equal(mxfp4_mm.dequantize(codes, scales, dtype=dtype), x)


@pytest.mark.parametrize("shape", [(300_000 - 32 * 3,), (700, 512), (3, 2, 140_000), (2, 600, 256)])
def test_a_large_tensor_of_any_strides_gets_the_codes_of_its_blocks(shape):
    x = torch.randn(shape[::-1], generator=torch.Generator().manual_seed(0)).permute(
        *range(len(shape))[::-1]
    )
    codes, scales = mxfp4_mm.quantize(x)
    small = [mxfp4_mm.quantize(part) for part in x.reshape(-1, 32).split(1024)]
    assert torch.equal(codes.view(-1, 16), torch.cat([part for part, _ in small]))
    assert torch.equal(scales.view(-1, 1), torch.cat([part for _, part in small]))
    values = torch.cat([mxfp4_mm.dequantize(*pair) for pair in small])
    assert torch.equal(mxfp4_mm.dequantize(codes, scales), values.view(shape))


def test_native_dtypes_pass_through(vectors):
    layout = vectors("layout", "n48_k192_")
    codes = layout["B_q"].view(torch.float4_e2m1fn_x2)
    scales = layout["B_scale"].view(torch.float8_e8m0fnu)
    assert mxfp4_mm.shuffle_weight(codes).dtype == codes.dtype
    assert mxfp4_mm.shuffle_scales(scales).dtype == scales.dtype
    assert torch.equal(
        mxfp4_mm.dequantize(codes, scales), mxfp4_mm.dequantize(layout["B_q"], layout["B_scale"])
    )


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (mxfp4_mm.quantize, [[1.0] * 32], TypeError, "x is a list"),
        (mxfp4_mm.quantize, [uint8(32)], TypeError, "x has dtype torch.uint8"),
        (mxfp4_mm.quantize, [torch.ones(2, 48)], ValueError, r"x has shape \[2, 48\]"),
        (mxfp4_mm.quantize, [torch.ones(())], ValueError, r"x has shape \[\]"),
        (mxfp4_mm.dequantize, [uint8(16, 32), uint8(256, 8)], ValueError, "both unshuffled"),
        (mxfp4_mm.dequantize, [uint8(16), torch.ones(1)], TypeError, "scales has dtype"),
        (mxfp4_mm.dequantize, [uint8(16), uint8(1, device="meta")], ValueError, "is on meta"),
        (mxfp4_mm.shuffle_weight, [uint8(8, 32)], ValueError, "n a multiple of 16"),
        (mxfp4_mm.shuffle_scales, [uint8(16, 3)], ValueError, r"scales has shape \[16, 3\]"),
        (unshuffle_weight, [uint8(8, 32)], ValueError, r"b_shuffle has shape \[8, 32\]"),
        (unshuffle_scales, [uint8(16, 2), 16, 64], ValueError, r"must be \[256, 8\]"),
        (unshuffle_scales, [uint8(256, 8), 16, 32], ValueError, "n x k is 16 x 32"),
        (mxfp4_mm.pack_weights, [torch.ones(16, 96)], ValueError, "k a multiple of 64"),
        (mxfp4_mm.pack_weights, [torch.ones(64)], ValueError, r"w has shape \[64\]"),
    ],
)
def test_bad_arguments_are_named(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)
