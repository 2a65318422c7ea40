"""Each row of the ISA guide's tables 11 and 38, with the guide's number of wait states."""

from contextlib import suppress

from mxfp4_mm.gfx950 import KernelFault

CMPX, CMP = "v_cmpx_eq_u32 vcc, v32, v32", "v_cmp_eq_u32 vcc, v32, v32"
TO_SGPR, MOVE = "v_readfirstlane_b32 s40, v32", "v_mov_b32 v32, 0"
SET_M0, SET_MODE = "s_mov_b32 m0, 0", "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 0"
DPP = "row_shr:1 row_mask:0xf bank_mask:0xf"
DOT = "v_dot4_i32_i8 v32, v33, v34, v35"
WIDE_STORE, LDS_WRITE = "global_store_dwordx4 v[2:3], v[32:35], off", "ds_write_b32 v1, v32"
LDS_READ = "ds_read_b32 v32, v1"


def matrix(opcode, results, factors):
    def instruction(result=32, factor=80, addend=None):
        def span(first, count):
            return f"v[{first}:{first + count - 1}]" if count > 1 else f"v{first}"

        last = "0" if addend is None else span(addend, results)
        return f"v_mfma_{opcode} {span(result, results)}, {span(factor, factors)}, " + (
            f"{span(88, factors)}, {last}"
        )

    return instruction


XDL = {
    2: matrix("f32_4x4x4_16b_f16", 4, 2),
    4: matrix("f32_16x16x16_f16", 4, 2),
    8: matrix("f32_32x32x8_f16", 16, 2),
    16: matrix("f32_32x32x64_f8f6f4", 16, 8),
}
SGEMM = {
    2: matrix("f32_4x4x1_16b_f32", 4, 1),
    8: matrix("f32_16x16x4_f32", 4, 1),
    16: matrix("f32_32x32x2_f32", 16, 1),
}
DGEMM = {4: matrix("f64_4x4x4_4b_f64", 2, 2), 16: matrix("f64_16x16x4_f64", 8, 2)}
xdl, sgemm, dgemm = XDL[4], SGEMM[8], DGEMM[16]
SPARSE = "v_smfmac_f32_16x16x32_f16 v[{}:{}], v[80:81], v[84:87], v{}".format
FP6 = "v_mfma_f32_16x16x128_f8f6f4 v[32:35], v[80:85], v[88:93], 0 cbsz:2 blgp:3"

REQUIRED = [
    (SET_MODE, SET_MODE, 2),
    (SET_MODE, "s_getreg_b32 s40, hwreg(HW_REG_MODE)", 2),
    (SET_MODE, "s_getreg_b32 s40, hwreg(HW_REG_HW_ID)", 0),
    (CMP, "v_mov_b32 v33, src_vccz", 5),
    (CMPX, "v_mov_b32 v33, src_execz", 5),
    (TO_SGPR, "v_readlane_b32 s41, v33, s40", 4),
    (TO_SGPR, "v_writelane_b32 v33, 1, s40", 4),
    (CMP, "v_div_fmas_f32 v33, v34, v35, v36", 4),
    (WIDE_STORE, MOVE, 2),
    (WIDE_STORE, xdl(), 2),
    (WIDE_STORE, LDS_READ, 0),
    ("buffer_store_dwordx3 v[32:34], v1, s[8:11], 0 offen", xdl(), 2),
    ("flat_store_dwordx4 v[2:3], v[32:35]", MOVE, 2),
    ("global_atomic_cmpswap_x2 v[2:3], v[32:35], off", MOVE, 2),
    ("buffer_atomic_cmpswap_x2 v[32:35], v1, s[8:11], 0 offen", MOVE, 2),
    ("global_atomic_cmpswap v[2:3], v[32:33], off", MOVE, 0),
    ("global_store_dwordx2 v[2:3], v[32:33], off", xdl(), 0),
    (TO_SGPR, "buffer_load_dword v33, v1, s[8:11], s40 offen", 5),
    (MOVE, f"v_mov_b32_dpp v33, v32 {DPP}", 2),
    (MOVE, f"v_add_u32_dpp v33, v34, v32 {DPP}", 2),
    (CMPX, f"v_mov_b32_dpp v33, v34 {DPP}", 5),
    (SET_M0, "global_load_lds_dword v[2:3], off", 1),
    (SET_M0, "ds_write_addtid_b32 v32", 1),
    (SET_M0, "ds_read_addtid_b32 v32", 1),
    (SET_M0, "s_movrels_b32 s40, s41", 1),
    (SET_M0, "s_movreld_b32 s40, s41", 1),
    (TO_SGPR, "v_mov_b32 v33, s40", 2),
    (CMP, "v_mov_b32 v33, vcc_lo", 2),
    (CMP, "v_addc_co_u32 v33, vcc, v34, v35, vcc", 0),
    (CMPX, "v_mov_b32 v33, exec_lo", 2),
    (CMPX, "v_readlane_b32 s40, v33, 3", 4),
    (CMPX, TO_SGPR, 4),
    (CMPX, "v_writelane_b32 v33, 5, 3", 4),
    (CMPX, "v_permlane16_swap_b32 v33, v34", 4),
    (CMPX, xdl(), 4),
    (CMPX, MOVE, 0),
    (MOVE, "v_readlane_b32 s40, v32, 3", 1),
    (MOVE, "v_permlane32_swap_b32 v33, v32", 2),
    (MOVE, xdl(48, 32), 2),
    ("v_fma_f16 v32, v33, v34, v35 op_sel:[0,0,0,1]", "v_mov_b32 v33, v32", 1),
    ("v_exp_f32 v32, v33", "v_mov_b32 v33, v32", 1),
    ("v_exp_f32 v32, v33", "v_log_f32 v33, v32", 0),
    (DOT, "v_dot4_i32_i8 v36, v33, v34, v32", 0),
    (DOT, DOT, 0),
    (DOT, "v_dot4_i32_i8 v36, v32, v34, v35", 3),
    (DOT, "v_dot4_i32_i8 v32, v33, v32, v32", 3),
    ("v_dot2c_f32_f16 v32, v33, v34", "v_dot2c_f32_f16 v32, v33, v34", 0),
    ("v_dot2c_f32_f16 v32, v33, v34", "v_dot2c_f32_f16 v35, v33, v32", 3),
    (DOT, "v_dot4_u32_u8 v36, v33, v34, v32", 3),
    *((DOT, second, 3) for second in (MOVE, LDS_WRITE, LDS_READ, xdl())),
    (FP6, MOVE, 8),
    ("v_cvt_scalef32_sr_pk_fp4_f16 v32, v33, v34, 1.0", "v_mov_b32 v33, v32", 1),
    (MOVE, SPARSE(48, 51, 32), 2),
    (SPARSE(32, 35, 90), MOVE, 8),
    (SPARSE(32, 35, 90), SPARSE(32, 35, 90), 0),
    (SPARSE(32, 35, 90), SPARSE(34, 37, 90), 6),
    (xdl(), SPARSE(48, 51, 32), 8),
    (xdl(), dgemm(34, addend=34), 6),
    (sgemm(), dgemm(34, addend=34), 8),
]
for passes, written, stored, overlapped, same in ((4, 6, 9, 4, 4), (16, 19, 18, 17, 0)):
    first = DGEMM[passes]
    REQUIRED += [
        *((first(), second, written) for second in (MOVE, xdl(48, 32), dgemm(48, 32))),
        (first(), LDS_WRITE, stored),
        (first(), first(addend=32), same),
        (first(), sgemm(addend=32), overlapped),
        (first(), xdl(addend=32), 0),
    ]
