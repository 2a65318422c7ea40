"""Tells a fault in a program's source from a gap in our headers, runtime or compiler."""

from __future__ import annotations

import re
from typing import NoReturn

import torch

from ..._fault import BuildFailure, NotEmulated
from ..current import not_emulated, recorded
from .toolchain import HERE, TORCH, rocm_library

_LONGEST_QUOTE = 1000
_OUT_OF_SCOPE = {
    "hipBLASLt": r"hipblaslt",
    "hipBLAS or rocBLAS": r"(hip|roc|cu)blas",
    "Composable Kernel": r"ck(_tile)?/",
    "rocWMMA": r"rocwmma/",
    "rocPRIM, hipCUB or rocThrust": r"(rocprim|hipcub|cub|thrust)/",
    "ROCm's maths libraries": r"(hip|roc)(rand|fft|sparse|solver)|miopen|rccl",
}
# The headers that the runner has, by where they begin.
_RUNNER_HEADER = r"(hip|hsa|torch|ATen|c10|pybind11|amd_comgr|aiter\w*|opus)\b|Python\.h|omp\.h"
_TORCH_NAME = r"(?:torch|at|c10|pybind11|py|emulator)(?:::|')|(?:Tensor|ScalarType|IntArrayRef)'"
# How ROCm names the functions and types of the headers that ours stand in for.
_ROCM_NAME = (
    r"__(?:builtin_amdgcn|ocml|ockl|amd|AMD|hip|HIP|h[a-z2]|b?float|double|u?short|u?int|u?ll|low|high)"
    r"\w*|(?:TORCH|AT|C10|PYBIND11|HIPRT)_\w+|Py[A-Z_]\w+"
)
_OURS = re.escape(f"{HERE}/include/")
# Each is searched for in the first error with its notes. `.` stays within a line.
_GAPS = (
    rf"\A.*error: .*'(?:const )?(?:{_TORCH_NAME})",
    r"\A.*error: no (?:member named|matching constructor) .*'(?:const )?__hip_",
    rf"\A.*(?:undeclared identifier|unknown type name|no template named) '(?:{_ROCM_NAME})'",
    # The runner's C++ library is another, whose headers bring in different ones.
    r"\A.*error: (?:no \w+ named '\w+' in namespace 'std'|.* undefined template 'std::)",
    r"\A.*expected namespace name\n.*\b(?:torch|at|c10|pybind11)::",
    r"\A.*reference to __host__ function '(?:malloc|free|operator new|operator delete)",
    rf"\A(?:{_OURS}|{re.escape(str(TORCH))}).*error: ",  # most of torch's do not fit ours
    rf"\A.*no matching [\s\S]*{_OURS}(?:emulator/(?:tensor|c10|bindings)\.h|.*call to __device__)",
)


def failed_build(output: str) -> BuildFailure | NotEmulated:
    """The exception for what a compiler printed, already on the chip's record."""
    # Later errors are often the first one's echo.
    first = next(iter(re.split(r"^(?=.*\berror:)", output, flags=re.MULTILINE)[1:]), output)
    if missing := re.search(r"'([^']+)' file not found", first):
        for name, pattern in _OUT_OF_SCOPE.items():
            if re.match(pattern, missing[1], re.IGNORECASE):
                return out_of_scope(name)
        if re.match(_RUNNER_HEADER, missing[1]):
            return _gap(f"the header {missing[1]}")
    if option := re.search(r"Unknown command line argument '([^']+)'", output):
        if not rocm_library():
            return not_emulated(
                f"zig's clang lacks the LLVM option {option[1]}, which ROCm's may have: "
                "leave MXFP4_MM_HIP_COMPILER unset"
            )
    elif any(re.search(gap, first) for gap in _GAPS) and not _is_surely_a_mistake(first):
        return _gap(f"what this line needs:\n{first[:_LONGEST_QUOTE]}")
    return recorded(BuildFailure(f"the gfx950 build failed:\n{output}"))


def failed_load(error: OSError) -> BuildFailure | NotEmulated:
    """The exception for a library that the loader refused, already on the chip's record."""
    if not (undefined := re.search(r"undefined symbol: (\w+)", str(error))):
        return not_emulated(f"this machine cannot load the library that it built: {error}")
    name = torch._C._demangle(undefined[1])
    if re.match(r"_*(hip|hsa|roc)(?!_)|hsa_|omp_|(std|c10|at)::", name):
        return missing_function(name)
    return recorded(BuildFailure(f"the library cannot be loaded: nothing defines {name}"))


def missing_function(name: str) -> NotEmulated:
    return _gap(f"the function {name}")


def python_module(*_: object, **__: object) -> NoReturn:
    raise not_emulated("the emulator builds Python modules only with load_inline or load")


def out_of_scope(library: str) -> NotEmulated:
    return not_emulated(
        f"this needs {library}, which is outside the emulator's scope: it takes a real MI355X"
    )


def _gap(what: str) -> NotEmulated:
    return not_emulated(
        f"the emulator's HIP and torch lack {what}".rstrip()
        + "\nROCm may well have it. docs/virtual-mi355x.md lists what can be used here."
    )


def _is_surely_a_mistake(error: str) -> bool:
    """A failed assertion, or a slip of the pen in a method's name, judged by clang's suggestion."""
    if "static assertion failed" in error or re.match(r".*'std'; did you mean '\w", error):
        return True
    slip = re.search(r"no member named '(\w+)' in '.*Tensor'; did you mean", error)
    return slip is not None and not hasattr(torch.Tensor, slip[1])
