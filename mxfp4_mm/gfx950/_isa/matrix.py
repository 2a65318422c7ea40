"""The matrix unit. Products are summed in float64 and rounded once, with the accumulator.

The 64 lanes form groups as long as the matrix has rows. Lane L holds row L % rows of A, and that
column of B, and its group says which stretch of k.
"""

from __future__ import annotations

from functools import partial
from itertools import product

import numpy as np

from .._fault import unsupported
from .._hardware import LANES
from .._machine.selection import LANE, Array
from .._machine.steps import VECTOR, Unit
from .._machine.waves import Waves
from .alu import flushed, then
from .decoder import Decoder, Operands, Reader, Run, decodes
from .dense import Factor, dense_product
from .floating import double_multiply_add
from .formats import MINIFLOATS, WIDTHS, saturated, split_fields, values_in, words_of

_FORMAT_CODES = dict(enumerate(("fp8", "bf8", "fp6", "bf6", "fp4")))
# The lanes from which B is read, by `blgp`.
_B_LANES = (
    LANE,
    LANE % 32,
    LANE % 32 + 32,
    (LANE + 16) % 64,
    *(LANE % 16 + 16 * n for n in range(4)),
)


def _factor(op: Operands, index: int, kind: str, items: int) -> Reader:
    """The registers of A or B, in which each lane has this many items."""
    read = _vector_registers(op, op.texts[1 + index], items * WIDTHS[kind] // 32)
    if kind == "f32" and op.context.flushes:
        return lambda waves: flushed(waves, read(waves).view(np.float32)).view(np.uint32)
    return read


def _vector_registers(op: Operands, text: str, count: int) -> Reader:
    if not op.registers(text) >> VECTOR:
        raise unsupported(f"{text} where vector registers belong")
    return op.dwords(text, count)


def _scale_bytes(op: Operands, text: str, index: int) -> Reader:
    read = op.dword(text)
    byte = op.flags("op_sel")[index] + 2 * op.flags("op_sel_hi")[index]
    shift = 8 * byte if op.registers(text) >> VECTOR else 23  # anything else is read as a float
    return lambda waves: np.ascontiguousarray(waves.spread(read(waves) >> shift & 0xFF))[None]


def _addend(op: Operands, text: str, count: int, passes: int, size: int = 4) -> Reader:
    """An item has `size` bytes. All that the instruction has read so far counts as a factor."""
    op.step.passes, op.step.factors = passes, op.step.reads
    op.step.accumulator = op.registers(text)
    if op.step.accumulator:
        return _vector_registers(op, text, count)
    words = np.array([op.constant(text, size)], f"u{size}").view(np.uint32)
    constant = words.repeat(LANES).reshape(-1, 1, LANES)
    return lambda waves: constant


def _dense(
    op: Operands, kinds: tuple[str, ...], size: int, items: int, passes: int, scales: list[str]
) -> Run:
    count = size * size // LANES
    codes = [_factor(op, index, kind, items) for index, kind in enumerate(kinds)]
    read_scales = [_scale_bytes(op, text, index) for index, text in enumerate(scales)]
    # Where a lane has eight registers, its first four lie in the first half of k.
    halves = [2 if items * WIDTHS[kind] == 256 else 1 for kind in kinds]
    addend, saturates = _addend(op, op.texts[3], count, passes), op.dword("fp16_ovfl")
    write, in_place = op.target(op.texts[0], count, True), op.in_place(op.texts[0], count)

    def run(waves: Waves) -> None:
        factors = [
            Factor(kind, codes[i](waves), halves[i], read_scales[i](waves) if scales else None)
            for i, kind in enumerate(kinds)
        ]
        dense_product(size, factors, addend(waves), result := in_place(waves), saturates(waves))
        write(waves, result)

    return run


def _plain(kinds: tuple[str, str], size: int, items: int, passes: int, op: Operands) -> Run:
    op.expect(4)
    return _dense(op, kinds, size, items, passes, [])


def _scaled(size: int, has_scales: bool, op: Operands) -> Run:
    codes = op.number("cbsz"), op.number("blgp")
    if max(codes) not in _FORMAT_CODES:
        raise unsupported(f"the matrix format {max(codes)}")
    kinds = tuple(_FORMAT_CODES[code] for code in codes)
    passes = size // 4 * (2 if any(WIDTHS[kind] == 8 for kind in kinds) else 1)
    return _dense(op, kinds, size, 32, passes, op.expect(6 if has_scales else 4)[4:])


def _accumulating(
    op: Operands, products: Reader, addend: str, size: int, count: int, passes: int
) -> Run:
    """`products` gives [waves, rows, columns], with any blocks one below the other."""
    dtype = np.int32 if "_i32_" in op.step.instruction.opcode else np.float32
    read, saturates = _addend(op, addend, count, passes), op.dword("fp16_ovfl")
    write = op.target(op.texts[0], count, every_lane=True)

    def run(waves: Waves) -> None:
        # A lane holds one column, in runs of four rows; the groups take turns at the runs.
        runs = products(waves).reshape(-1, count // 4, LANES // size, 4, size)
        total = runs.transpose(1, 3, 0, 2, 4).reshape(count, -1, LANES) + read(waves).view(dtype)
        total = saturated(total, dtype, saturates(waves))
        whole = total.astype(np.int64) if dtype is np.int32 else total
        write(waves, whole.astype(dtype).view(np.uint32))

    return run


def _by_k(items: Array, rows: int, halves: int = 1) -> Array:
    """[items, waves, lanes] as [waves, k, rows]. A lane may have a stretch in each half of k."""
    count, waves, _ = items.shape
    parts = items.reshape(halves, count // halves, waves, LANES // rows, rows)
    return parts.transpose(2, 0, 3, 1, 4).reshape(waves, -1, rows)


def _sparse(kinds: tuple[str, str], size: int, items: int, op: Operands) -> Run:
    """Of every four along k, A has two items, and two bits for each say where it stands."""
    read_places = _vector_registers(op, op.expect(4)[3], 1)
    read_a, read_b = _factor(op, 0, kinds[0], items), _factor(op, 1, kinds[1], 2 * items)
    chosen = op.number("abid") % (16 // items) * (op.number("cbsz") % 4 == 0)
    fours = 4 * (np.arange(LANES // size * items) // 2)

    def products(waves: Waves) -> Array:
        a = _by_k(values_in(kinds[0], read_a(waves)).astype(np.float64), size)
        b = _by_k(values_in(kinds[1], codes := read_b(waves)), size, len(codes) // 4)
        places = _by_k(split_fields(read_places(waves) >> 2 * items * chosen, 2, items), size)
        # Only the rows of B that A names are read, so an infinity in another does no harm.
        wave, total = np.arange(len(a))[:, None], np.zeros((len(a), size, size))
        for index, first in enumerate(fours):
            total += a[:, index, :, None] * b[wave, first + places[:, index]]
        return total

    return _accumulating(op, products, op.texts[0], size, size * size // LANES, size // 4)


def _blocks(kind: str, size: int, k: int, op: Operands) -> Run:
    """Several small products at once. Each lane holds one row of A and one column of B."""
    addend, span = op.expect(4)[3], LANES >> op.number("cbsz")
    lanes = LANE % span + span * op.number("abid"), _B_LANES[op.number("blgp")]
    readers = [_factor(op, index, kind, k) for index in range(2)]

    def products(waves: Waves) -> Array:
        a, b = (
            values_in(kind, read(waves).take(own, axis=2)).astype(np.float64).reshape(k, -1, size)
            for read, own in zip(readers, lanes, strict=True)
        )
        return a.transpose(1, 2, 0) @ b.transpose(1, 0, 2)

    return _accumulating(op, products, addend, size, size, size // 2)


def _double(size: int, op: Operands) -> Run:
    """A chain of four fused multiply-adds. Sixteen lanes hold one k, or one row of each block."""
    target, *_, addend = op.expect(4)
    count = size // 4
    read_a, read_b = (_factor(op, index, "f64", 1) for index in range(2))
    read_c = _addend(op, addend, 2 * count, passes=size, size=8)
    write = op.target(target, 2 * count, every_lane=True)
    op.modifier("cbsz"), op.modifier("abid")
    negated = np.array(op.flags("neg")[:3]) | op.number("blgp") >> np.arange(3) & 1
    readers = [
        then(read, partial(lambda sign, words: sign * values_in("f64", words), 1.0 - 2 * negate))
        for read, negate in zip((read_a, read_b, read_c), negated, strict=True)
    ]
    rows = 4 * np.arange(count)[:, None] + LANE // 16
    a_lanes, b_lanes = LANE % 16 // size * size + rows, LANE % 16

    def run(waves: Waves) -> None:
        (a,), (b,), total = (read(waves) for read in readers)
        for first in range(0, LANES, 16):
            factors = a[:, first + a_lanes].swapaxes(0, 1), b[:, first + b_lanes]
            total = double_multiply_add(*factors, total).astype(np.float64)
        write(waves, words_of("f64", total))

    return run


forms: dict[str, Decoder] = {
    "mfma_f64_16x16x4_f64": partial(_double, 16),
    "mfma_f64_4x4x4_4b_f64": partial(_double, 4),
}
_FACTORS = {
    **{kind: (kind, kind) for kind in ("f16", "bf16", "i8")},
    **{f"{a}_{b}": (a, b) for a, b in product(("fp8", "bf8"), repeat=2)},
}
for size in (16, 32):
    groups, shape = LANES // size, f"{size}x{size}x"
    forms[f"mfma_f32_{shape}{groups}_f32"] = partial(_plain, ("f32", "f32"), size, 1, size // 2)
    forms[f"mfma_f32_{shape}{groups * 32}_f8f6f4"] = partial(_scaled, size, False)
    forms[f"mfma_scale_f32_{shape}{groups * 32}_f8f6f4"] = partial(_scaled, size, True)
    for (name, kinds), registers in product(_FACTORS.items(), (2, 4)):
        items, result = 32 * registers // WIDTHS[kinds[0]], "i32" if name == "i8" else "f32"
        k = groups * items
        forms[f"smfmac_{result}_{shape}{2 * k}_{name}"] = partial(_sparse, kinds, size, items)
        if registers == 2 or kinds[0] not in MINIFLOATS:
            forms[f"mfma_{result}_{shape}{k}_{name}"] = partial(
                _plain, kinds, size, items, size // 4
            )
for size, (kind, k) in product((4, 16, 32), (("f32", 1), ("f16", 4), ("bf16", 4), ("i8", 4))):
    shape, result = f"{size}x{size}x{k}_{LANES // size}b", "i32" if kind == "i8" else "f32"
    forms[f"mfma_{result}_{shape}_{kind}"] = partial(_blocks, kind, size, k)
for form, decoder in forms.items():
    decodes(Unit.MATRIX, f"v_{form}")(decoder)
