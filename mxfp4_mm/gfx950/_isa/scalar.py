"""The scalar ALU."""

from __future__ import annotations

from functools import partial

import numpy as np

from .._fault import Violation
from .._machine.selection import Array
from .._machine.steps import VCC, Unit
from .._machine.waves import Waves
from . import bits
from .alu import Function, define, operation
from .decoder import Operands, Run, decodes

_LOGIC: dict[str, Function] = {
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"andn2": lambda a, b: a & ~b, "orn2": lambda a, b: a | ~b},
    **{"nand": lambda a, b: ~(a & b), "nor": lambda a, b: ~(a | b), "xnor": lambda a, b: ~(a ^ b)},
}
_INDEXED = ("SRC0", "SRC1", "SRC2", "DST")
_COMPARISONS = {name.replace("ne", "lg"): test for name, test in bits.COMPARISONS.items()}


def _flagging(opcode: str, signature: str, function: Function) -> None:
    """An instruction that sets SCC if its result is not zero."""

    def flagged(*values: Array) -> tuple[Array, Array]:
        result = function(*values)
        return result, result != 0

    define(opcode, signature.replace("<-", "u32@scc <-"), flagged)


def _overflowing(total: Array) -> tuple[Array, Array]:
    return total, total != total.astype(np.int32)


def _signed_add(a: Array, b: Array) -> tuple[Array, Array]:
    return _overflowing(a.astype(np.int64) + b)


def _shifted_add(shift: int, a: Array, b: Array) -> tuple[Array, Array]:
    return bits.add_with_carry(a.astype(np.int64) << shift, b)


def _save_exec(function: Function, mask: Array, old: Array) -> tuple[Array, Array, Array]:
    new = function(mask, old)
    return old, new, new != 0


def _bit(index: Array, value: Array) -> Array:
    return 1 << bits.amount(index, value)


def _field_mask(kind: type, width: Array, offset: Array) -> Array:
    one: Array = np.ones((1, 1), kind)
    return _bit(width, one) - 1 << bits.amount(offset, one)


