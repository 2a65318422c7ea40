"""The instructions that a warp's lanes execute together: shuffles, votes and matrices."""

import numpy as np

from .copies import swizzled
from .memory import reach_as
from .program import decodes
from .values import LANE, halves, typed, untyped

# A lane's first row and column in a fragment.
_ROW, _COLUMN = LANE // 4, LANE % 4 * 2


@decodes("shfl")
def _shuffle(it):
    target, _, flag = it.operands[0].partition("|")
    value, operand, bounds = map(it.source, it.operands[1:4])

    def execute(warp, lanes):
        other, (segment, clamp) = (
            typed(operand(warp), "s32") & 31,
            divmod(int(bounds(warp)[0]), 256),
        )
        first, how = LANE & segment, it.parts[2]
        places = {"up": LANE - other, "bfly": LANE ^ other, "idx": first | other & ~segment}[how]
        limit = first | clamp & ~segment
        valid = places >= limit if how == "up" else places <= limit
        warp.write(target, value(warp)[np.where(valid, places, LANE)], lanes)
        warp.write(flag, valid.astype(np.uint64), lanes)

    return execute


@decodes("elect")
def _elect(it):
    target = it.operands[0].partition("|")[2]
    return lambda warp, lanes: warp.write(target, (LANE == 0).astype(np.uint64), lanes)


@decodes("vote")
def _vote(it):
    (votes,) = it.sources(1)
    count = {"any": np.any, "all": np.all, "ballot": lambda x: (x << LANE).sum()}[it.parts[2]]
    return lambda warp, lanes: warp.write(
        it.operands[0], np.full(32, count((votes(warp) & 1 > 0) & lanes), np.uint64), lanes
    )


def _left_operand(warp, sources):
    matrix = np.empty((16, 16))
    for i, source in enumerate(sources):
        row, column = _ROW + i % 2 * 8, _COLUMN + i // 2 * 8
        matrix[row, column], matrix[row, column + 1] = halves(source(warp))
    return matrix


def _accumulate(warp, targets, sums, product):
    i = np.arange(len(targets))[:, None]
    own = product[_ROW + i // 2 % 2 * 8, i // 4 * 8 + _COLUMN + i % 2]
    totals = typed(np.stack([source(warp) for source in sums]), "f32") + own
    warp.registers.update(zip(targets, untyped(totals, "f32"), strict=True))


@decodes("mma.sync.aligned.m16n8k16.row.col.f32.bf16")
def _multiply(it):
    targets, left, right, sums = it.names(0), *map(it.sources, (1, 2, 3))

    def execute(warp, lanes):
        matrix = np.empty((16, 8))
        for row, source in zip((_COLUMN, _COLUMN + 8), right, strict=True):
            matrix[row, _ROW], matrix[row + 1, _ROW] = halves(source(warp))
        _accumulate(warp, targets, sums, _left_operand(warp, left) @ matrix)

    return execute


def _read_by_wgmma(warp, words):
    """It lasts from the start to the wait. The first lane stands for the warp."""
    warp.block.history.add("read", warp.clock, 0, 2 * words[..., None] + (0, 1))


def _fields(descriptor):
    """The start, the pitches along k and along the rows, and the code of the swizzle."""
    return *((descriptor >> at & 0x3FFF) * 16 for at in (0, 16, 32)), descriptor >> 62


def _along_k(descriptor, rows, ks):
    """Each row is a swizzled line of 128 bytes, or has eight values of k in each core."""
    start, k_pitch, row_pitch, swizzle = _fields(descriptor)
    assert swizzle in (0, 1)
    first = start + rows // 8 * row_pitch
    if swizzle:
        return swizzled(first + rows % 8 * 128 + ks * 2)
    return first + ks // 8 * k_pitch + rows % 8 * 16 + ks % 8 * 2


def _along_rows(descriptor, rows, ks):
    """A core has eight values of k, each with eight adjacent rows."""
    start, k_pitch, row_pitch, swizzle = _fields(descriptor)
    assert swizzle == 0
    return start + rows // 8 * row_pitch + ks // 8 * k_pitch + ks % 8 * 16 + rows % 8 * 2


@decodes("wgmma.mma_async")
def _multiply_by_shared(it):
    """Only in bf16."""
    assert it.parts[-1] == "bf16"
    targets, sums, left, (descriptor,) = it.names(0), *map(it.sources, (0, 1, 2))
    locate = _along_rows if int(it.operands[-1]) else _along_k
    rows, ks = np.arange(2 * len(targets))[:, None], np.arange(16)

    def execute(warp, lanes):
        where = locate(int(descriptor(warp)[0]), rows, ks) // 2
        right = warp.block.shared.view(np.uint16)[where]
        warp.products[-1].append((where, right))
        _read_by_wgmma(warp, where)
        matrix, _ = halves(right.astype(np.uint64))
        _accumulate(warp, targets, sums, _left_operand(warp, left) @ matrix.T)

    return execute


@decodes("wgmma.commit_group")
def _commit_products(it):
    return lambda warp, lanes: warp.products.append([])


@decodes("wgmma.wait_group")
def _await_products(it):
    def execute(warp, lanes):
        while len(warp.products) - 1 > int(it.operands[0]):
            for where, right in warp.products.pop(0):
                now = warp.block.shared.view(np.uint16)[where]
                assert (now == right).all(), "shared memory changed while wgmma was reading it"
                _read_by_wgmma(warp, where)

    return execute


@decodes("ldmatrix.sync.aligned.m8n8.x4.trans", "stmatrix.sync.aligned.m8n8.x4.trans")
def _move_matrices(it):
    loads = it.parts[0] == "ldmatrix"
    names, address = it.names(not loads), it.address(loads)
    kind = "read" if loads else "write"

    def execute(warp, lanes):
        array, where = reach_as(kind, warp, lanes, "shared", address(warp), 16)
        transposed = where.reshape(4, 8, 8, 2).swapaxes(1, 2).reshape(4, -1)
        for name, own in zip(names, transposed, strict=True):
            if loads:
                warp.write(name, array[own].view(np.uint32).astype(np.uint64), lanes)
            else:
                array[own] = warp.registers[name].astype(np.uint32).view(np.uint8)

    return execute
