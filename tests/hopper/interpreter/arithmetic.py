"""The instructions in which a lane works on its own registers."""

import functools

import numpy as np

from .memory import SHARED_WINDOW
from .program import decodes
from .values import bits, halves, pair, typed, untyped


def _by_lane(function):
    return lambda *x: np.array([function(*map(int, own)) for own in zip(*x, strict=True)])


def _permute(low, high, selectors):
    both, result = low | high << 32, 0
    for place in range(4):
        selector = selectors >> 4 * place
        byte = both >> (selector & 7) * 8 & 255
        result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _insert(field, word, start, length):
    mask = (1 << length) - 1 << start
    return word & ~mask | field << start & mask


def _logic(x, y, z, table):
    rows = (row for row in range(8) if table[0] >> row & 1)
    terms = ((x if i & 4 else ~x) & (y if i & 2 else ~y) & (z if i & 1 else ~z) for i in rows)
    return functools.reduce(np.bitwise_or, terms)


_FUNCTIONS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"min": np.fmin, "max": np.fmax, "rem": np.remainder, "ex2": np.exp2},
    **{"prmt": _permute, "bfi": _insert, "lop3": _logic, "popc": np.bitwise_count},
    "mad": lambda x, y, z: x * y + z,
    "fma": lambda x, y, z: x.astype(np.float64) * y + z,
    "div": lambda x, y: x / y if x.dtype.kind == "f" else x // y,
    "shl": lambda x, count: x << count.astype(x.dtype),
    "shr": lambda x, count: x >> count.astype(x.dtype),
    "bfe": lambda x, start, length: x >> start & (1 << length) - 1,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "clz": _by_lane(lambda x: 32 - x.bit_length()),
    "brev": _by_lane(lambda x: int(f"{x:032b}"[::-1], 2)),
    "bfind": _by_lane(lambda x: 32 - x.bit_length() if x else -1),  # only as .shiftamt
}
_COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less},
    **{"le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
}


def _applying(it, function, result_kind, *kinds):
    """The last kind serves for all further operands."""
    sources = [*map(it.source, it.operands[1:])]
    typing = [*zip(sources, [*kinds, *kinds[-1:] * 3], strict=False)]

    def execute(warp, lanes):
        result = function(*(typed(source(warp), kind) for source, kind in typing))
        warp.write(it.operands[0], untyped(result, result_kind), lanes)

    return execute


def _on_bf16_pairs(it):
    name = it.parts[0]
    function = np.maximum if (name, it.parts[1]) == ("max", "NaN") else _FUNCTIONS[name]

    def of_half(*values):
        if "xorsign" not in it.parts:
            return function(*(x.astype(np.float64) for x in values))
        x, y = values
        return np.where(np.signbit(x) ^ np.signbit(y), -1, 1) * function(abs(x), abs(y))

    return lambda *words: pair(*map(of_half, *map(halves, words)))


@decodes(*_FUNCTIONS)
def _function(it):
    name, kind, function = it.parts[0], it.parts[-1], _FUNCTIONS[it.parts[0]]
    if kind == "bf16x2":
        return _applying(it, _on_bf16_pairs(it), "b32", "b32")
    if kind == "u16x2":
        function = lambda x, y, half=function: (  # noqa: E731
            half(x & 0xFFFF, y & 0xFFFF) | half(x >> 16, y >> 16) << 16
        )
    if "hi" in it.parts:
        function = _by_lane(lambda x, y: x * y >> bits(kind))
    result = f"{kind[0]}{2 * bits(kind)}" if "wide" in it.parts else kind
    return _applying(it, function, result, kind, "u32" if name in ("shl", "shr") else kind, result)


@decodes("shf.l.wrap", "shf.r.wrap")
def _funnel_shift(it):
    def shifted(low, high, count):
        return (low | high << 32) >> (32 - count % 32 if "l" in it.parts else count % 32)

    return _applying(it, lambda *words: shifted(*words) % 2**32, "u32", "u64")


@decodes("setp")
def _compare(it):
    _, how, kind = it.parts
    compare, is_unordered = _COMPARISONS[how[:2]], how.endswith("u")
    return _applying(
        it, lambda x, y: compare(x, y) | is_unordered & (np.isnan(x) | np.isnan(y)), "pred", kind
    )


@decodes("selp")
def _select(it):
    kind = it.parts[-1]
    return _applying(it, lambda x, y, first: np.where(first, x, y), kind, kind, kind, "pred")


@decodes("cvt")
def _convert(it):
    *_, to, kind = it.parts
    if to == "bf16x2":
        return _applying(it, lambda high, low: pair(low, high), "b32", kind)
    return _applying(it, lambda x: x, to, kind)


@decodes("cvta")
def _convert_address(it):
    move = np.subtract if "to" in it.parts else np.add
    return _applying(it, lambda x: move(x, SHARED_WINDOW * ("shared" in it.parts)), "u64", "u64")


@decodes("mov")
def _move(it):
    """It may take a word apart, or put one together."""
    targets, sources, width = it.names(0), it.sources(1), bits(it.parts[-1])
    each_in, each_out = width // len(sources), width // len(targets)

    def execute(warp, lanes):
        word = sum((x(warp) & 2**each_in - 1) << each_in * i for i, x in enumerate(sources))
        for index, target in enumerate(targets):
            warp.write(target, word >> each_out * index & 2**each_out - 1, lanes)

    return execute
