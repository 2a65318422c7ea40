"""Instruction semantics, against the host's CPU and known values. See kernels/instructions.hip."""

import ctypes
import itertools
import re
import subprocess
import sys

import pytest
import torch

from mxfp4_mm.gfx950._isa.decoder import TABLE

EDGES = [0, 1, -1, -(2**31), 2**31 - 1, 0x7F800000, 0x3F800000, 0x8000FFFF - 2**32]
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


@pytest.fixture
def extension(build):
    return build("instructions")


@pytest.mark.parametrize(("kernel", "threads"), [("per_lane", 64), ("per_wave", 1)])
def test_compiled_expressions_agree_with_the_host(extension, kernel, threads):
    edges = torch.tensor(list(itertools.product(EDGES, repeat=3)), dtype=torch.int32)
    inputs = torch.cat([edges, torch.randint(-(2**31), 2**31, (512, 3), dtype=torch.int32)])
    want = torch.zeros(len(inputs), 1024, dtype=torch.int32)
    for row, values in zip(want, inputs, strict=True):
        extension.library.on_the_host(*(ctypes.c_void_p(t.data_ptr()) for t in (row, values)))
    got = torch.zeros_like(want)
    extension.run(kernel, got, inputs, 1024, groups=len(inputs) // threads, threads=threads)
    assert want.any(dim=0).sum() > 400
    assert (got != want).any(dim=0).nonzero().flatten().tolist() == []


def test_moves_across_lanes(extension):
    expected = {
        "quad_perm:[3,2,1,0]": lambda i: i ^ 3,
        "row_shl:2, zero fill": lambda i: i + 2 if i % 16 < 14 else 0,
        "row_shr:3": lambda i: i - 3 if i % 16 >= 3 else 99,
        "row_ror:4": lambda i: i - 4 if i % 16 >= 4 else i + 12,
        "wave_shr:1": lambda i: i - 1 if i else 99,
        "row_mirror": lambda i: i // 16 * 16 + 15 - i % 16,
        "row_half_mirror": lambda i: i // 8 * 8 + 7 - i % 8,
        "row_bcast:15, odd rows": lambda i: [99, 15, 99, 47][i // 16],
        "row_bcast:31, upper rows": lambda i: [99, 31][i // 32],
        "row_newbcast:5": lambda i: i // 16 * 16 + 5,
        "permlane16_swap, first": lambda i: i + 48 if i // 16 % 2 else i,
        "permlane16_swap, second": lambda i: i + 64 if i // 16 % 2 else i + 16,
        "permlane32_swap, first": lambda i: i + 32 if i >= 32 else i,
        "permlane32_swap, second": lambda i: i + 64 if i >= 32 else i + 32,
        "swizzle, swap": lambda i: i ^ 16,
        "swizzle, broadcast": lambda i: i // 8 * 8 + 3,
        "swizzle, quads": lambda i: i ^ 3,
        "swizzle, masks": lambda i: (i & 59 | 2) ^ 5,
        "bpermute": lambda i: (i + 5) % 64,
        "permute": lambda i: (i - 5) % 64,
        "readlane": lambda i: 41,
        "ballot": lambda i: (i + 2) // 3,
    }
    out = torch.empty(len(expected), 64, dtype=torch.int32)
    extension.run("across_lanes", out, torch.arange(64, dtype=torch.int32), 41)
    want = {name: list(map(rule, range(64))) for name, rule in expected.items()}
    assert dict(zip(expected, out.tolist(), strict=True)) == want


@pytest.mark.parametrize("scale", [1, 100, 127, 252])
def test_every_bf16_converts_to_the_nearest_fp4(extension, scale):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    out = torch.empty(2**15, 2, dtype=torch.int32)
    extension.run("to_fp4_and_back", out, values, scale, groups=128, threads=256)
    size = (values.double().abs() / 2.0 ** (scale - 127)).nan_to_num(6).clamp(max=6)
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # argmin takes the first of a tie
    code = even_first[(size[:, None] - FP4[even_first]).abs().argmin(dim=1)]
    negative = values.signbit() & ~values.isnan()
    pairs = (code + 8 * negative).view(-1, 2) @ torch.tensor([1, 16])
    assert out.view(torch.uint8)[:, :4].eq(pairs[:, None]).all()
    back = out.view(torch.bfloat16)[:, 2:].flatten()
    assert back.double().equal(FP4[code] * (1 - 2 * negative.int()))


@pytest.mark.parametrize(
    ("first", "second", "want"),
    [(127, 127, 128), (0, 254, 128), (0, 110, 2.0**-137), (254, 254, "inf"), (255, 127, "nan")],
)
def test_the_matrix_scales_at_their_limits(extension, first, second, want):
    out = torch.zeros(256)
    extension.run("scaled_ones", out, torch.tensor([first, second] * 64, dtype=torch.int32))
    torch.testing.assert_close(out, torch.full((256,), float(want)), rtol=0, atol=0, equal_nan=True)


def test_two_blocks_lie_as_the_isa_guide_says(extension):
    (a, b), out = (inputs := torch.randint(1000, (2, 64), dtype=torch.int32)), torch.empty(64, 32)
    extension.run("two_blocks", out, inputs)
    for block, i, j in itertools.product(range(2), range(32), range(32)):
        lane, item = j + 32 * (i // 4 % 2), i % 4 + 4 * (i // 8 + 4 * block)
        assert out[lane, item] == a[32 + i] * b[32 * block + j]


def test_odds_and_ends(extension):
    values, out = torch.arange(64.0) - 10, torch.empty(10, 64, 7, dtype=torch.int32)
    extension.run("odds_and_ends", out, values, groups=10, lds=8)
    bits = values.view(torch.int32).tolist()
    want = [
        [bits[63], bits[0], min(5 * i, 255), 1, bits[1], 0, 1263 + abs(i - 4)] for i in range(64)
    ]
    assert out[9].tolist() == want


def test_a_kernel_that_flushes_denormals_still_divides_exactly(build):
    pairs = torch.cat([torch.tensor([[1e-40, 1e-10], [1e-30, 1e10]]), torch.randn(1022, 2) ** 9])
    out = torch.empty(1024)
    build("flushing", "-fgpu-flush-denormals-to-zero").run("divide", out, pairs, threads=1024)
    assert out[:2].tolist() == [0, 0]
    assert out[2:].equal(pairs[2:, 0] / pairs[2:, 1])


def test_the_assembler_knows_every_opcode_in_the_table():
    command = [sys.executable, "-m", "ziglang", "clang", "--target=amdgcn-amd-amdhsa"]
    command += ["-mcpu=gfx950", "-xassembler", "-c", "-", "-o", "/dev/null"]
    source = "\n".join([*TABLE, "v_no_such_thing\n"])
    errors = subprocess.run(command, input=source, capture_output=True, text=True).stderr
    unknown = re.findall(
        r"error: (?:invalid instruction|instruction not supported).*\n(\S+)", errors
    )
    assert unknown == ["v_no_such_thing"]


@pytest.mark.slow
def test_the_compilers_own_code_for_builtins_runs_with_no_finding(chip, build):
    extension, out = build("builtins"), torch.empty(64, dtype=torch.int32)
    wanted = {
        "fp6_round_trip_and_product": 2 * 128 * 2,
        "stochastic_bytes": 0x3C3022,
        "sparse_products": 32 + 16,
        "double_products": 4 * 4 - 4 + 1,
        "clocks": 2,
    }
    for kernel, value in wanted.items():
        extension.run(kernel, out, torch.ones(64, 16))
        assert out.tolist() == [value] * 64, kernel
    angles, sines = 3.0 ** torch.arange(0, 640, 10, dtype=torch.float64), torch.empty(64).double()
    extension.run("sine", sines, angles)
    torch.testing.assert_close(sines, angles.sin(), rtol=1e-15, atol=0)
    assert not chip.warnings
    assert chip.estimate().microseconds > 0
