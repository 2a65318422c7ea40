"""The vector ALU's floating-point arithmetic. Rounding is always to nearest-even."""

from __future__ import annotations

from functools import cache, partial, reduce

import numpy as np

from .._machine.selection import Array
from .alu import Function, define, define_dot, flush_denormals, widening
from .formats import values_in, widened
from .integer import comparison

# The gap in exponents that a division takes unscaled, and the power of two by which it scales.
_DIVISION = {4: (96, 64), 8: (768, 128)}


def _bits(value: Array) -> Array:
    return value.view(f"u{value.itemsize}")


def _is_signalling(value: Array) -> Array:
    return np.isnan(value) & (_bits(value) >> np.finfo(value.dtype).nmant - 1 & 1 == 0)


def _except_where(rare: Array, usual: Array, function: Function, *values: Array) -> Array:
    """The usual result, but `function` of the values in the rare lanes that need more care."""
    if not rare.any():
        return usual
    rare, usual, *spread = np.broadcast_arrays(rare, usual, *values)
    lanes, result = np.flatnonzero(rare), usual.copy()
    result.put(lanes, function(*[value.take(lanes) for value in spread]))
    return result


def single_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """Rounding to float64 first does no harm, unless that lands halfway between two float32."""
    total = widened(a).astype(np.float64) * widened(b).astype(np.float64)
    total = total + widened(c).astype(np.float64)
    result = total.astype(np.float32)
    is_halfway = _bits(total).astype(np.uint32) << 3 == 1 << 31
    if (is_denormal := abs(result) <= np.finfo(np.float32).tiny).any():
        is_halfway |= is_denormal & (total != 0)  # its halfway points lie elsewhere
    return _except_where(is_halfway, result, odd_multiply_add, a, b, c)


def odd_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """In float64, rounded to odd, so that rounding it to float32 or float16 rounds only once."""
    a, b, c = (widened(it).astype(np.float64) for it in (a, b, c))
    total, error = _exact_sum(a * b, c)
    is_inexact = abs(error) > 0
    toward_zero = _bits(total) - (is_inexact & (np.signbit(error) != np.signbit(total)))
    return (toward_zero | is_inexact).view(np.float64)


def double_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """The same for float64, in x86's long double, which is very slow on NaN and infinity."""
    a, b, c = np.broadcast_arrays(a, b, c)
    factors_are_finite = np.isfinite(a) & np.isfinite(b)
    total = np.where(factors_are_finite, c, a * b + c).astype(np.longdouble)
    finite = factors_are_finite & np.isfinite(c)
    total[finite] = _finite_multiply_add(a[finite], b[finite], c[finite])
    return total


def _finite_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """Halves of the factors multiply exactly in 64 bits."""
    a_high, b_high = ((_bits(x) >> 27 << 27).view(np.float64).astype(np.longdouble) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    product = a.astype(np.longdouble) * b
    lost = (a_high * b_high - product) + (a_high * b_low + a_low * b_high) + a_low * b_low
    rough, error = _exact_sum(product, c)
    total, error = _exact_sum(rough, error + lost)
    nudge = (error != 0) & (np.ldexp(np.frexp(total)[0], 64) % 2 == 0)
    total = np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)
    return np.where(total == rough, rough, total)  # which keeps the sign of a zero


def _exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    rounded = total - a
    return total, (a - (total - rounded)) + (b - rounded)


MULTIPLY_ADDS = {"f16": odd_multiply_add, "f32": single_multiply_add}


def _extreme(larger: bool, keeps_nan: bool, a: Array, b: Array) -> Array:
    result = np.maximum(a, b) if larger else np.minimum(a, b)
    if not result.all():  # +0 counts as larger than -0
        merged = _bits(a) & _bits(b) if larger else _bits(a) | _bits(b)
        result = np.where(a == b, merged.view(a.dtype), result)
    if (nan := np.isnan(result)).any():
        other = np.where(np.isnan(a), b, a)
        stays_nan = keeps_nan | _is_signalling(a) | _is_signalling(b)
        result = np.where(nan, np.where(stays_nan, np.nan, other), result)
    return result


maximum, minimum = partial(_extreme, True, False), partial(_extreme, False, False)
nan_maximum, nan_minimum = partial(_extreme, True, True), partial(_extreme, False, True)


def of_three(function: Function) -> Function:
    return lambda *values: reduce(function, values)


def _median(a: Array, b: Array, c: Array) -> Array:
    low = minimum(a, b)
    ordered = maximum(low, minimum(maximum(a, b), c))
    return np.where(np.isnan(a) | np.isnan(b) | np.isnan(c), minimum(low, c), ordered)


def _classify(value: Array, wanted: Array) -> Array:
    size = abs(value)
    # Zero, denormal, normal and infinite are classes 6 to 9, and 5 to 2 when negative.
    rank = (size > 0).astype(np.uint32) + (size >= np.finfo(value.dtype).tiny) + np.isinf(size)
    number = np.where(np.signbit(value), 5 - rank, 6 + rank)
    return wanted >> np.where(np.isnan(value), ~_is_signalling(value), number) & 1 == 1


