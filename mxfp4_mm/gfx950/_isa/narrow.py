"""Conversions to and from the floats of 4, 6 and 8 bits, and stochastic rounding.

The scaled ones divide by a power of two on the way down, and multiply by it on the way up.
"""

from __future__ import annotations

from functools import partial
from itertools import accumulate, product

import numpy as np

from .._machine.selection import Array
from .._machine.steps import Unit
from .._machine.waves import Waves
from .alu import define, field_writer, source, then
from .decoder import Decoder, Operands, Reader, Run, Writer, decodes
from .formats import (
    HALVES,
    MINIFLOATS,
    SCALES,
    WIDTHS,
    from_bf16,
    join_fields,
    saturated,
    scale_of,
    split_fields,
    values_in,
    words_of,
)

_FP4_CODES = np.zeros((len(SCALES), 1 << 16), np.uint8)  # by scale byte and bf16
_FP4_FILLED = np.zeros(len(SCALES), bool)


def _next_noise(bits: Array) -> Array:
    return bits << 1 ^ (bits >> 31) * 197


def _noise(seed: Array, count: int) -> Array:
    """Each value after the first takes the generator's next number."""
    return np.array([*accumulate(range(count - 1), lambda it, _: _next_noise(it), initial=seed)])


def _values(op: Operands, wide: str, count: int, texts: list[str]) -> Reader:
    """[count, waves, lanes]. The values of two operands take turns."""
    each = count // len(texts)

    def operand(index: int, text: str) -> Reader:
        if each * WIDTHS[wide] > 32:
            return then(op.dwords(text, each * WIDTHS[wide] // 32), partial(values_in, wide))
        if each == 2:
            return then(source(op, "u32", text, index), lambda it: values_in(wide, it[None]))
        read = source(op, "f32" if wide == "f32" else "f16", text, index)
        return then(read, lambda it: (from_bf16(it.view("u2")) if wide == "bf16" else it)[None])

    readers = [operand(*pair) for pair in enumerate(texts)]

    def values(waves: Waves) -> Array:
        result = np.empty((count, *waves.shape))
        for first, read in enumerate(readers):
            result[first :: len(readers)] = read(waves)
        return result

    return values


def _destination(op: Operands, bits: int) -> Writer:
    """Whole registers, or the byte or half of one that `op_sel` names."""
    target, *sources = op.texts
    if bits >= 32:
        return op.target(target, bits // 32)
    select = op.flags("op_sel")
    field = select[2] + 2 * select[3] if bits == 8 else select[len(sources)]
    return field_writer(op, target, bits * field, bits)


def _narrowing(name: str, wide: str, count: int, op: Operands) -> Run:
    """The operands are the values, then any noise, then any scale."""
    opcode, narrow = op.step.instruction.opcode, (MINIFLOATS | HALVES)[name]
    is_scaled, is_stochastic = "scalef32" in opcode, "_sr_" in opcode
    operands = 2 if wide == "f32" and not is_stochastic else 1
    texts = op.expect(1 + operands + is_stochastic + is_scaled)[1:]
    read_values = _values(op, wide, count, texts[:operands])
    read_seed = op.dword(texts[operands]) if is_stochastic else None
    read_scale = source(op, "u32", texts[-1], len(texts) - 1) if is_scaled else None
    write, read_saturate = _destination(op, count * narrow.width), op.dword("fp16_ovfl")
    op.step.moves_result |= is_stochastic and name == "fp4"  # even to the lowest byte

    def run(waves: Waves) -> None:
        values, saturate = read_values(waves), read_saturate(waves)
        if read_scale:
            values /= scale_of(read_scale(waves))
        noise = _noise(read_seed(waves), count) if read_seed else None
        if name == "f16":
            values = saturated(values, np.float16, saturate)
        codes = narrow.encode(values, narrow.width == 8 and saturate, noise)
        write(waves, join_fields(codes, narrow.width))

    return run


def _bf16_to_fp4(op: Operands) -> Run:
    """By table, as this is where a quantising kernel spends its instructions."""
    read_pair, read_scale = (source(op, "u32", it, i) for i, it in enumerate(op.expect(3)[1:]))
    write = _destination(op, 8)

    def run(waves: Waves) -> None:
        pair, scale = read_pair(waves), read_scale(waves) >> 23 & 0xFF
        if not _FP4_FILLED[scale.min() : scale.max() + 1].all():
            for byte in np.flatnonzero((np.bincount(scale.ravel(), None, 256) > 0) & ~_FP4_FILLED):
                scaled = from_bf16(np.arange(1 << 16)) / SCALES[byte]
                _FP4_CODES[byte] = MINIFLOATS["fp4"].encode(scaled)
                _FP4_FILLED[byte] = True
        scale <<= 16
        low, high = (_FP4_CODES.take(scale | it, mode="clip") for it in (pair & 0xFFFF, pair >> 16))
        write(waves, high * 16 | low)

    return run


def _widening(name: str, wide: str, count: int, op: Operands) -> Run:
    """A byte or a half of a register becomes one or two values, and six registers become 32."""
    narrow, is_scaled = MINIFLOATS[name], "scalef32" in op.step.instruction.opcode
    _, text, *scale_text = op.expect(2 + is_scaled)
    if (bits := count * narrow.width) > 32:
        read = op.dwords(text, bits // 32)
    else:  # the unscaled forms choose their field with SDWA
        select = op.flags("op_sel") if is_scaled else [0, 0]
        shift = bits * (select[0] + 2 * select[1] if bits == 8 else select[0])
        read = then(source(op, "u32", text, 0), lambda word: word[None] >> shift)
    read_scale = op.dword(scale_text[0]) if is_scaled else None
    write, read_saturate = _destination(op, count * WIDTHS[wide]), op.dword("fp16_ovfl")

    def run(waves: Waves) -> None:
        values = narrow.values.take(split_fields(read(waves), narrow.width, count), mode="clip")
        if read_scale:
            values = values * scale_of(read_scale(waves))
        if wide == "f16":
            values = saturated(values, np.float16, read_saturate(waves))
        write(waves, words_of(wide, values.astype(np.float32)))

    return run


forms: dict[str, Decoder] = {}
for name, wide in product(MINIFLOATS, ("f32", "f16", "bf16")):
    width = MINIFLOATS[name].width
    pk, count = ("pk32", 32) if width == 6 else ("pk", 2)
    down = "2xpk16" if (width, wide) == (6, "f32") else pk
    forms[f"scalef32_{down}_{name}_{wide}"] = partial(_narrowing, name, wide, count)
    forms[f"scalef32_{pk}_{wide}_{name}"] = partial(_widening, name, wide, count)
    if width == 8:
        forms[f"scalef32_sr_{name}_{wide}"] = partial(_narrowing, name, wide, 1)
    else:
        forms[f"scalef32_sr_{pk}_{name}_{wide}"] = partial(_narrowing, name, wide, count)
forms["scalef32_pk_fp4_bf16"] = _bf16_to_fp4
for name in ("fp8", "bf8"):
    forms[f"pk_{name}_f32"] = partial(_narrowing, name, "f32", 2)
    forms[f"pk_f32_{name}"] = partial(_widening, name, "f32", 2)
    forms[f"f32_{name}"] = forms[f"scalef32_f32_{name}"] = partial(_widening, name, "f32", 1)
    forms[f"scalef32_f16_{name}"] = partial(_widening, name, "f16", 1)
for name in ("fp8", "bf8", *HALVES):
    forms[f"sr_{name}_f32"] = partial(_narrowing, name, "f32", 1)
for form, decoder in forms.items():
    decodes(Unit.VECTOR, f"v_cvt_{form}")(decoder)

define("v_prng_b32", "u32 <- u32", _next_noise)
