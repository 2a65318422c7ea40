"""Choosing where an entry runs: on a supported GPU, or on the virtual MI355X."""

import enum
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.torch_version import TorchVersion

from mxfp4_mm._evaluator import machine
from mxfp4_mm._evaluator.timing import FLUSH_BYTES

# What each maker's kernel driver puts in /dev, and the build of torch that can use it.
_DRIVERS = {"/dev/kfd": ("AMD", "ROCm"), "/dev/nvidiactl": ("NVIDIA", "CUDA")}


class ChipKind(enum.Enum):
    BEST = enum.auto()  # a supported GPU if there is one, else the emulator
    EMULATOR = enum.auto()
    COMPILER = enum.auto()  # the emulator, building kernels but executing none


@dataclass(frozen=True)
class Chip:
    description: str
    emulated: bool
    free_bytes: int
    arch: str = "gfx950"
    missing_compiler: str = ""


def choose(kind: ChipKind) -> Chip:
    software = _software()
    if kind is ChipKind.BEST and (arch := gpu_arch()):
        description = f"{torch.cuda.get_device_name()} ({arch}), {software}"
        free_bytes = torch.cuda.mem_get_info()[0] - FLUSH_BYTES
        return Chip(description, False, free_bytes, arch, _missing_compiler())
    from mxfp4_mm.gfx950 import hip_compiler

    reason = f", as {_why_no_gpu()}" if kind is ChipKind.BEST else ""
    description = f"MI355X (gfx950) emulated on the CPU{reason}; {software}; HIP: {hip_compiler()}"
    return Chip(description, True, machine.free_bytes())


def gpu_arch() -> str | None:
    """The current GPU's architecture, if it is a supported one."""
    if not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
    return arch if arch in ("gfx950", "sm90") else None


def _why_no_gpu() -> str:
    if torch.cuda.is_available():
        return f"the {torch.cuda.get_device_name()} is neither gfx950 nor sm90"
    for path, (maker, platform) in _DRIVERS.items():
        if os.path.exists(path):
            return (
                f"this torch cannot see the machine's {maker} GPU, which needs a {platform} build "
                "of torch that suits its driver (see docs/library.md)"
            )
    return "there is no gfx950 or sm90 GPU"


def _missing_compiler() -> str:
    from torch.utils.cpp_extension import CUDA_HOME, ROCM_HOME

    name, home = ("hipcc", ROCM_HOME) if torch.version.hip else ("nvcc", CUDA_HOME)
    return "" if home and Path(home, "bin", name).exists() else name


def _software() -> str:
    """Name torch and Triton. Installing never replaces them, so their age is checked here."""
    if not importlib.util.find_spec("triton"):
        raise ImportError("Triton is missing: run `pip install triton==3.6.0`")
    import triton

    software = f"torch {torch.__version__}, Triton {triton.__version__}"
    if TorchVersion(torch.__version__) < "2.10.dev0" or TorchVersion(triton.__version__) < "3.6":
        raise ImportError(f"found {software}; mxfp4-mm needs torch 2.10 and Triton 3.6 or newer")
    return software
