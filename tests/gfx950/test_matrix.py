"""Matrix instructions against torch, with operands laid out as chapter 7 of the ISA guide says."""

import itertools
from fractions import Fraction

import pytest
import torch

A, B, D, EXTRA = 32, 40, 48, 80
LANE = torch.arange(64)[:, None]
SATURATE = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1"
DTYPES = {
    **{"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "i8": torch.int8},
    **{"fp8": torch.float8_e4m3fn, "bf8": torch.float8_e5m2},
}
KINDS = {name: (name, name) for name in ("f16", "bf16", "i8")} | {
    f"{a}_{b}": (a, b) for a, b in itertools.product(("fp8", "bf8"), repeat=2)
}


def span(first, count):
    return f"v[{first}:{first + count - 1}]" if count > 1 else f"v{first}"


def numbers(kind, *shape):
    """Whose sums are exact in float64."""
    if kind == "i8":
        return torch.randint(-128, 128, shape, dtype=torch.int8)
    return (torch.randint(-200, 200, shape) / 2.0 ** torch.randint(12, shape)).to(DTYPES[kind])


def in_lanes(matrix, halves=1):
    """[rows, k] as [lanes, items]."""
    rows, k = matrix.shape
    each = k * rows // 64 // halves
    item = torch.arange(each * halves)
    return matrix[LANE % rows, item // each * (k // halves) + LANE // rows * each + item % each]


def sums_in_lanes(matrix):
    size = len(matrix)
    item = torch.arange(size * size // 64)
    return matrix[item % 4 + 4 * (LANE // size + 64 // size * (item // 4)), LANE % size]


def assert_product(kernels, text, registers, a, b):
    is_integer = "_i32_" in text
    c = (torch.randn(len(a), len(a)) * 100).to(torch.int32 if is_integer else torch.float32)
    want = sums_in_lanes((a.double() @ b.double().T + c).to(c.dtype))
    got = kernels.run(text, registers | {D: sums_in_lanes(c)}).view(c.dtype)
    torch.testing.assert_close(
        got[:, D : D + want.shape[1]], want, rtol=0, atol=0, equal_nan=True, msg=text
    )


def test_dense_products_with_denormals_and_infinities(snippets):
    cases = {}
    for size, (name, kinds), registers in itertools.product(
        (16, 32), (KINDS | {"f32": ("f32", "f32")}).items(), (1, 2, 4)
    ):
        if (registers == 1) == (name == "f32") and (registers, "_" in name) != (4, True):
            k, sums = 256 * registers // DTYPES[kinds[0]].itemsize // size, span(D, size**2 // 64)
            opcode = f"v_mfma_{'i32' if name == 'i8' else 'f32'}_{size}x{size}x{k}_{name}"
            text = f"{opcode} {sums}, {span(A, registers)}, {span(B, registers)}, {sums}"
            cases[text] = [numbers(kind, size, k) for kind in kinds]
    kernels = snippets(cases)
    for text, (a, b) in cases.items():
        if a.is_floating_point():
            a[1], a[2, 0], a[3, 1] = (
                torch.finfo(a.dtype).tiny / 4,
                torch.nan,
                torch.finfo(a.dtype).min,
            )
            if a.dtype != torch.float8_e4m3fn:
                a[4, 1] = -torch.inf
        assert_product(kernels, text, {A: in_lanes(a), B: in_lanes(b)}, a, b)


@pytest.mark.parametrize("size", [16, 32])
def test_every_pair_of_scaled_formats(snippets, minifloats, pack, size):
    formats, k, sums = ("fp8", "bf8", "fp6", "bf6", "fp4"), 2048 // size, span(D, size**2 // 64)
    cases = {
        f"v_mfma_scale_f32_{size}x{size}x{k}_f8f6f4 {sums}, {span(A, int(a[2]))}, "
        f"{span(B, int(b[2]))}, {sums}, v{EXTRA}, v{EXTRA + 1} op_sel_hi:[0,0,0] "
        f"cbsz:{formats.index(a)} blgp:{formats.index(b)}": (a, b)
        for a, b in itertools.product(formats, repeat=2)
    }
    kernels = snippets(cases)
    for text, kinds in cases.items():
        registers, factors = {}, []
        for index, kind in enumerate(kinds):
            values, width = minifloats[kind], int(kind[2])
            allowed = ((values.abs() < 500) & (values * 512 % 1 == 0)).nonzero().flatten()
            codes = allowed[torch.randint(len(allowed), (size, k))]
            scales = torch.randint(126, 129, (size, k // 32), dtype=torch.int32)
            registers[(A, B)[index]] = pack(in_lanes(codes, 2 if width == 8 else 1), width)
            registers[EXTRA + index] = in_lanes(scales)
            factors.append(values[codes] * (2.0 ** (scales - 127)).repeat_interleave(32, 1))
        assert_product(kernels, text, registers, *factors)


def test_all_the_sparse_products(snippets, pack):
    cases = {}
    for size, (name, kinds), registers in itertools.product((16, 32), KINDS.items(), (2, 4)):
        items = 4 * registers // DTYPES[kinds[0]].itemsize
        k, last_set = 128 * items // size, 16 // items - 1
        text = (
            f"v_smfmac_{'i32' if name == 'i8' else 'f32'}_{size}x{size}x{k}_{name} "
            f"{span(D, size**2 // 64)}, {span(A, registers)}, {span(B, 2 * registers)}, v{EXTRA}"
        )
        cases[f"{text} abid:{last_set}"] = kinds, size, k, registers, last_set
        if name == "f16":  # any CBSZ picks the first set of indices
            cases[f"{text} cbsz:1 abid:1"] = kinds, size, k, registers, 0
    kernels = snippets(cases)
    assert len({text.split()[0] for text in cases}) == 28
    for text, (kinds, size, k, registers, chosen) in cases.items():
        kept, b = numbers(kinds[0], size, k // 2), numbers(kinds[1], size, k)
        places = torch.rand(size, k // 4, 4).argsort()[..., :2].sort().values
        a = torch.zeros(size, k // 4, 4).scatter(2, places, kept.float().view(places.shape))
        own = in_lanes(places.flatten(1))
        indices = torch.randint(4, (64, 16 // own.shape[1], own.shape[1]))
        indices[:, chosen] = own
        inputs = {A: in_lanes(kept), B: in_lanes(b, registers // 2)}
        assert_product(
            kernels, text, inputs | {EXTRA: pack(indices.flatten(1), 2)}, a.flatten(1), b
        )


def test_float64_products_are_chains_of_fused_multiply_adds(snippets):
    large = "v_mfma_f64_16x16x4_f64 v[48:55], v[32:33], v[40:41]"
    small = "v_mfma_f64_4x4x4_4b_f64 v[48:49], v[32:33], v[40:41]"
    cases = {  # the size, the sign of the products, and the addend
        f"{large}, v[48:55]": (16, 1, lambda c: c),
        f"{large}, v[48:55] neg:[1,0,1]": (16, -1, lambda c: -c),
        f"{small}, v[48:49] neg:[0,1,0]": (4, -1, lambda c: c),
        f"{small}, 0.5": (4, 1, lambda c: 0.5),
    }
    kernels, (a, b), c = (
        snippets(cases),
        torch.randn(2, 64).double() / 3,
        torch.randn(64, 4).double(),
    )
    for text, (size, sign, addend) in cases.items():
        got = kernels.run(text, {A: a, B: b, D: c})[:, D:].view(torch.float64)
        blocks = 16 // size
        for block, i, j in itertools.product(range(blocks), range(size), range(size)):
            lane, item = j + size * (block + blocks * (i % 4)), i // 4
            total = addend(c[lane, item].item())
            for first in range(size * block, 64, 16):
                exact = Fraction(a[first + i].item()) * Fraction(b[first + j].item())
                total = float(sign * exact + Fraction(total))
            assert got[lane, item] == total, text


def test_the_overflow_mode_clamps_sums(snippets):
    inputs = {A: torch.full((64, 8), 2.0**100).bfloat16(), D: torch.zeros(64, 4)}
    whole = {A: torch.ones(64, 16, dtype=torch.int8), D: torch.full((64, 4), 2**31 - 1).int()}
    cases = {
        "v_mfma_f32_16x16x16_bf16 v[48:51], v[32:33], v[32:33], v[48:51]": (inputs, 0x7F800000),
        "v_smfmac_f32_16x16x32_bf16 v[48:51], v[32:33], v[32:35], v80": (inputs, 0x7F800000),
        "v_mfma_i32_16x16x32_i8 v[48:51], v[32:33], v[32:33], v[48:51]": (whole, 31 - 2**31),
        "v_smfmac_i32_16x16x64_i8 v[48:51], v[32:33], v[32:35], v80": (whole, 31 - 2**31),
    }
    kernels = snippets([*cases, *(f"{SATURATE}; {text}" for text in cases)])
    for text, (registers, overflowed) in cases.items():
        assert kernels.run(text, registers)[0, D] == overflowed
        largest = 2**31 - 1 if registers is whole else 0x7F7FFFFF
        assert kernels.run(f"{SATURATE}; {text}", registers)[0, D] == largest


@pytest.mark.parametrize("width", [4, 6, 8, 16])
def test_a_transposing_read_gives_each_of_16_lanes_a_column(snippets, pack, width):
    words = 3 if width == 6 else 2
    text = f"ds_write_b128 v1, v[32:35]; ds_read_b{32 * words}_tr_b{width} {span(D, words)}, v1"
    matrices = torch.randint(2**width, (4, 32 * words // width, 16))
    got = snippets([text]).run(text, {A: pack(matrices.reshape(64, -1), width)})
    assert got[:, D : D + words].equal(pack(matrices.mT.reshape(64, -1), width))