define("s_add_u32", "u32 u32@scc <- u32 u32", bits.add_with_carry)
define("s_addc_u32", "u32 u32@scc <- u32 u32 u32@scc", bits.add_with_carry)
define("s_sub_u32", "u32 u32@scc <- u32 u32", bits.subtract_with_borrow)
define("s_subb_u32", "u32 u32@scc <- u32 u32 u32@scc", bits.subtract_with_borrow)
define("s_add_i32", "i32 u32@scc <- i32 i32", _signed_add)
define("s_sub_i32", "i32 u32@scc <- i32 i32", lambda a, b: _overflowing(a.astype(np.int64) - b))
define("s_addk_i32", "i32 u32@scc <- i32@0 i16", _signed_add)
define("s_mul_i32", "u32 <- u32 u32", np.multiply)
define("s_mulk_i32", "i32 <- i32@0 i16", np.multiply)
define("s_movk_i32 s_sext_i32_i16", "i32 <- i16", np.positive)
define("s_cmovk_i32", "i32 <- i16 i32@0 u32@scc", lambda new, old, scc: np.where(scc, new, old))
define("s_sext_i32_i8", "i32 <- u32", lambda a: a.astype(np.int8))
define("s_pack_ll_b32_b16", "u32 <- u32 u32", lambda a, b: a & 0xFFFF | b << 16)
define("s_pack_lh_b32_b16", "u32 <- u32 u32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000)
define("s_pack_hh_b32_b16", "u32 <- u32 u32", lambda a, b: a >> 16 | b & 0xFFFF0000)
define("s_flbit_i32", "i32 <- i32", bits.leading_signs)
define("s_flbit_i32_i64", "i32 <- i64", bits.leading_signs)
_flagging("s_abs_i32", "i32 <- i32", np.abs)
_flagging("s_absdiff_i32", "i32 <- i32 i32", lambda a, b: abs(a - b))

for shift in (1, 2, 3, 4):
    define(f"s_lshl{shift}_add_u32", "u32 u32@scc <- u32 u32", partial(_shifted_add, shift))

for t in ("i32", "u32"):
    define(f"s_mul_hi_{t}", f"{t} <- {t} {t}", bits.high_product)
    define(f"s_min_{t}", f"{t} u32@scc <- {t} {t}", lambda a, b: (np.minimum(a, b), a < b))
    define(f"s_max_{t}", f"{t} u32@scc <- {t} {t}", lambda a, b: (np.maximum(a, b), a >= b))
    for name, test in _COMPARISONS.items():
        define(f"s_cmp_{name}_{t}", f"u32@scc <- {t} {t}", test)
        define(f"s_cmpk_{name}_{t}", f"u32@scc <- {t} {t[0]}16", test)
define("s_cmp_eq_u64", "u32@scc <- u64 u64", np.equal)
define("s_cmp_lg_u64", "u32@scc <- u64 u64", np.not_equal)

for width, unsigned in ((32, np.uint32), (64, np.uint64)):
    b, u, i = f"b{width}", f"u{width}", f"i{width}"
    define(f"s_mov_{b}", f"{u} <- {u}", lambda a: a)
    define(f"s_cselect_{b}", f"{u} <- {u} {u} u32@scc", lambda a, b, scc: np.where(scc, a, b))
    define(f"s_cmov_{b}", f"{u} <- {u} {u}@0 u32@scc", lambda a, b, scc: np.where(scc, a, b))
    define(f"s_brev_{b}", f"{u} <- {u}", bits.reverse)
    define(f"s_bfm_{b}", f"{u} <- u32 u32", partial(_field_mask, unsigned))
    define(f"s_ff1_i32_{b}", f"i32 <- {u}", bits.lowest_one)
    define(f"s_ff0_i32_{b}", f"i32 <- {u}", lambda a: bits.lowest_one(~a))
    define(f"s_flbit_i32_{b}", f"i32 <- {u}", bits.leading_zeros)
    define(f"s_bitset0_{b}", f"{u} <- {u}@0 u32", lambda a, index: a & ~_bit(index, a))
    define(f"s_bitset1_{b}", f"{u} <- {u}@0 u32", lambda a, index: a | _bit(index, a))
    define(f"s_bitcmp0_{b}", f"u32@scc <- {u} u32", lambda a, index: a & _bit(index, a) == 0)
    define(f"s_bitcmp1_{b}", f"u32@scc <- {u} u32", lambda a, index: a & _bit(index, a) != 0)
    _flagging(f"s_not_{b}", f"{u} <- {u}", np.invert)
    _flagging(f"s_bcnt1_i32_{b}", f"u32 <- {u}", np.bitwise_count)
    _flagging(f"s_bcnt0_i32_{b}", f"u32 <- {u}", lambda a: np.bitwise_count(~a))
    _flagging(f"s_lshl_{b}", f"{u} <- {u} u32", lambda a, by: a << bits.amount(by, a))
    _flagging(f"s_lshr_{b}", f"{u} <- {u} u32", lambda a, by: a >> bits.amount(by, a))
    _flagging(f"s_ashr_{i}", f"{i} <- {i} u32", lambda a, by: a >> bits.amount(by, a))
    for t in (u, i):
        _flagging(f"s_bfe_{t}", f"{t} <- {t} u32", lambda a, f: bits.extract(a, f, f >> 16 & 127))
    for name, function in _LOGIC.items():
        _flagging(f"s_{name}_{b}", f"{u} <- {u} {u}", function)

for name, function in (
    _LOGIC | {"andn1": lambda a, b: ~a & b, "orn1": lambda a, b: ~a | b}
).items():
    signature = "u64 u64@exec u32@scc <- u64 u64@exec"
    define(f"s_{name}_saveexec_b64", signature, partial(_save_exec, function))


@decodes(Unit.SCALAR, "s_set_gpr_idx_on")
def _start_indexing(op: Operands) -> Run:
    op.texts = op.texts[:1]  # the program reads the mode, which holds until s_set_gpr_idx_off
    mode = op.step.instruction.operands[1]
    shifted = sum(1 << bit for bit, role in enumerate(_INDEXED) if role in mode)
    return operation(
        op, "u32@m0 <- u32 u32@m0", lambda index, m0: m0 & 0xFFFF0F00 | shifted << 12 | index & 0xFF
    )


define("s_set_gpr_idx_idx", "u32@m0 <- u32 u32@m0", lambda index, m0: m0 >> 8 << 8 | index & 0xFF)


@decodes(Unit.SCALAR, *(f"s_movrel{side}_b{width}" for side in "sd" for width in (32, 64)))
def _move_relative(op: Operands) -> Run:
    """M0 is added to the number of the source or of the destination."""
    opcode, (target, text) = op.step.instruction.opcode, op.expect(2)
    count, shifts_source = int(opcode[-2:]) // 32, "movrels" in opcode
    read, write, offset = op.dwords(text, count), op.target(target, count), op.dword("m0")
    first, _ = op.locate(text if shifts_source else target) or (VCC, 0)
    op.step.addresses_by_m0 = True

    def run(waves: Waves) -> None:
        registers = first + offset(waves)[:, 0].astype(np.int64) + np.arange(count)[:, None]
        if (wrong := registers[-1] >= VCC).any():
            why = "the indexed register is no SGPR"
            raise Violation("out of bounds", why, int(wrong.argmax()))
        if shifts_source:
            write(waves, waves.scalar[registers, waves.indices])
        else:
            waves.scalar[registers, waves.indices] = read(waves)[:count]

    return run
