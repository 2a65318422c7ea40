// What stands around each piece of assembly that `Snippets`, in conftest.py, runs.
.macro begin name
  .text
  .globl \name
  .p2align 8
  .type \name, @function
\name:
  s_load_dwordx4 s[4:7], s[0:1], 0 // the registers' contents, and the buffer
  s_load_dword s3, s[0:1], 16 // the workgroup's threads, or 0 to move no register
  v_lshlrev_b32 v1, 4, v0
  v_and_b32 v1, 1023, v1
  .irp pair, 4, 6
    v_mov_b64 v[\pair:\pair + 1], 0
  .endr
  ds_write_b128 v1, v[4:7]
  s_waitcnt lgkmcnt(0)
  s_mov_b64 s[8:9], s[6:7]
  s_mov_b32 s10, 1024
  s_mov_b32 s11, 0x20000
  v_mad_u64_u32 v[2:3], vcc, v1, 1, s[6:7]
  .irp pair, 40, 42, 44, 46
    s_mov_b64 s[\pair:\pair + 1], 0
  .endr
  s_mov_b32 m0, 0
  s_cmp_eq_u32 s3, 0
  s_cbranch_scc1 .Lloaded\name
  s_mul_i32 s12, s2, s3
  v_add_u32 v4, s12, v0
  v_mul_u32_u24 v4, 4 * 96, v4
  .irp quad, 32, 36, 40, 44, 48, 52, 56, 60, 64, 68, 72, 76, 80, 84, 88, 92
    global_load_dwordx4 v[\quad:\quad + 3], v4, s[4:5] offset:4 * \quad
  .endr
.Lloaded\name:
  s_waitcnt vmcnt(0)
  s_nop 7
.endm

.macro finish name
  s_nop 15
  s_nop 7
  s_waitcnt vmcnt(0) lgkmcnt(0)
  s_cmp_eq_u32 s3, 0
  s_cbranch_scc1 .Lstored\name
  .irp quad, 32, 36, 40, 44, 48, 52, 56, 60, 64, 68, 72, 76, 80, 84, 88, 92
    global_store_dwordx4 v4, v[\quad:\quad + 3], s[4:5] offset:4 * \quad
  .endr
.Lstored\name:
  s_endpgm
  .rodata
  .p2align 6
  .amdhsa_kernel \name
    .amdhsa_user_sgpr_kernarg_segment_ptr 1
    .amdhsa_group_segment_fixed_size 1024
    .amdhsa_next_free_sgpr 48
    .amdhsa_next_free_vgpr 96
    .amdhsa_accum_offset 96
    DIRECTIVES
  .end_amdhsa_kernel
.endm
