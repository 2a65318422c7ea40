"""Conversions between integers and floats of 16 bits or more."""

from __future__ import annotations

from functools import partial

import numpy as np

from .._machine.selection import Array
from .alu import TYPES, define
from .formats import from_bf16, to_bf16, to_f16, widened


def _to_integer(kind: str, value: Array) -> Array:
    limits = np.iinfo(TYPES[kind])
    clipped = np.clip(np.nan_to_num(value.astype(np.float64)), limits.min, limits.max)
    return clipped.astype(limits.dtype)


def _pack_f16(low: Array, high: Array, saturate: Array | None = None) -> Array:
    return to_f16(low, saturate) | to_f16(high, saturate) << 16


def _pack_toward_zero(low: Array, high: Array) -> Array:
    def truncated(value: Array) -> Array:
        nearest = value.astype(np.float16)
        return np.where(abs(nearest) > abs(value), np.nextafter(nearest, np.float16(0)), nearest)

    return _pack_f16(truncated(low), truncated(high))


def _pack_clipped(kind: str, low: Array, high: Array) -> Array:
    limits = np.iinfo(TYPES[kind])
    low, high = (np.clip(value, limits.min, limits.max) & 0xFFFF for value in (low, high))
    return low | high << 16


for real, whole in (("f32", "32"), ("f64", "32"), ("f16", "16")):
    for integer in (f"i{whole}", f"u{whole}"):
        define(f"v_cvt_{real}_{integer}", f"{real} <- {integer}", lambda a: a)
        define(f"v_cvt_{integer}_{real}", f"{integer} <- {real}", partial(_to_integer, integer))
define("v_cvt_f16_f32", "f16 <- f32", lambda a: a)
define("v_cvt_f64_f32", "f64 <- f32", lambda a: a)
define("v_cvt_f32_f16", "f32 <- f16", widened)
define("v_cvt_f32_f64", "f32 <- f64", lambda a: a)
for byte in range(4):
    define(f"v_cvt_f32_ubyte{byte}", "f32 <- u32", partial(lambda at, a: a >> at & 0xFF, 8 * byte))
define("v_cvt_flr_i32_f32", "i32 <- f32", lambda a: _to_integer("i32", np.floor(a)))
define("v_cvt_rpi_i32_f32", "i32 <- f32", lambda a: _to_integer("i32", np.floor(a + 0.5)))
define("v_cvt_f32_bf16", "f32 <- u16", from_bf16)
define("v_cvt_pk_bf16_f32", "u32 <- f32 f32", lambda low, high: to_bf16(low) | to_bf16(high) << 16)
define("v_cvt_pk_f16_f32", "u32 <- f32 f32 u32@fp16_ovfl", _pack_f16)
define("v_cvt_pkrtz_f16_f32", "u32 <- f32 f32", _pack_toward_zero)
define("v_pack_b32_f16", "u32 <- f16 f16", _pack_f16)
define("v_cvt_pk_u16_u32", "u32 <- u32 u32", partial(_pack_clipped, "u16"))
define("v_cvt_pk_i16_i32", "u32 <- i32 i32", partial(_pack_clipped, "i16"))
