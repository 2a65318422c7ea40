"""Floating-point arithmetic in its rare cases, against exact fractions."""

import math
from fractions import Fraction

import mpmath
import torch


def test_a_fused_multiply_add_rounds_once(snippets):
    """Each sum lies so near to halfway between two float32 that float64 cannot tell."""
    text, e = "v_fma_f32 v35, v32, v33, v34", 2.0**-23
    cases = [
        (1 + e, (1 - e) * e / 2, 1 + e, 1 + e),
        (1 + e, (e - 1) * e / 2, 1 + e, 1 + e),
        ((1 + e) * 2.0**-75, (1 - e) * 2.0**-75, 2.0**-127 + 2.0**-149, 2.0**-127 + 2.0**-149),
        (1, e / 2, 1 + e, 1 + 2 * e),  # and this one exactly there
    ]
    rows = torch.tensor(cases)
    got = snippets([text]).run(text, {32: rows[:, :3]}, threads=len(cases)).view(torch.float32)
    assert got[:, 35].equal(rows[:, 3])


def test_a_kernel_that_flushes_denormals_does_so_in_packed_and_matrix_instructions(snippets):
    texts = [
        "v_pk_mul_f32 v[40:41], v[32:33], v[34:35]",
        "v_mfma_f32_16x16x4_f32 v[40:43], v32, v34, 0",
    ]
    inputs = {32: torch.tensor([2.0**-130] * 2 + [2.0**100] * 2).repeat(64, 1)}
    for mode, wanted in ((3, [2.0**-30, 2.0**-28]), (0, [0, 0])):
        kernels = snippets(texts, float_denorm_mode_32=mode)
        assert [kernels.run(it, inputs).view(torch.float32)[0, 40] for it in texts] == wanted


def test_the_parts_of_two_over_pi_reduce_any_angle(snippets):
    text = "; ".join(
        f"v_trig_preop_f64 v[{40 + 2 * n}:{41 + 2 * n}], v[32:33], {n}" for n in range(3)
    )
    angles = [1.5, 1e9, 2.0**55 + 8, 1e22, 6381956970095103 * 2.0**797, 1e300, 1.7e308]
    got = snippets([text]).run(text, {32: torch.tensor(angles, dtype=torch.float64)}, threads=7)
    parts = got[:, 40:46].view(torch.float64).tolist()
    assert parts[0][0] == float.fromhex("0x1.45f306dc9c882p-1")
    for angle, own in zip(angles, parts, strict=True):
        scaled = Fraction(angle) / 2 ** (128 * (math.frexp(angle)[1] + 1022 >= 1968))
        quarter_turns = scaled * sum(map(Fraction, own)) % 4
        with mpmath.workprec(1400):
            error = (
                angle * (2 / mpmath.pi) % 4
                - mpmath.mpf(quarter_turns.numerator) / quarter_turns.denominator
            )
            assert 0 <= error < 2.0**-100
