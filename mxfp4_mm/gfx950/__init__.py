"""A virtual MI355X: builds gfx950 machine code, then runs, checks and counts it on the CPU."""

from ._chip import Chip, current_chip, emulate
from ._fault import BuildFailure, KernelFault, NotEmulated
from ._host.caches import checked_caches, require_writable_caches
from ._host.current import not_emulated
from ._host.hip.code_object import CodeObject, load_code_object
from ._host.hip.runtime import hip_runtime
from ._host.hip.toolchain import hip_compiler
from ._host.visible_gpu import visible_gpu
from ._launch import Launch, Traffic
from ._report import detail, summary
from ._timing import Estimate

__all__ = [
    "BuildFailure",
    "Chip",
    "CodeObject",
    "Estimate",
    "KernelFault",
    "Launch",
    "NotEmulated",
    "Traffic",
    "checked_caches",
    "current_chip",
    "detail",
    "emulate",
    "hip_compiler",
    "hip_runtime",
    "load_code_object",
    "not_emulated",
    "require_writable_caches",
    "summary",
    "visible_gpu",
]
