"""Triton, HIP and torch as a program sees them. Every patch of another library is made here."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .._device import Device
from . import cuda_tensors, current, torch_device, triton_driver
from .caches import checked_caches
from .hip import abi, extensions
from .visible_gpu import threads_inherit


@contextmanager
def attached(device: Device) -> Iterator[None]:
    """Within the block, the launches of this thread and of those it starts go to `device`."""
    abi.last_errors.pop(threading.get_ident(), None)  # one left unread is the previous chip's
    with (
        current.using(device),
        threads_inherit(),
        checked_caches(),
        triton_driver.driver(),
        extensions.builder(),
        torch_device.answering(),
        cuda_tensors.beyond_the_mode(),
        cuda_tensors.named_cuda(),
    ):
        yield
