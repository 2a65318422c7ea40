"""`torch.autocast("cuda")`. Its own kernels would see CPU tensors, and cast none of them."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .current import process_wide
from .placement import Place, place_of, tensors_in

KEY = torch._C.DispatchKey.AutocastCUDA

_HEADER = Path(torch.__file__).with_name("include") / "ATen" / "autocast_mode.h"
_POLICY = re.compile(r"#define AT_FORALL_(LOWER|FP32|PROMOTE)\w*\(_\)((?:.*\\\n)*.*)")


def _is_cast(tensor: Tensor) -> bool:
    on_gpu = place_of(tensor) is Place.GPU or tensor.is_cuda
    return on_gpu and tensor.is_floating_point() and tensor.dtype is not torch.float64


def _kernel(operator: Any, policy: str, *args: Any, **kwargs: Any) -> Any:
    dtypes = {it.dtype for it in tensors_in(*args, *kwargs.values()) if _is_cast(it)}
    wide = policy == "FP32" or (policy == "PROMOTE" and torch.float32 in dtypes)
    dtype = torch.float32 if wide else torch.get_autocast_dtype("cuda")
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(KEY)):
        args, kwargs = tree_map_only(
            Tensor, lambda it: it.to(dtype) if _is_cast(it) else it, (args, kwargs)
        )
        return operator(*args, **kwargs)


@process_wide
def kernels() -> Iterator[None]:
    """Which operation gets which precision is read from torch's own lists."""
    with torch.library._scoped_library("aten", "IMPL", KEY.name) as library:
        with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
            for policy, listed in _POLICY.findall(_HEADER.read_text()):
                for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
                    operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                    library.impl(operator, functools.partial(_kernel, operator, policy))
        yield
