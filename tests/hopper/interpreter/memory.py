"""Loads, stores and atomics, and the memory that they reach."""

import ctypes

import numpy as np

from .program import RESERVED_SHARED, decodes
from .values import LANE, bits, typed

SHARED_WINDOW = 1 << 60  # where generic addresses have shared memory
_FIRST_PAGE = 4096
_PROCESS = np.frombuffer((ctypes.c_uint8 * (1 << 47)).from_address(_FIRST_PAGE), np.uint8)
_CHANGES = {("add", "u32"): int.__add__, ("inc", "u32"): lambda old, top: (old + 1) * (old < top)}


def reach(block, space, addresses, size):
    """An array of bytes, and a row of indices into it for each address."""
    assert not (addresses % size).any(), "a misaligned access"
    if space is None:
        is_shared = (addresses >= SHARED_WINDOW).all()
        space, addresses = "shared" if is_shared else "global", addresses % SHARED_WINDOW
    starts = addresses[:, None]
    if space == "global":
        inside = (starts >= block.tensors[:, 0]) & (starts + size <= block.tensors[:, 1])
        assert inside.any(1).all(), "an access outside the call's tensors"
        return _PROCESS, starts - _FIRST_PAGE + np.arange(size)
    assert space == "param" or (addresses >= RESERVED_SHARED).all(), "a stray access"
    return block.parameters if space == "param" else block.shared, starts + np.arange(size)


def reach_as(kind, warp, lanes, space, addresses, size):
    array, where = reach(warp.block, space, addresses[lanes], size)
    if array is warp.block.shared:
        warp.block.history.add(kind, warp.clock, LANE[lanes], where)
    return array, where


def _space_of(it):
    return next((x for x in ("global", "shared", "param") if x in it.parts), None)


def bytes_of(sources, size, warp, lanes):
    return np.stack([x(warp)[lanes] for x in sources], 1).astype(f"u{size}").view(np.uint8)


@decodes("ld")
def _load(it):
    targets, address, space, kind = it.names(0), it.address(1), _space_of(it), it.parts[-1]
    size = bits(kind) // 8

    def execute(warp, lanes):
        array, where = reach_as("read", warp, lanes, space, address(warp), size * len(targets))
        # The kernels mark with .cg what a launch before the previous one has written.
        is_early = array is _PROCESS and not warp.has_waited[lanes].all()
        assert not is_early or "cg" in it.parts, "a load before the wait"
        values = np.zeros((32, len(targets)), np.uint64)
        values[lanes] = array[where].view(f"u{size}")
        for target, own in zip(targets, values.T, strict=True):
            warp.write(target, typed(own, kind).view(np.uint64) if kind[0] == "s" else own, lanes)

    return execute


@decodes("st")
def _store(it):
    address, sources, space = it.address(0), it.sources(1), _space_of(it)
    size = bits(it.parts[-1]) // 8

    def execute(warp, lanes):
        array, where = reach_as("write", warp, lanes, space, address(warp), size * len(sources))
        assert array is not _PROCESS or warp.has_waited[lanes].all(), "a store before the wait"
        array[where] = bytes_of(sources, size, warp, lanes)

    return execute


@decodes("atom", "red")
def _count_atomically(it):
    returns, change = it.parts[0] == "atom", _CHANGES[it.parts[-2], it.parts[-1]]
    address, (amount,), space = it.address(returns), it.sources(1 + returns), _space_of(it)

    def execute(warp, lanes):
        array, where = reach_as("atomic", warp, lanes, space, address(warp), 4)
        assert array is not _PROCESS or warp.has_waited[lanes].all(), "an atomic before the wait"
        words, before = array.view(np.uint32), np.zeros(32, np.uint64)
        for lane, index in zip(LANE[lanes], where[:, 0] // 4, strict=True):
            before[lane] = words[index]
            words[index] = change(int(before[lane]), int(amount(warp)[lane])) % 2**32
        if returns:
            warp.write(it.operands[0], before, lanes)

    return execute
