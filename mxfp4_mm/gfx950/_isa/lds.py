"""Reads, writes and atomics on the LDS."""

from __future__ import annotations

from functools import partial

import numpy as np

from .._machine.selection import LANE, Array, last_axis_of
from .._machine.steps import Unit
from .._machine.waves import Waves
from .alu import then
from .decoder import Operands, Reader, Run, decodes
from .floating import maximum, minimum
from .formats import join_fields, split_fields
from .transfer import FLOAT_ATOMICS, Atomic, atomic, integer_atomics, loaded, stored


def _addresses(op: Operands, text: str, stride: int = 0) -> Reader:
    """As [waves, parts, lanes]. With a stride there are two parts, each with its own offset."""
    names = ("offset0", "offset1") if stride else ("offset",)
    offsets = np.array([[op.number(name) * (stride or 1)] for name in names], np.uint32)
    return then(op.dword(text), lambda base: base[:, None] + offsets)


def _lane_addresses(op: Operands) -> Reader:
    """Consecutive dwords, from M0 on."""
    op.step.addresses_by_m0 = True
    offsets = (op.number("offset") + 4 * LANE).astype(np.uint32)
    return then(op.dword("m0"), lambda base: (base[:, None] & 0xFFFF) + offsets)


@decodes(Unit.LDS, "ds_read_addtid_b32")
def _read_by_lane(op: Operands) -> Run:
    addresses, write = _lane_addresses(op), loaded(op, op.expect(1)[0], 4)
    return lambda waves: write(waves, waves.lds.read(waves, op.step, addresses(waves), 4)[:, 0])


@decodes(Unit.LDS, "ds_write_addtid_b32")
def _write_by_lane(op: Operands) -> Run:
    addresses, data = _lane_addresses(op), stored(op, op.expect(1)[0], 4)
    return lambda waves: waves.lds.write(waves, op.step, addresses(waves), data(waves)[:, None])


def _read(size: int, stride: int, signed: bool, half: str, op: Operands) -> Run:
    target, text = op.expect(2)
    addresses = _addresses(op, text, stride)
    write = loaded(op, target, 2 * size if stride else size, signed, half)

    def run(waves: Waves) -> None:
        data = waves.lds.read(waves, op.step, addresses(waves), size)
        write(waves, np.concatenate([data[:, 0], data[:, 1]], axis=2) if stride else data[:, 0])

    return run


def _read_transposed(width: int, op: Operands) -> Run:
    """Sixteen lanes read a matrix of 16 columns row by row, and each receives one column."""
    target, text = op.expect(2)
    size = 12 if width == 6 else 8
    addresses, write = _addresses(op, text), op.target(target, size // 4)
    rows = 8 * size // width

    def run(waves: Waves) -> None:
        data = waves.lds.read(waves, op.step, addresses(waves), size)[:, 0]
        if width < 8:
            items = last_axis_of(split_fields(data.view(np.uint32).transpose(2, 0, 1), width))
        else:
            items = data.view(f"u{width // 8}").astype(np.uint32)
        columns = items.reshape(-1, rows, 16).swapaxes(0, 1)
        write(waves, join_fields(columns, width).reshape(-1, *waves.shape))

    return run


def _write(size: int, stride: int, half: str, op: Operands) -> Run:
    text, *texts = op.expect(3 if stride else 2)
    addresses = _addresses(op, text, stride)
    parts = [stored(op, part, size, half) for part in texts]

    def run(waves: Waves) -> None:
        data = np.stack([part(waves) for part in parts], 1) if stride else parts[0](waves)[:, None]
        waves.lds.write(waves, op.step, addresses(waves), data)

    return run


def _atomic(kind: Atomic, returns: bool, op: Operands) -> Run:
    text, *texts = op.texts[returns:]
    addresses = _addresses(op, text)
    # A compare-and-store names the expected value first.
    parts = [stored(op, part, np.dtype(kind[0]).itemsize) for part in reversed(texts)]

    def values(waves: Waves) -> Array:
        return np.concatenate([part(waves) for part in parts], axis=2)

    return atomic(
        op,
        kind,
        values,
        op.texts[0] if returns else None,
        lambda waves, *rest: waves.lds.update(waves, op.step, addresses(waves), *rest),
    )


forms = {}
for size in (4, 8, 12, 16):
    forms[f"read_b{8 * size}"] = partial(_read, size, 0, False, "")
for size in (1, 2, 4, 8, 12, 16):
    forms[f"write_b{8 * size}"] = partial(_write, size, 0, "")
for size in (1, 2):
    forms[f"write_b{8 * size}_d16_hi"] = partial(_write, size, 0, "d16_hi")
    for sign in "ui":
        for half in ("",) if (sign, size) == ("i", 2) else ("", "d16", "d16_hi"):
            name = f"read_{sign}{8 * size}_{half}".rstrip("_")
            forms[name] = partial(_read, size, 0, sign == "i", half)
for size in (4, 8):
    for name, stride in (("2", size), ("2st64", 64 * size)):
        forms[f"read{name}_b{8 * size}"] = partial(_read, size, stride, False, "")
        forms[f"write{name}_b{8 * size}"] = partial(_write, size, stride, "")
for width in (4, 6, 8, 16):
    forms[f"read_b{96 if width == 6 else 64}_tr_b{width}"] = partial(_read_transposed, width)

_NAMES = {
    **{"swap": "wrxchg_b", "cmpswap": "cmpst_b", "and": "and_b", "or": "or_b", "xor": "xor_b"},
    **{"umin": "min_u", "umax": "max_u", "smin": "min_i", "smax": "max_i"},
}
atomics = FLOAT_ATOMICS | {"min_f32": (np.float32, minimum), "max_f32": (np.float32, maximum)}
for width, types in ((32, (np.uint32, np.int32)), (64, (np.uint64, np.int64))):
    for name, kind in integer_atomics(*types).items():
        atomics[f"{_NAMES.get(name, f'{name}_u')}{width}"] = kind
for name, kind in atomics.items():
    if "xchg" not in name:
        forms[name] = partial(_atomic, kind, False)
    forms["_rtn_".join(name.rsplit("_", 1))] = partial(_atomic, kind, True)

for name, decoder in forms.items():
    decodes(Unit.LDS, f"ds_{name}")(decoder)
