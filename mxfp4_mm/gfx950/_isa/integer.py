"""The vector ALU's integer and bitwise instructions."""

from __future__ import annotations

from functools import partial

import numpy as np

from .._machine.selection import LANE, Array
from .._machine.steps import Unit
from . import bits
from .alu import Function, define, define_dot, operation
from .decoder import Operands, Run, decodes

_LANES_BELOW = (np.uint64(1) << LANE.astype(np.uint64)) - np.uint64(1)
_BELOW_LOW, _BELOW_HIGH = _LANES_BELOW.astype(np.uint32), (_LANES_BELOW >> 32).astype(np.uint32)


def comparison(name: str, kind: str, test: Function, second: str = "") -> None:
    sources = f"{kind} {second or kind}"
    define(f"v_cmp_{name}_{kind}", f"mask <- {sources}", test)
    define(f"v_cmpx_{name}_{kind}", f"mask mask@exec <- {sources}", lambda a, b: (test(a, b),) * 2)


def _low24(value: Array) -> Array:
    return value << 8 >> 8


def _median(a: Array, b: Array, c: Array) -> Array:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def _funnel(high: Array, low: Array, shift: Array) -> Array:
    return (high.astype(np.uint64) << 32 | low) >> shift


def _wide_multiply_add(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    product = a.astype(c.dtype) * b
    total = product + c
    if c.dtype.kind == "u":
        return total, total < c
    return total, np.where((product < 0) == (c < 0), c < 0, total < 0)  # the sum's 65th bit


def _permute(high: Array, low: Array, selectors: Array) -> Array:
    if selectors.size > 1 and (selectors == selectors.flat[0]).all():
        selectors = selectors[:1, :1]  # as it nearly always is, and much less work
    both = high.astype(np.uint64) << 32 | low
    result = np.zeros((1, 1), np.uint32)
    for shift in (0, 8, 16, 24):
        selector = selectors >> shift & 0xFF
        byte = (both >> (selector & 7) * 8).astype(np.uint32) & 0xFF
        if (selector > 7).any():
            sign = (both >> (selector & 3) * 16 + 15).astype(np.uint32) & 1
            filled = np.where(selector < 12, sign, selector > 12)
            byte = np.where(selector > 7, filled * 0xFF, byte)
        result = result | byte << shift
    return result


def _truth_table(table: int, a: Array, b: Array, c: Array) -> Array:
    result = np.zeros((1, 1), a.dtype)
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (
                c if row & 1 else ~c
            )
    return result


@decodes(Unit.VECTOR, "v_bitop3_b32", "v_bitop3_b16")
def _bitop3(op: Operands) -> Run:
    t = f"u{op.step.instruction.opcode[-2:]}"
    return operation(op, f"{t} <- {t} {t} {t}", partial(_truth_table, op.number("bitop3")))


def _dot(width: int, a: Array, b: Array, total: Array) -> Array:
    def items(value: Array) -> list[Array]:
        return [value << 32 - width - at >> 32 - width for at in range(0, 32, width)]

    return sum((x * y for x, y in zip(items(a), items(b), strict=True)), total)


def _differences(width: int, a: Array, b: Array, total: Array) -> Array:
    items = [[it >> at & (1 << width) - 1 for it in (a, b)] for at in range(0, 32, width)]
    return sum((np.maximum(x, y) - np.minimum(x, y) for x, y in items), total)


def _pack_shifted(low: int, high: int, a: Array, b: Array, by: Array) -> Array:
    a, b = (np.clip(value >> (by & 31), low, high) & 0xFF for value in (a, b))
    return a | b << 8


_TWO, _THREE = "u32 <- u32 u32", "u32 <- u32 u32 u32"

moves = "v_mov_b32 v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32"
define(f"{moves} v_accvgpr_read v_accvgpr_write", "u32 <- u32", lambda a: a)
define("v_mov_b64", "u64 <- u64", lambda a: a)
define("v_swap_b32", "u32 u32 <- u32@0 u32@1", lambda a, b: (b, a))
define("v_cndmask_b32", "u32 <- u32 u32 mask", lambda a, b, choice: a + (b - a) * choice)

define("v_not_b32", "u32 <- u32", np.invert)
define("v_and_b32", _TWO, np.bitwise_and)
define("v_or_b32", _TWO, np.bitwise_or)
define("v_xor_b32", _TWO, np.bitwise_xor)
define("v_xnor_b32", _TWO, lambda a, b: ~(a ^ b))
define("v_or3_b32", _THREE, lambda a, b, c: a | b | c)
define("v_and_or_b32", _THREE, lambda a, b, c: a & b | c)
define("v_lshl_or_b32", _THREE, lambda a, by, c: a << (by & 31) | c)
define("v_bfi_b32", _THREE, lambda mask, a, b: mask & a | ~mask & b)
define("v_bfm_b32", _TWO, lambda width, at: (1 << (width & 31)) - 1 << (at & 31))
define("v_alignbit_b32", _THREE, lambda a, b, by: _funnel(a, b, by & 31))
define("v_alignbyte_b32", _THREE, lambda a, b, by: _funnel(a, b, (by & 3) * 8))
define("v_perm_b32", _THREE, _permute)
define("v_bfrev_b32", "u32 <- u32", bits.reverse)
define("v_ffbl_b32", "i32 <- u32", bits.lowest_one)
define("v_ffbh_u32", "i32 <- u32", bits.leading_zeros)
define("v_ffbh_i32", "i32 <- i32", bits.leading_signs)
define("v_bcnt_u32_b32", _TWO, lambda a, b: np.bitwise_count(a) + b)
define("v_mbcnt_lo_u32_b32", _TWO, lambda a, b: np.bitwise_count(a & _BELOW_LOW) + b)
define("v_mbcnt_hi_u32_b32", _TWO, lambda a, b: np.bitwise_count(a & _BELOW_HIGH) + b)

define("v_add3_u32", _THREE, lambda a, b, c: a + b + c)
define("v_xad_u32", _THREE, lambda a, b, c: (a ^ b) + c)
define("v_lshl_add_u32", _THREE, lambda a, by, c: (a << (by & 31)) + c)
define("v_add_lshl_u32", _THREE, lambda a, b, by: a + b << (by & 31))
define("v_lshl_add_u64", "u64 <- u64 u32 u64", lambda a, by, c: (a << (by & 7) * (by & 7 < 5)) + c)
for width in (8, 16, 32):
    define(f"v_sad_u{width}", _THREE, partial(_differences, width))
define("v_sat_pk_u8_i16", "u16 <- i32", lambda a: _pack_shifted(0, 255, a << 16, a, np.full(1, 16)))
define("v_mul_lo_u32", _TWO, np.multiply)
define("v_mul_lo_u16", "u16 <- u16 u16", np.multiply)
define("v_mad_u64_u32", "u64 mask <- u32 u32 u64", _wide_multiply_add)
define("v_mad_i64_i32", "i64 mask <- i32 i32 i64", _wide_multiply_add)
define("v_ashr_pk_i8_i32", "u16 <- i32 i32 i32", partial(_pack_shifted, -128, 127))
define("v_ashr_pk_u8_i32", "u16 <- i32 i32 i32", partial(_pack_shifted, 0, 255))

carrying: dict[str, Function] = {
    "add": bits.add_with_carry,
    "sub": bits.subtract_with_borrow,
    "subrev": lambda a, b, borrow=0: bits.subtract_with_borrow(b, a, borrow),
}
for (name, function), chained in zip(carrying.items(), ("addc", "subb", "subbrev"), strict=True):
    define(f"v_{name}_co_u32", "u32 mask <- u32 u32", function)
    define(f"v_{chained}_co_u32", "u32 mask <- u32 u32 mask", function)

for width in (16, 32, 64):
    u, i = f"u{width}", f"i{width}"
    count = "u16" if width == 16 else "u32"
    define(f"v_lshlrev_b{width}", f"{u} <- {count} {u}", lambda by, a: a << bits.amount(by, a))
    define(f"v_lshrrev_b{width}", f"{u} <- {count} {u}", lambda by, a: a >> bits.amount(by, a))
    define(f"v_ashrrev_{i}", f"{i} <- {count} {i}", lambda by, a: a >> bits.amount(by, a))
    for name, test in bits.COMPARISONS.items():
        comparison(name, u, test)
        comparison(name, i, test)

for t in ("u16", "i16", "u32", "i32"):
    two, three = f"{t} <- {t} {t}", f"{t} <- {t} {t} {t}"
    define(f"v_add_{t}", two, np.add, saturates=True)
    define(f"v_sub_{t}", two, np.subtract, saturates=True)
    define(f"v_min_{t}", two, np.minimum)
    define(f"v_max_{t}", two, np.maximum)
    define(f"v_min3_{t}", three, lambda a, b, c: np.minimum(np.minimum(a, b), c))
    define(f"v_max3_{t}", three, lambda a, b, c: np.maximum(np.maximum(a, b), c))
    define(f"v_med3_{t}", three, _median)
    if t[0] == "u":
        define(f"v_subrev_{t}", two, lambda a, b: b - a, saturates=True)

for sign in "ui":
    t, half = f"{sign}32", f"{sign}16"
    two, three = f"{t} <- {t} {t}", f"{t} <- {t} {t} {t}"
    define(f"v_bfe_{t}", f"{t} <- {t} u32 u32", lambda a, at, n: bits.extract(a, at, n & 31))
    define(f"v_mul_hi_{t}", two, bits.high_product)
    define(f"v_mul_{t}_{sign}24", two, lambda a, b: _low24(a) * _low24(b))
    define(f"v_mul_hi_{t}_{sign}24", two, lambda a, b: bits.high_product(_low24(a), _low24(b)))
    define(f"v_mad_{t}_{sign}24", three, lambda a, b, c: _low24(a) * _low24(b) + c)
    define(
        f"v_mad_{t}_{half}", f"{t} <- {half} {half} {t}", lambda a, b, c: a.astype(c.dtype) * b + c
    )
    halves = f"{half} {half} {half}"
    define(f"v_mad_{half}", f"{half} <- {halves}", lambda a, b, c: a * b + c, saturates=True)
    define(f"v_mad_legacy_{half}", f"u32 <- {halves}", lambda a, b, c: (a * b + c).view(np.uint16))
    for width in (4, 8, 16):
        define_dot(f"v_dot{32 // width}_{t}_{sign}{width}", three, partial(_dot, width))

for width in (4, 8, 16):
    define_dot(f"v_dot{32 // width}c_i32_i{width}", "i32 <- i32 i32 i32@0", partial(_dot, width))
