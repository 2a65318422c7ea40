"""Inputs that broke other MXFP4 kernels. On the emulator a stray access is a fault as well."""

import math

import pytest
import torch

import mxfp4_mm
import reference
import submission
from tests.kernels.support import (
    arch,
    assert_gives,
    chip,
    every_kernel,
    filled,
    identity,
    ones,
)


def test_ties_go_to_the_even_code(device):
    a, expected = filled(2, 64, 0, device), filled(2, 64, 0, device)
    a[0, :8] = a.new_tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    expected[0, :8] = a.new_tensor([6, 0, 1, 1, 2, 2, 4, 4])
    a[1], expected[1] = -a[0], -expected[0]
    assert_gives(expected, every_kernel(), a, *identity(64, device))


@pytest.mark.parametrize("k", [1280, 2880])
def test_k_need_not_fill_a_tile_or_a_split(device, k):
    plans = [*every_kernel(), *submission.candidates(arch(), 16, 64, k)]
    assert_gives(k, plans, *ones(16, 64, k, device))


def test_scale_padding_is_never_used(device):
    a, b_shuffle, b_scale_sh = ones(4, 2880, 576, device)
    assert (b_scale_sh == 255).sum() == 3072 * 24 - 2880 * 18
    assert_gives(576, every_kernel(), a, b_shuffle, b_scale_sh)


def test_no_partial_sum_is_left_unwritten(device, monkeypatch):
    poisoned = []

    def new_nans(tensor, size, **options):
        poisoned.append(size)
        nan = 0xFF if options.get("dtype") is torch.uint8 else math.nan  # bytes of scratch
        return tensor.new_full(size, nan, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_nans)
    too_many_splits = submission._TritonPlan(16, 128, 512, splits=4)
    assert_gives(1536, [*every_kernel(), too_many_splits], *ones(8, 64, 1536, device))
    assert (3, 8, 64) in poisoned


@pytest.mark.parametrize("m", [1, 2, 17, 31, 33])
def test_nothing_is_written_past_row_m(device, m):
    inputs = ones(m, 64, 512, device)
    expected = filled(m + 128, 64, 7, device)
    expected[64:-64] = 512
    for plan in every_kernel():
        around = filled(m + 128, 64, 7, device)
        submission.run(plan, *inputs, out=around[64:-64])
        assert torch.equal(around, expected), plan


def test_a_may_be_the_left_half_of_a_tensor(device):
    a, *weights = ones(4, 64, 512, device)
    assert_gives(512, every_kernel(), torch.cat([a, 2 * a], 1)[:, :512], *weights)


def moved(tensor, offset):
    flat = tensor.new_zeros(tensor.numel() + offset)
    return flat[offset:].view(tensor.shape).copy_(tensor)