def _approximated(function: Function, value: Array) -> Array:
    """The chip is within 1 ULP of this, and takes float32 denormals for zero."""
    if value.dtype != np.float32:
        return function(value.astype(np.float64))
    return flush_denormals(function(flush_denormals(value).astype(np.float64)).astype(np.float32))


def _exponent(value: Array) -> Array:
    limits = np.finfo(value.dtype)
    return (_bits(value) >> limits.nmant & (1 << limits.nexp) - 1).astype(np.int32)


def _divide_scale(value: Array, bottom: Array, top: Array) -> tuple[Array, Array]:
    """Moves a division's operands away from denormals, and says if the quotient moved too."""
    rare = ~(_is_moderate(bottom) & _is_moderate(top))
    if not rare.any():
        return value, rare
    rare, scaled, bottom, top = np.broadcast_arrays(rare, value, bottom, top)
    scaled, moved = scaled.copy(), np.zeros(rare.shape, bool)
    scaled[rare], moved[rare] = _divide_scale_rare(scaled[rare], bottom[rare], top[rare])
    return scaled, moved


def _is_moderate(value: Array) -> Array:
    size = abs(value)
    return (size > 2.0**-47) & (size < 2.0**47)


def _divide_scale_rare(value: Array, bottom: Array, top: Array) -> tuple[Array, Array]:
    limits, (gap, power) = np.finfo(value.dtype), _DIVISION[value.itemsize]
    up, down = np.ldexp(value, power), np.ldexp(value, -power)
    wider = np.longdouble if value.itemsize == 8 else np.float64
    tiny_reciprocal = abs(bottom) > 1 / limits.tiny
    tiny_quotient = abs(top.astype(wider) / bottom) < limits.tiny
    cases = [
        ((top == 0) | (bottom == 0), value * np.nan, False),
        (_exponent(top) - _exponent(bottom) >= gap, np.where(value == bottom, up, value), True),
        (abs(bottom) < limits.tiny, up, False),
        (tiny_reciprocal & tiny_quotient, np.where(value == bottom, down, value), True),
        (tiny_reciprocal, down, False),
        (tiny_quotient, np.where(value == top, up, value), True),
        (_exponent(top) <= limits.nmant + (value.itemsize == 8), up, False),
    ]
    conditions, values, moved = zip(*cases, strict=True)
    return np.select(conditions, values, value), np.select(conditions, moved, False)


def _divide_finish(a: Array, b: Array, c: Array, moved: Array) -> Array:
    is_double, power = c.itemsize == 8, _DIVISION[c.itemsize][1]

    def moved_back(a: Array, b: Array, c: Array) -> Array:
        # The guide's pseudocode has 2**32 here, which would not undo v_div_scale_f32.
        total = (double_multiply_add if is_double else odd_multiply_add)(a, b, c)
        return np.ldexp(total, np.where(abs(c) >= 2, power, -power))

    usual = (double_multiply_add if is_double else single_multiply_add)(a, b, c)
    return _except_where(moved, usual, moved_back, a, b, c)


def _divide_fixup(quotient: Array, bottom: Array, top: Array) -> Array:
    exact = top / bottom
    is_special = ~np.isfinite(exact) | (exact == 0)
    # An overflow of float16 stays finite in float32, for the sake of FP16_OVFL.
    usual = widened(np.copysign(quotient, exact))
    return _except_where(is_special, usual, widening(np.divide), top, bottom)


