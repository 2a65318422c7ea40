"""The CPU's fast product against the reference, bit for bit."""

import pytest
import torch

from mxfp4_mm import dequantize, gemm, pack_weights, quantize, shuffle_scales, shuffle_weight
from mxfp4_mm._backends import cpu
from mxfp4_mm._exact import exact_gemm, round_once


def assert_same_bits(found, expected):
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(*(x.nan_to_num().view(torch.int16) for x in (found, expected)))


def outlier_heavy(m, n, k):
    generator = torch.Generator().manual_seed(m)
    a, weight = (torch.randn(rows, k, generator=generator) for rows in (m, n))
    a[:, ::97] *= 3000
    return a.bfloat16(), weight


SHAPES = [(1, 16, 64), (1, 1040, 576), (16, 272, 320), (17, 1040, 576), (300, 48, 192)]


@pytest.mark.parametrize("shape", SHAPES)
def test_rounded_activations_give_the_references_bits(shape):
    a, weight = outlier_heavy(*shape)
    assert_same_bits(gemm(a, *pack_weights(weight)), exact_gemm(a, *pack_weights(weight)))


@pytest.mark.parametrize("shape", SHAPES)
def test_bf16_activations_are_not_rounded(shape):
    a, weight = outlier_heavy(*shape)
    expected = round_once(a.double() @ dequantize(*quantize(weight), dtype=torch.float64).T)
    assert_same_bits(gemm(a, *pack_weights(weight), activations="bf16"), expected)


@pytest.mark.parametrize("largest", [0.0, 2.0**-126, 3.5, 6.96875, 2.0**127])
def test_every_bfloat16_is_rounded_as_quantize_rounds_it(largest):
    blocks = torch.full((1 << 16, 32), largest, dtype=torch.bfloat16)
    blocks[:, 0] = torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16)
    expected = dequantize(*quantize(blocks), dtype=torch.float64)
    torch.testing.assert_close(cpu._rounded(blocks), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("m", [3, 20])
def test_every_code_and_scale_byte_and_a_nan_row(m):
    codes = torch.arange(256 * 32).view(256, 32).mul(37).to(torch.uint8)
    scales = torch.arange(256).to(torch.uint8)[:, None].repeat(1, 2)
    weights = shuffle_weight(codes), shuffle_scales(scales)
    a, _ = outlier_heavy(m, 1, 64)
    a[0], a[1, 5] = -0.0, torch.inf
    assert_same_bits(gemm(a, *weights), exact_gemm(a, *weights))


def test_rows_in_chunks_and_weights_at_an_odd_address(operands, monkeypatch):
    monkeypatch.setattr(cpu, "_CHUNK_ELEMENTS", 512)
    (a, b_shuffle, b_scale_sh), expected = operands(7, 512)
    odd = torch.cat([b_shuffle[0, :1], b_shuffle.flatten()])[1:].view_as(b_shuffle)
    assert torch.equal(gemm(a, odd, b_scale_sh), expected)