VIEWS = {
    "one row expanded": lambda a: a[:1].expand_as(a),
    "one column expanded": lambda a: a[:, :1].expand_as(a),
    "transposed": lambda a: a.T.contiguous().T,
    "overlapping rows": lambda a: a.as_strided(a.shape, (32, 1)),
    "odd pitch": lambda a: torch.cat([a, a[:, :1]], 1)[:, :-1],
    "one row of an odd pitch": lambda a: torch.cat([a, a[:, :1]], 1)[:1, :-1],
    "NaN between rows": lambda a: torch.cat([a, a[:, :8] * math.nan], 1)[:, :-8],
    "odd offset": lambda a: moved(a, 1),
    "aligned offset": lambda a: moved(a, 8),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_may_have_any_strides_and_offset(device, view):
    a, *rest = reference.generate_input(17, 48, 192, 1, device=device)
    a = VIEWS[view](a)
    assert_gives(reference.ref_kernel((a.contiguous(), *rest)), every_kernel(), a, *rest[2:])


def test_weights_and_out_may_be_views(device):
    data = reference.generate_input(17, 48, 192, 2, device=device)
    b_shuffle = data[3].view(torch.uint8).T.contiguous().T
    b_scale_sh = moved(data[4].view(torch.uint8), 1)
    for plan in every_kernel():
        out = filled(48, 17, 0, device).T
        assert submission.run(plan, data[0], b_shuffle, b_scale_sh, out=out) is out
        assert torch.equal(out, reference.ref_kernel(data)), plan


def test_an_empty_batch_gives_an_empty_result(device):
    a, *weights = ones(0, 64, 2048, device)
    assert_gives(0, every_kernel(), a, *weights)
    assert submission.custom_kernel((a, None, None, *weights)).shape == (0, 64)


@pytest.mark.parametrize(("a_power", "b_power"), [(-125, 120), (120, -125), (127, -126)])
def test_tiny_scales_meet_huge_ones(device, a_power, b_power):
    a = filled(64, 256, 2.0**a_power, device)
    weights = mxfp4_mm.pack_weights(filled(64, 256, 2.0**b_power, device))
    assert_gives(256 * 2.0 ** (a_power + b_power), every_kernel(), a, *weights)


def test_every_scale_byte_of_b_counts(device):
    """Row i of B has scale byte i, which is NaN in the last, and each of the 16 codes."""
    codes = (torch.arange(32, device=device) * 0x22 + 0x10) % 0x110
    codes = codes.to(torch.uint8).expand(256, 32).contiguous()
    scales = torch.arange(256, device=device).to(torch.uint8)[:, None].expand(256, 2).contiguous()
    weights = mxfp4_mm.shuffle_weight(codes), mxfp4_mm.shuffle_scales(scales)
    picks = torch.eye(16, 64, dtype=torch.bfloat16, device=device)
    a = torch.cat([picks * 2.0**-3, picks * 2.0**10])
    expected = a.double() @ mxfp4_mm.dequantize(codes, scales, dtype=torch.float64).T
    assert_gives(expected, every_kernel(), a, *weights)
    c = torch.empty_like(expected, dtype=torch.bfloat16)
    bytes_of = (x.view(torch.uint8) for x in weights)
    submission._PLAIN.launch(chip()._replace(arch="sm90"), a, *bytes_of, c)  # with no FP4 unit
    torch.testing.assert_close(c, expected.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bits", [0x7FC0, 0xFFFF, 0x7F81, 0x7F80, 0xFF80, 0x7F60, 0xFF7F])
def test_a_bad_value_spoils_its_row_and_no_other(device, bits):
    data = reference.generate_input(17, 48, 192, 3, device=device)
    expected = reference.ref_kernel(data)
    for row, column in [(1, 0), (8, 77), (16, 191)]:
        data[0].view(torch.int16)[row, column] = bits - 0x10000 * (bits > 0x7FFF)
        expected[row] = math.nan
    assert_gives(expected, every_kernel(), data[0], *data[3:])


def test_the_same_input_and_plan_give_the_same_bits(device):
    """Blocks far apart in size make fp32 sums round, so that their order would show."""
    a, b, *_ = reference.generate_input(16, 64, 2880, 4, device=device)
    spread = 2.0 ** (torch.arange(2880, device=device) // 32 * 7 % 23)
    a, b = (a * spread).bfloat16(), b.clone()
    a[:, 1440:2816], b[:, 1440:2816] = -a[:, :1376], b[:, :1376]  # and these cancel
    weights = mxfp4_mm.pack_weights(b)
    for plan in every_kernel():
        first = submission.run(plan, a, *weights)
        assert_gives(first, [plan] * 2, a, *weights)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(32832, 65536, 256), (32832, 16, 65536), (1, 65536, 65536 + 64), (2**20 + 1, 16, 64)],
    ids=["C", "A", "B", "grid"],
)
def test_offsets_past_32_bits(device, shape):
    """The last row of A and of B are twos, so an offset that wraps shows in the last outputs."""
    m, n, k = shape
    a = filled(m, k, 1, device)
    a[-1] = 2
    codes = torch.full((n, k // 2), 0x22, dtype=torch.uint8, device=device)
    codes[-1] = 0x44
    scales = torch.full((n, k // 32), 127, dtype=torch.uint8, device=device)
    weights = mxfp4_mm.shuffle_weight(codes), mxfp4_mm.shuffle_scales(scales)
    expected = filled(m, n, k, device)
    expected[-1] *= 2
    expected[:, -1] *= 2
    for plan in every_kernel():
        assert torch.equal(submission.run(plan, a, *weights, out=expected * 0), expected), plan