@cache
def _two_over_pi() -> int:
    """Its first 1,201 bits, by Machin's formula."""
    one = 1 << 1280

    def arctangent(inverse: int) -> int:
        return sum((-1) ** n * (one // inverse ** (2 * n + 1) // (2 * n + 1)) for n in range(300))

    return (one << 1202) // (16 * arctangent(5) - 4 * arctangent(239))


@cache
def _segments_of_two_over_pi() -> Array:
    """The 53 bits that follow each bit."""
    shifts = range(31 * 53 + 2048 - 1077)
    return np.array([(_two_over_pi() << it >> 1201 - 53) % 2**53 for it in shifts], np.float64)


def _reduction_factor(value: Array, segment: Array) -> Array:
    """A part of 2/pi, less the bits that would only add whole turns to this value."""
    exponent = _exponent(value)
    shift = 53 * (segment & 31) + np.maximum(exponent - 1077, 0)
    return np.ldexp(_segments_of_two_over_pi()[shift], 128 * (exponent >= 1968) - 53 - shift)


def _dot2(kind: str, a: Array, b: Array, total: Array) -> Array:
    pairs = zip(values_in(kind, a[None]), values_in(kind, b[None]), strict=True)
    return sum((x.astype(np.float64) * y for x, y in pairs), total)


_TESTS: dict[str, Function] = {
    **{"lt": np.less, "eq": np.equal, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "lg": lambda a, b: (a < b) | (a > b)},
    "o": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
}
_TRANSCENDENTAL: dict[str, Function] = {
    **{"rcp": np.reciprocal, "sqrt": np.sqrt, "rsq": lambda a: 1 / np.sqrt(a)},
    **{"exp": np.exp2, "log": np.log2},
    **{"sin": lambda a: np.sin(2 * np.pi * a), "cos": lambda a: np.cos(2 * np.pi * a)},
}
TRANSCENDENTAL = tuple(f"v_{name}_" for name in _TRANSCENDENTAL)


def _fraction(value: Array) -> Array:
    return np.minimum(value - np.floor(value), 1 - np.finfo(value.dtype).epsneg)


def _scale_by_power(value: Array, power: Array) -> Array:
    if value.dtype == np.float16:  # an overflow stays finite, for the sake of FP16_OVFL
        return np.ldexp(widened(value), power.clip(-64, 64))
    return np.ldexp(value, power)


def _negated(test: Function, a: Array, b: Array) -> Array:
    return ~test(a, b)


for t in ("f16", "f32", "f64"):
    one, two = f"{t} <- {t}", f"{t} <- {t} {t}"
    count = "i16" if t == "f16" else "i32"
    define(f"v_add_{t}", two, widening(np.add))
    define(f"v_mul_{t}", two, widening(np.multiply))
    define(f"v_max_{t}", two, maximum)
    define(f"v_min_{t}", two, minimum)
    define(f"v_floor_{t}", one, np.floor)
    define(f"v_ceil_{t}", one, np.ceil)
    define(f"v_trunc_{t}", one, np.trunc)
    define(f"v_rndne_{t}", one, np.rint)
    define(f"v_fract_{t}", one, _fraction)
    define(f"v_ldexp_{t}", f"{t} <- {t} {count}", _scale_by_power)
    define(f"v_frexp_mant_{t}", one, lambda a: np.frexp(a)[0])
    define(f"v_frexp_exp_{count}_{t}", f"{count} <- {t}", lambda a: np.frexp(a)[1] * np.isfinite(a))
    comparison("class", t, _classify, "u32")
    for name, test in _TESTS.items():
        comparison(name, t, test)
        comparison("u" if name == "o" else f"n{name}", t, partial(_negated, test))

for t in ("f16", "f32"):
    two, three = f"{t} <- {t} {t}", f"{t} <- {t} {t} {t}"
    define(f"v_sub_{t}", two, widening(np.subtract))
    define(f"v_subrev_{t}", two, widening(lambda a, b: b - a))
    define(f"v_fma_{t}", three, MULTIPLY_ADDS[t])
    define(f"v_max3_{t}", three, of_three(maximum))
    define(f"v_min3_{t}", three, of_three(minimum))
    define(f"v_med3_{t}", three, _median)
    define(f"v_div_fixup_{t}", three, _divide_fixup)
    for name, function in _TRANSCENDENTAL.items():
        define(f"v_{name}_{t}", f"{t} <- {t}", partial(_approximated, function))

define("v_rcp_iflag_f32", "f32 <- f32", partial(_approximated, np.reciprocal))
define("v_fmaak_f32 v_fmamk_f32", "f32 <- f32 f32 f32", single_multiply_add)
define("v_fmac_f32", "f32 <- f32 f32 f32@0", single_multiply_add)
define("v_mul_legacy_f32", "f32 <- f32 f32", lambda a, b: np.where((a == 0) | (b == 0), 0, a * b))
define("v_maximum3_f32", "f32 <- f32 f32 f32", of_three(nan_maximum))
define("v_minimum3_f32", "f32 <- f32 f32 f32", of_three(nan_minimum))

define("v_fma_f64", "f64 <- f64 f64 f64", double_multiply_add)
define("v_fmac_f64", "f64 <- f64 f64 f64@0", double_multiply_add)
define("v_trig_preop_f64", "f64 <- f64 i32", _reduction_factor)
define("v_div_fixup_f64", "f64 <- f64 f64 f64", _divide_fixup)
for name in ("rcp", "sqrt", "rsq"):
    define(f"v_{name}_f64", "f64 <- f64", _TRANSCENDENTAL[name])

for t in ("f32", "f64"):
    define(f"v_div_scale_{t}", f"{t} mask <- {t} {t} {t}", _divide_scale)
    define(f"v_div_fmas_{t}", f"{t} <- {t} {t} {t} mask@vcc", _divide_finish)

for t in ("f16", "bf16"):
    define_dot(f"v_dot2_f32_{t}", "f32 <- u32 u32 f32", partial(_dot2, t))
    define_dot(f"v_dot2c_f32_{t}", "f32 <- u32 u32 f32@0", partial(_dot2, t))
