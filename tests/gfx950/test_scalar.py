"""Scalar instructions whose effects no compiled expression shows."""

import itertools

import pytest
import torch

from mxfp4_mm.gfx950 import KernelFault

SIGNED = [0, 1, -1, 5, -(2**31), 2**31 - 1]
OPERANDS = "v_readfirstlane_b32 s40, v32; v_readfirstlane_b32 s41, v33"


def unsigned(value):
    return value % 2**32


def overflows(value):
    return not -(2**31) <= value < 2**31


SCC = {  # as the ISA guide's pseudocode sets it
    "s_max_i32": lambda a, b: a >= b,
    "s_max_u32": lambda a, b: unsigned(a) >= unsigned(b),
    "s_min_i32": lambda a, b: a < b,
    "s_min_u32": lambda a, b: unsigned(a) < unsigned(b),
    "s_add_i32": lambda a, b: overflows(a + b),
    "s_sub_i32": lambda a, b: overflows(a - b),
    "s_add_u32": lambda a, b: unsigned(a) + unsigned(b) >= 2**32,
    "s_sub_u32": lambda a, b: unsigned(b) > unsigned(a),
    "s_lshl2_add_u32": lambda a, b: 4 * unsigned(a) + unsigned(b) >= 2**32,
    "s_absdiff_i32": lambda a, b: a != b,
    "s_lshl_b32": lambda a, b: unsigned(a << b % 32) != 0,
    "s_xnor_b32": lambda a, b: a != ~b,
}


def test_the_condition_code(snippets):
    texts = {
        opcode: f"{OPERANDS}; {opcode} s42, s40, s41; s_cselect_b32 s42, 1, 0; v_mov_b32 v34, s42"
        for opcode in SCC
    }
    kernels, pairs = snippets(texts.values()), list(itertools.product(SIGNED, repeat=2))
    inputs = {32: torch.tensor(pairs, dtype=torch.int32)}
    for opcode, text in texts.items():
        got = kernels.run(text, inputs, groups=len(pairs), threads=1)[:, 34]
        assert got.tolist() == [SCC[opcode](*pair) for pair in pairs], opcode


def test_what_m0_and_the_masks_select(snippets):
    fill = "s_mov_b32 s42, 12; s_mov_b32 s43, 13; s_mov_b32 m0, 2; s_nop 0"
    wanted = {
        f"{fill}; s_movrels_b32 s40, s41": 13,
        f"{fill}; s_movrels_b64 s[40:41], s[40:41]": 12,
        f"{fill}; s_movreld_b32 s44, s43; s_mov_b32 s40, s46": 13,
        "s_mov_b32 m0, 0x10f00; s_set_gpr_idx_on 3, gpr_idx(DST); s_set_gpr_idx_off;"
        "s_mov_b32 s40, m0": 0x18F03,
        "s_mov_b32 m0, 0x10f00; s_set_gpr_idx_idx 0x105; s_mov_b32 s40, m0": 0x10F05,
        "s_mov_b64 vcc, 0; s_mov_b32 s40, src_vccz": 1,
        "s_mov_b64 vcc, 4; s_mov_b32 s40, src_vccz": 0,
        "s_mov_b32 s40, src_execz": 0,
        # Lane 1 reads LDS from byte 16 on, which lane 2 wrote.
        "s_mov_b32 m0, 4; s_nop 0; ds_write_addtid_b32 v1 offset:4; ds_read_b32 v33, v1;"
        "s_waitcnt lgkmcnt(0); v_readlane_b32 s40, v33, 1": 32,
        "ds_write_b32 v1, v1; s_mov_b32 m0, 40; s_nop 0; ds_read_addtid_b32 v33;"
        "s_waitcnt lgkmcnt(0); v_readlane_b32 s40, v33, 2": 48,
    }
    wanted = {f"{text}; s_nop 1; v_mov_b32 v32, s40": value for text, value in wanted.items()}
    kernels = snippets(wanted)
    assert {text: int(kernels.run(text, {})[0, 32]) for text in wanted} == wanted


def test_the_clocks_run_forward_and_a_wait_for_them_ends(snippets):
    show = "s_waitcnt lgkmcnt(0); v_mov_b64 v[32:33], s[40:41]; v_mov_b64 v[34:35], s[42:43]"
    around = f"s_memtime s[40:41]; {'s_nop 0; ' * 9} s_memtime s[42:43]; {show}"
    asleep = f"s_memrealtime s[40:41]; s_sleep 75; s_memrealtime s[42:43]; {show}"
    waiting = (
        "s_memtime s[40:41]; 1: s_memtime s[42:43]; s_waitcnt lgkmcnt(0);"
        f"s_sub_u32 s44, s42, s40; s_cmp_lt_u32 s44, 24000000; s_cbranch_scc1 1b; {show}"
    )
    too_soon = "s_memtime s[40:41]; s_mov_b32 s42, s40"
    kernels = snippets([around, asleep, waiting, too_soon])
    first, second, slept, waited = (
        kernels.run(text, {})[0, 32:36].view(torch.int64).tolist()
        for text in (around, around, asleep, waiting)
    )
    assert first[0] + 10 * 4 == first[1] < second[0]
    assert slept[1] - slept[0] in (200, 201)  # 4,800 cycles at 2,400 MHz, in ticks of 100 MHz
    assert waited[1] - waited[0] >= 24_000_000
    with pytest.raises(KernelFault, match="missing wait"):
        kernels.run(too_soon)


def test_waves_that_run_at_once_have_different_places(snippets):
    fields = ["XCC_ID", "HW_ID, 13, 3", "HW_ID, 8, 4", "HW_ID, 4, 2", "HW_ID, 0, 4", "MODE"]
    text = "; ".join(
        f"s_getreg_b32 s40, hwreg(HW_REG_{field}); v_mov_b32 v{32 + n}, s40"
        for n, field in enumerate(fields)
    )
    got = snippets([text]).run(text, {}, groups=512, threads=1)[:, 32:38]
    assert got[:, 0].tolist() == [workgroup % 8 for workgroup in range(512)]
    assert len(got[:256, :3].unique(dim=0)) == 256 and got[:256, :3].equal(got[256:, :3])
    assert len(got[:, :5].unique(dim=0)) == 512
    assert got[:, 5].eq(0x3F0).all()  # to nearest-even, with denormals, DX10_CLAMP and IEEE