for passes, written, overlapped, same in (
    (2, 5, (4, 3), 2),
    (4, 8, (6, 6), 0),
    (8, 12, (10, 10), 0),
    (16, 20, (18, 18), 0),
):
    first = XDL[passes]
    REQUIRED += [(first(), second, written) for second in (MOVE, LDS_WRITE, xdl(48, 32))]
    REQUIRED += [
        (first(), first(addend=32), same),
        (first(), xdl(34, addend=34), overlapped[0]),
        (first(), sgemm(34, addend=34), overlapped[1]),
        (first(48, addend=32), MOVE, passes - 1),
    ]
for passes, written, same in ((2, 4, 2), (8, 10, 0), (16, 18, 0)):
    first = SGEMM[passes]
    REQUIRED += [(first(), second, written) for second in (MOVE, LDS_WRITE, xdl(48, 32))]
    REQUIRED += [
        (first(), first(addend=32), same),
        (first(), sgemm(34, addend=34), passes),
        (first(), xdl(34, addend=34), 0),
        (first(48, addend=32), MOVE, 0),
    ]

# LLVM's hazard recogniser asks for these too.
ADVISED = [
    (SET_M0, "buffer_load_dword v1, s[8:11], 0 offen lds", 1),
    ("s_add_u32 m0, s40, 0", "buffer_load_dwordx4 v1, s[8:11], 0 offen lds", 1),
    (CMPX, "global_load_dword v33, v[2:3], off", 5),
    (xdl(), LDS_READ, 8),
    (dgemm(), "v_fma_f64 v[48:49], v[50:51], v[50:51], 0", 2),
    (xdl(48, addend=32), LDS_READ, 3),
]


def spaced(first, second, states):
    return f"{first}; {'s_nop 0; ' * states}{second}"


def findings(chip, snippets, rows, too_close):
    """What is found and what should be, with enough wait states and with one too few."""
    wanted = {spaced(*row): ([], []) for row in rows}
    wanted |= {spaced(*pair, states - 1): too_close for *pair, states in rows if states}
    kernels, found = snippets(wanted), {}
    for text in wanted:
        chip.faults.clear(), chip.warnings.clear()
        with suppress(KernelFault):
            kernels.run(text)
        found[text] = tuple([it.kind for it in own] for own in (chip.faults, chip.warnings))
    return found, wanted


def test_one_wait_state_fewer_than_the_guide_asks_for_is_a_fault(chip, snippets):
    found, wanted = findings(chip, snippets, REQUIRED, (["missing wait states"], []))
    assert found == wanted


def test_one_fewer_than_only_llvm_asks_for_is_a_warning(chip, snippets):
    found, wanted = findings(chip, snippets, ADVISED, ([], ["fewer wait states than LLVM's"]))
    assert found == wanted
