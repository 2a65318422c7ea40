"""The names under which programs include our stand-ins for torch's and pybind11's headers."""

from __future__ import annotations

from pathlib import Path

_ALIASES = {
    "emulator/tensor.h": """
        torch/types.h ATen/ATen.h ATen/Tensor.h ATen/Functions.h ATen/Dispatch.h ATen/core/Tensor.h
        ATen/Operators.h ATen/core/TensorAccessor.h ATen/cuda/EmptyTensor.h ATen/hip/EmptyTensor.h
        c10/core/ScalarType.h c10/macros/Macros.h c10/util/BFloat16.h c10/util/Exception.h
        c10/util/Half.h c10/util/Optional.h
    """,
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
    "hip/hip_bfloat16.h": "hip/amd_detail/amd_hip_bfloat16.h",
    "hip/hip_fp16.h": "hip/amd_detail/amd_hip_fp16.h",
    "hip/hip_fp8.h": "hip/amd_detail/amd_hip_fp8.h",
}


def write(folder: Path) -> None:
    for header, names in _ALIASES.items():
        for name in names.split():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"#include <{header}>\n")
