"""What a kernel finds when it starts: its arguments in memory, and its first registers."""

from __future__ import annotations

import math
import struct

import numpy as np

from ._addresses import ARGUMENTS, PACKET, slot_address
from ._dispatch import Dispatch
from ._hardware import COMPUTE_UNITS, DIES, LANES, SIMDS_PER_CU, WAVES_PER_SIMD
from ._kernel import Kernel
from ._machine.memory import AddressSpace
from ._machine.regions import Bytes, Region
from ._machine.selection import LANE, Array
from ._machine.steps import DENORMALS, DIE, EXEC, HW_ID, SATURATE, SCC
from ._machine.waves import Waves, mask_of
from ._span import Span

# The SGPRs that a kernel's descriptor can ask for, in order, and the slots that they point to.
_USER_SGPRS = (("dispatch_ptr", PACKET), ("queue_ptr", 0), ("kernarg_segment_ptr", ARGUMENTS))
_ENGINES_PER_DIE = 4
_PADDING = 64  # compilers widen the last load of the arguments


def place_segments(kernel: Kernel, space: AddressSpace) -> None:
    for name, address, content, writable in kernel.segments():
        span = Span.of(content)
        space.place(Region(name, address, Bytes.of(span), span if writable else None))


def place_arguments(dispatch: Dispatch, space: AddressSpace) -> bytes:
    """Maps the tensors, and returns the argument segment as the kernel sees it."""
    segment = bytearray(dispatch.arguments) + bytes(_PADDING)
    runtimes = {it.offset for it in dispatch.kernel.arguments if it.kind.startswith("hidden")}
    for offset, name, span in dispatch.pointers:
        (pointer,) = struct.unpack_from("<Q", segment, offset)
        region = space.map(name, span)
        struct.pack_into("<Q", segment, offset, region.start + pointer - span.start)
        if offset in runtimes:
            region.tensor_size, region.is_runtimes = None, True
    hidden = {"hidden_dynamic_lds_size": dispatch.dynamic_lds, "hidden_grid_dims": 3}
    for axis, count, size in zip("xyz", dispatch.grid, dispatch.block, strict=True):
        hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
    for offset, size, kind in dispatch.kernel.arguments:
        if kind in hidden:
            segment[offset : offset + size] = hidden[kind].to_bytes(size, "little")
    threads = (count * size for count, size in zip(dispatch.grid, dispatch.block, strict=True))
    packet = struct.pack("<4x3H2x3I4xI32x", *dispatch.block, *threads, dispatch.lds_bytes)
    space.place_bytes(ARGUMENTS, "the arguments", bytes(segment))
    space.place_bytes(PACKET, "the dispatch packet", packet)
    return bytes(segment)


def set_registers(waves: Waves, dispatch: Dispatch, segment: bytes, workgroup_of: Array) -> None:
    descriptor = dispatch.kernel.descriptor
    values: list[int | Array] = []
    for name, slot in _USER_SGPRS:
        if descriptor.get(f"user_sgpr_{name}"):
            values += reversed(divmod(slot_address(slot), 1 << 32))
    values += [0, 0] * descriptor.get("user_sgpr_dispatch_id", 0)
    values += [dispatch.kernel.scratch_bytes] * descriptor.get("user_sgpr_private_segment_size", 0)
    preloaded = descriptor.get("user_sgpr_kernarg_preload_length", 0)
    skipped = descriptor.get("user_sgpr_kernarg_preload_offset", 0)
    values += struct.unpack_from(f"<{preloaded}I", segment, 4 * skipped)
    values += [0] * (descriptor.get("user_sgpr_count", 0) - len(values))
    position = np.unravel_index(workgroup_of, dispatch.grid, order="F")
    for axis, index in zip("xyz", position, strict=True):
        if descriptor[f"system_sgpr_workgroup_id_{axis}"]:
            values.append(index[:, None])
    for register, value in enumerate(values):
        waves.scalar[register] = value

    width, height, _ = dispatch.block
    thread = waves.indices[:, None] % dispatch.waves_per_workgroup * LANES + LANE
    x, y, z = thread % width, thread // width % height, thread // (width * height)
    waves.vector[0] = x | y << 10 | z << 20
    waves.scalar[EXEC : EXEC + 2] = mask_of(thread < math.prod(dispatch.block))
    waves.scalar[SCC] = 1
    waves.scalar[SATURATE] = descriptor["fp16_overflow"]
    waves.scalar[DENORMALS] = descriptor["float_denorm_mode_32"]
    waves.scalar[DIE] = workgroup_of[:, None] % DIES
    waves.scalar[HW_ID] = _hardware_id(dispatch, workgroup_of, waves.indices)[:, None]


def _hardware_id(dispatch: Dispatch, workgroups: Array, waves: Array) -> Array:
    """Workgroups go round the dies, a die's engines and an engine's CUs, and waves round SIMDs."""
    each = dispatch.waves_per_workgroup
    turn = workgroups // COMPUTE_UNITS
    cu, engine = np.divmod(workgroups % COMPUTE_UNITS // DIES, _ENGINES_PER_DIE)
    slot, simd = np.divmod(turn * each + waves % each, SIMDS_PER_CU)
    return slot % WAVES_PER_SIMD | simd << 4 | cu << 8 | engine << 13 | turn % 16 << 16
