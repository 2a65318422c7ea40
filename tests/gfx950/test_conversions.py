"""Conversions of narrow floats, against a search among each format's values."""

import itertools

import pytest
import torch

from mxfp4_mm.gfx950 import NotEmulated

VALUES, SEED, SCALE, RESULT = 32, 64, 65, 66
WIDE = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
SATURATE = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1"


def span(first, bits):
    return f"v[{first}:{first + bits // 32 - 1}]" if bits > 32 else f"v{first}"


def rounded(table, values, noise=None):
    """The codes. Noise is the fraction of a step that is added to the magnitude."""
    ladder = table[: len(table) // 2]
    ladder, size = ladder[ladder.isfinite()], values.abs().contiguous()
    below = (torch.searchsorted(ladder, size, right=True) - 1).clamp(max=len(ladder) - 2)
    part = (size - ladder[below]) / (ladder[below + 1] - ladder[below])
    up = (part > 0.5) | (part == 0.5) & (below % 2 == 1) if noise is None else part + noise >= 1
    return below + up + values.signbit() * (len(table) // 2)


def noise_from(seeds, count):
    """V_PRNG_B32's sequence, as fractions."""
    sequence = [seeds.long() % 2**32]
    while len(sequence) < count:
        last = sequence[-1]
        sequence.append(last * 2 % 2**32 ^ torch.where(last >= 2**31, 197, 0))
    return torch.cat(sequence, 1).double() / 2**32


def narrowing_cases():
    """The text, both formats, the number of values, and the bit at which the result starts."""
    for narrow, wide in itertools.product(("fp6", "bf6"), WIDE):
        values, result = span(VALUES, 32 * 8 * WIDE[wide].itemsize), span(RESULT, 192)
        yield f"scalef32_sr_pk32_{narrow}_{wide} {result}, {values}, v64, v65", narrow, wide, 32, 0
        if wide == "f32":
            yield (
                f"scalef32_2xpk16_{narrow}_f32 {result}, v[32:47], v[48:63], v65",
                narrow,
                wide,
                32,
                0,
            )
        else:
            yield f"scalef32_pk32_{narrow}_{wide} {result}, {values}, v65", narrow, wide, 32, 0
    for byte, wide in enumerate(WIDE, 1):
        select, pair = (
            f"op_sel:[0,0,{byte % 2},{byte // 2}]",
            span(VALUES, 16 * WIDE[wide].itemsize),
        )
        yield f"scalef32_sr_pk_fp4_{wide} v66, {pair}, v64, v65 {select}", "fp4", wide, 2, 8 * byte
        for narrow in ("fp8", "bf8"):
            yield (
                f"scalef32_sr_{narrow}_{wide} v66, v32, v64, v65 {select}",
                narrow,
                wide,
                1,
                8 * byte,
            )
            yield f"sr_{narrow}_f32 v66, v32, v64 {select}", narrow, "f32", 1, 8 * byte
    for narrow, half in itertools.product(("f16", "bf16"), range(2)):
        yield f"sr_{narrow}_f32 v66, v32, v64 op_sel:[0,0,{half}]", narrow, "f32", 1, 16 * half


def test_rounding_to_fp6_and_all_stochastic_rounding(snippets, minifloats, pack):
    cases = {f"v_cvt_{text}": rest for text, *rest in narrowing_cases()}
    kernels, lanes = snippets(cases), 256
    for text, (narrow, wide, count, start) in cases.items():
        table, width = minifloats[narrow], len(minifloats[narrow]).bit_length() - 1
        scale = 2.0 ** (torch.randint(-3, 1, (lanes, 1)) * ("scale" in text))
        # From below the smallest denormal up, and past the end where the format saturates.
        low, high = table[1].log2() - 2, table[table.isfinite()].max().log2() + (width < 8) - 0.1
        sizes = 2 ** (low + (high - low) * torch.rand(lanes, count, dtype=torch.float64))
        values = (sizes * torch.randn(lanes, count).sign() * scale).to(WIDE[wide])
        seeds, old = torch.randint(-(2**31), 2**31, (2, lanes, 1), dtype=torch.int32)
        noise = noise_from(seeds, count) if "_sr_" in text else None
        want = pack(rounded(table, values.double() / scale, noise), width)
        if count < 32:
            want = (old & ~((1 << count * width) - 1 << start) | want.long() << start).int()
        if "2xpk16" in text:
            values = torch.cat([values[:, ::2], values[:, 1::2]], 1)
        inputs = {
            VALUES: values.repeat(1, 1 + (count == 1)),
            SEED: seeds,
            SCALE: scale,
            RESULT: old,
        }
        got = kernels.run(text, inputs, threads=lanes)
        assert got[:, RESULT : RESULT + want.shape[1]].equal(want), text


def test_widening_every_fp6_and_fp8_code(snippets, minifloats, pack):
    cases = {
        f"v_cvt_scalef32_pk32_{wide}_{narrow} {span(32, 256 * dtype.itemsize)}, v[66:71], v65": (
            narrow,
            dtype,
        )
        for narrow, (wide, dtype) in itertools.product(("fp6", "bf6"), WIDE.items())
    }
    singles = {f"v_cvt_scalef32_f16_{it} v32, v66, v65 op_sel:[1,0,1]": it for it in ("fp8", "bf8")}
    kernels, scale = snippets([*cases, *singles]), 2.0 ** torch.randint(-8, 1, (256, 1))
    for text, (narrow, dtype) in cases.items():
        codes = torch.randint(64, (256, 32))
        got = kernels.run(text, {66: pack(codes, 6), SCALE: scale}, threads=256)
        assert got[:, 32:].view(dtype)[:, :32].equal((minifloats[narrow][codes] * scale).to(dtype))
    for text, narrow in singles.items():
        got = kernels.run(text, {66: torch.arange(256).int() << 8, SCALE: scale}, threads=256)
        want = (minifloats[narrow] * scale[:, 0]).half()
        torch.testing.assert_close(
            got.view(torch.float16)[:, 65], want, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("specials", [False, True])
def test_fp16_both_ways_at_every_value_and_every_tie(snippets, specials):
    text = "; ".join(
        f"v_cvt_f32_f16 v{64 + i}, v{32 + i}; v_cvt_f16_f32 v{32 + i}, v{48 + i}" for i in range(16)
    )
    halves = torch.arange(2**16).short().view(torch.float16)
    halves = halves if specials else halves.nan_to_num(0, 0, 0)
    ties = ((halves.double() + halves.roll(-1).double()) / 2).float()
    ties[:4] = torch.tensor([65519.996, 65520, -1e30, 1e-40])
    kernels = snippets([text])
    for singles in (ties, ties.nextafter(ties * 2)):
        inputs = {32: halves.view(torch.int16).int(), 48: singles}
        got = kernels.run(text, inputs, groups=16, threads=256)
        same = {"rtol": 0, "atol": 0, "equal_nan": True}
        torch.testing.assert_close(
            got[:, 64:80].view(torch.float32).flatten(), halves.float(), **same
        )
        narrowed = got[:, 32:48].short().view(torch.float16).flatten()
        torch.testing.assert_close(narrowed, singles.half(), **same)


def test_the_overflow_mode_clamps_fp16_results_but_keeps_infinity(snippets):
    texts = [
        "v_cvt_f16_f32 v40, v32",
        "v_cvt_pk_f16_f32 v40, v32, v32",
        "v_cvt_sr_f16_f32 v40, v32, v34",
        "v_add_f16 v40, v33, v33",
        "v_fma_f16 v40, v33, 2.0, v33",
        "v_ldexp_f16 v40, v33, 4",
        "v_pk_add_f16 v40, v33, v33",
        "v_fma_mixlo_f16 v40, v32, 1.0, 0",
    ]
    kernels = snippets([*texts, *(f"{SATURATE}; {text}" for text in texts)])
    values = torch.tensor([6e4, -6e4, torch.inf])
    inputs = {32: 2 * values, 33: values.half()[:, None].repeat(1, 2)}
    for text in texts:
        for mode, largest in (("", torch.inf), (f"{SATURATE}; ", 65504)):
            got = kernels.run(mode + text, inputs, threads=3).view(torch.float16)[:, 80]
            assert got.tolist() == [largest, -largest, torch.inf], mode + text


def test_a_rounding_mode_that_is_not_implemented_is_refused(snippets):
    whole, real = "v_add_u32 v32, v33, v34", "v_add_f32 v32, v33, v34"
    kernels = snippets([whole, real], float_round_mode_32=3)
    kernels.run(whole)
    with pytest.raises(NotEmulated, match="float_round_mode_32 3"):
        kernels.run(real)
