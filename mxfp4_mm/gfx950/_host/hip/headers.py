"""The headers that lie in no folder: AMD's own, and our stand-ins under torch's names."""

import functools
import re
from pathlib import Path

_ALIASES = {
    "emulator/tensor.h": """
        torch/types.h ATen/ATen.h ATen/Tensor.h ATen/Functions.h ATen/core/Tensor.h ATen/Operators.h
        ATen/cuda/EmptyTensor.h ATen/hip/EmptyTensor.h c10/util/Optional.h ATen/NativeFunctions.h
    """,
    "emulator/errors.h": "c10/util/Exception.h",
    "emulator/bindings.h": """
        torch/extension.h torch/all.h torch/torch.h torch/library.h torch/python.h torch/script.h
        pybind11/pybind11.h pybind11/stl.h
    """,
    "emulator/streams.h": """
        ATen/cuda/CUDAContext.h ATen/cuda/Exceptions.h ATen/hip/HIPContext.h ATen/hip/Exceptions.h
        ATen/hip/impl/HIPGuardImplMasqueradingAsCUDA.h ATen/hip/impl/HIPStreamMasqueradingAsCUDA.h
        c10/hip/HIPException.h c10/hip/HIPFunctions.h c10/hip/HIPGuard.h c10/hip/HIPStream.h
    """,
    "hip/hip_runtime.h": "hip/device_functions.h hip/math_functions.h",
    "hip/hip_bf16.h": "hip/amd_detail/amd_hip_bf16.h",
    "hip/hip_fp8.h": "hip/amd_detail/amd_hip_fp8.h",
    **{
        f"hip/amd_detail/amd_hip_{name}.h": f"hip/hip_{name}.h"
        for name in ("bfloat16", "complex", "cooperative_groups", "fp16", "math_constants")
    },
}
# torch's own, which would need rocThrust if they came before ours.
_AFTER_OURS = "ATen/Dispatch.h c10/core/ScalarType.h c10/util/complex.h"
# hipRTC's built-in header is AMD's headers one after another. This finds those that Triton lacks.
_PARTS = {
    "amd_hip_bfloat16.h": r"struct hip_bfloat16 \{.*?(?=#define __device__)",
    "amd_hip_complex.h": r"#ifndef \w+_HIP_COMPLEX_H.*?(?=/\*\nCopyright)",
    "amd_hip_cooperative_groups.h": r"#ifndef \w+_COOPERATIVE_GROUPS_H\b.*?(?=/\*\nCopyright)",
    "amd_hip_fp16.h": r"#ifndef \w+_HIP_FP16_H.*?(?=/\*\nCopyright)",
    "amd_hip_math_constants.h": r"#ifndef AMD_HIP_MATH_CONSTANTS_H.*?(?=/\*\nCopyright)",
    "clang_hip_math.h": r"typedef long unsigned int size_t;.*?(?=#pragma)",
    "hip_cooperative_groups_helper.h": r"#ifndef \w+_GROUPS_HELPER_H.*?(?=/\*\nCopyright)",
}


@functools.cache
def _texts(builtin: Path) -> dict[str, str]:
    whole = builtin.read_text(encoding="utf-8")
    texts = {it: f"#include <emulator/c10.h>\n#include_next <{it}>\n" for it in _AFTER_OURS.split()}
    for header, names in _ALIASES.items():
        texts |= dict.fromkeys(names.split(), f"#include <{header}>\n")
    for name, pattern in _PARTS.items():
        for part in re.findall(pattern, whole, re.DOTALL):
            if name != "clang_hip_math.h":
                part = f"#include <hip/hip_runtime.h>\n{part}"
            if name == "amd_hip_bfloat16.h":  # it was preprocessed for the device alone
                part = part.replace("__attribute__((device))", "__host__ __device__")
            texts[f"hip/amd_detail/{name}"] = f"#pragma once\n{part}"
    return texts


def write(folder: Path, builtin: Path) -> None:
    for name, text in _texts(builtin).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
