"""What torch says of the chip in any `emulate()` block."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from .. import _hardware
from . import current

PROPERTIES = SimpleNamespace(
    name="AMD Instinct MI355X (emulated)",
    gcnArchName="gfx950",
    major=9,
    minor=5,
    multi_processor_count=_hardware.COMPUTE_UNITS,
    warp_size=_hardware.LANES,
    max_threads_per_block=_hardware.MAX_THREADS,
    max_threads_per_multi_processor=2 * _hardware.MAX_THREADS,
    shared_memory_per_block=_hardware.LDS_BYTES,
    shared_memory_per_multiprocessor=_hardware.LDS_BYTES,
    shared_memory_per_block_optin=_hardware.LDS_BYTES,
    regs_per_multiprocessor=_hardware.VECTOR_REGISTERS * _hardware.LANES * _hardware.SIMDS_PER_CU,
    clock_rate=2_400_000,  # in kHz
    memory_clock_rate=2_000_000,
    memory_bus_width=8192,
    L2_cache_size=4 << 20,
    total_memory=288 << 30,
)


def require_the_gpu(index: int) -> int:
    if index > 0:
        raise RuntimeError("HIP error: invalid device ordinal")
    return 0


@current.process_wide
def answering() -> Iterator[None]:
    answers: dict[str, Any] = {"synchronize": lambda device=None: current.raise_deferred()}
    if not current.has_real_gpu():  # or else torch itself relies on the true answers
        answers |= {"current_device": lambda: 0, "get_device_properties": lambda *_: PROPERTIES}
    with current.replacing(torch.cuda, **answers):
        yield
