"""What runs a call: kernels on a GPU or on the virtual MI355X, and plain torch on a CPU."""

import functools
import sys
import threading
import weakref

import torch

from .gpu import Gpu
from .repeats import Repeats

_SUPPORTED = "AMD gfx950 (MI350X, MI355X) and NVIDIA sm90 (H100, H200)"

real_repeats = Repeats()  # of all real GPUs, so that a call need not find its GPU first
_emulated: weakref.WeakKeyDictionary[object, dict[torch.device, Gpu]] = weakref.WeakKeyDictionary()
_finding = threading.Lock()


def gpu_of(device: torch.device) -> Gpu | None:
    """None for the CPU outside `emulate()`."""
    emulator = sys.modules.get("mxfp4_mm.gfx950")  # a model on a GPU never imports it
    chip = emulator.current_chip(device) if emulator and hasattr(emulator, "current_chip") else None
    if chip is None and device.type == "cpu":
        return None
    with _finding:
        if chip is None:
            return _real_gpu(device)
        if device not in (gpus := _emulated.setdefault(chip, {})):
            from . import cdna4

            gpus[device] = Gpu(cdna4, cdna4.EmulatedHip(device), Repeats())
        return gpus[device]


@functools.cache
def _real_gpu(device: torch.device) -> Gpu:
    arch = device.type
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        nvidia = f"sm{properties.major}{properties.minor}"
        arch = properties.gcnArchName.partition(":")[0] if torch.version.hip else nvidia
    if arch == "gfx950":
        from . import cdna4

        return Gpu(cdna4, cdna4.Hip(device), real_repeats)
    if arch == "sm90":
        from . import hopper

        return Gpu(hopper, hopper.Cuda(device), real_repeats)
    raise RuntimeError(f"this GPU is {arch}; the kernels run on {_SUPPORTED}")
