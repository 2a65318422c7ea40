"""The Python side of include/emulator/: what its `Tensor` and its bindings call."""

from __future__ import annotations

import ctypes
import functools
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ..._fault import BuildFailure
from .. import current, placement, pointers

# `PYFUNCTYPE` keeps the GIL, and raises the exception that the function has set.
_Thunk = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object)
_Definer = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)

# The headers import this module by a name that does not depend on where it lies.
sys.modules["_mxfp4_mm_bindings"] = sys.modules[__name__]

_libraries: dict[tuple[str, str], torch.library.Library] = {}
_kernels: defaultdict[str, SimpleNamespace] = defaultdict(SimpleNamespace)


class _Mismatch(TypeError):
    """An argument is not of the type that the C++ function takes."""


def module(name: str, library: ctypes.CDLL) -> ModuleType:
    try:
        define = _Definer(("emulator_define_module", library))
    except AttributeError:
        message = f"{name} has no PYBIND11_MODULE: pass functions=[...], or is_python_module=False"
        raise current.recorded(BuildFailure(message)) from None
    made = ModuleType(name)
    made.__file__ = library._name
    define(made)
    return made


def define(
    owner: Any,
    name: str,
    thunk: int,
    function: int,
    arity: int,
    names: list[str],
    defaults: list[Any],
) -> None:
    """Adds a C++ function to a module. A second one of the same name is an overload."""
    name, _, key = name.partition("@")  # an operator's kernel is for one dispatch key
    earlier = vars(owner).get(name)
    default_of = dict(zip(reversed(names), reversed(defaults), strict=False))

    def call(*args: Any, **kwargs: Any) -> Any:
        given = default_of | kwargs
        values = [*args, *(given[key] for key in names[len(args) :] if key in given)]
        try:
            if len(values) != arity or not kwargs.keys() <= {*names[len(args) :]}:
                raise _Mismatch(f"it takes {arity}")
            tensors = placement.tensors_in(*values)
            on_gpu = not tensors or any(map(is_cuda, tensors))
            if key == "Meta" or key == ("CPU" if on_gpu else "CUDA"):
                raise _Mismatch(f"it has no kernel for {'CUDA' if on_gpu else 'CPU'} tensors")
            return _Thunk(thunk)(function, values)
        except _Mismatch as mismatch:
            if earlier:
                return earlier(*args, **kwargs)
            raise TypeError(f"{name}(): incompatible function arguments: {mismatch}") from None
        finally:
            current.raise_deferred()

    call.__name__ = name
    call.default = call  # type: ignore[attr-defined]  # as an operator of torch.ops has
    setattr(owner, name, call)


def declare(space: str, schema: str) -> None:
    """Makes an operator that torch's dispatcher knows, and whose kernels `implement` adds."""
    name = _operator_name(schema)
    parameters = torch._C.parse_schema(schema).arguments

    def call(*args: Any, **kwargs: Any) -> Any:
        rest = (kwargs.get(it.name, it.default_value) for it in parameters[len(args) :])
        return getattr(_kernels[space], name)(*args, *rest)

    if earlier := _libraries.pop((space, name), None):  # the source was edited and built again
        earlier._destroy()
    library = _libraries[space, name] = torch.library.Library(space, "FRAGMENT")
    library.impl(
        library.define(schema.removeprefix(f"{space}::")), call, "CompositeExplicitAutograd"
    )


def implement(space: str, name: str, key: str) -> tuple[Any, str]:
    """Where `define` puts a kernel, and under what name. With no schema it is a plain function."""
    if "(" in name:
        declare(space, name)
    owner = getattr(torch.ops, space) if key == "def" and "(" not in name else _kernels[space]
    return owner, f"{_operator_name(name)}@{key}"


def _operator_name(schema: str) -> str:
    return schema.partition("(")[0].rpartition("::")[2].strip()


_KINDS: dict[str, Callable[[Any], bool]] = {
    "tensor": lambda value: isinstance(value, torch.Tensor),
    "integer": lambda value: hasattr(value, "__index__"),
    "number": lambda value: hasattr(value, "__float__"),
    "string": lambda value: isinstance(value, str | bytes),
    "sequence": lambda value: isinstance(value, list | tuple),
    "dtype": lambda value: isinstance(value, torch.dtype),
}


def require(kind: str, value: Any) -> Any:
    if not _KINDS[kind](value):
        raise _Mismatch(f"a {type(value).__name__} is no {kind}")
    return value


def integer(value: Any, bits: int, signed: bool) -> int:
    """The value's 64 bits, if it fits the C++ type."""
    number = int(require("integer", value))
    if not -(signed << bits - 1) <= number < 1 << bits - signed:
        raise _Mismatch(f"{number} does not fit an integer of {bits} bits")
    return number % 2**64


def text(value: str | bytes) -> bytes:
    require("string", value)
    return value.encode() if isinstance(value, str) else value


@functools.cache
def name_in_cpp(dtype: torch.dtype) -> str:
    with placement.unseen(), warnings.catch_warnings(action="ignore"):  # that some are experimental
        return torch.empty(0, dtype=dtype).type().rpartition(".")[2].removesuffix("Tensor")


@functools.cache
def dtype(name: str) -> torch.dtype:
    dtypes = (it for it in vars(torch).values() if isinstance(it, torch.dtype))
    return next(it for it in dtypes if name_in_cpp(it) == name)


def options(dtype: torch.dtype | None, device: str | None, pinned: bool) -> dict[str, Any]:
    chosen = {"dtype": dtype, "device": device, "pin_memory": pinned or None}
    return {name: value for name, value in chosen.items() if value is not None}


def contiguous_format() -> dict[str, Any]:
    return {"memory_format": torch.contiguous_format}


def lack(what: str) -> None:
    raise current.not_emulated(f"the emulator's stand-in for torch's C++ lacks {what}")


def is_cuda(tensor: torch.Tensor) -> bool:
    """Outside `visible_gpu()` every tensor is one that a kernel can use."""
    return tensor.is_cuda or not current.is_visible()


def address(tensor: torch.Tensor) -> int:
    pointers.note(tensor)
    return tensor.data_ptr()


def from_blob(
    pointer: int, sizes: list[int], strides: list[int] | None = None, **kwargs: Any
) -> Any:
    """A view of the tensor or allocation that holds the pointer, or else of the host's memory."""
    kind = kwargs.get("dtype", torch.float32)
    like = torch.empty(sizes, dtype=kind, device="meta")
    strides = list(like.stride()) if strides is None else strides
    count = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if (span := pointers.find(pointer)) and (storage := span.storage()) is not None:
        offset = (pointer - storage.data_ptr()) // kind.itemsize
        return torch.empty(0, dtype=kind, device="cpu").set_(storage, offset, sizes, strides)
    memory = (ctypes.c_uint8 * (count * kind.itemsize)).from_address(pointer)
    return torch.frombuffer(memory, dtype=kind).as_strided(sizes, strides)


def call(owner: torch.Tensor | None, name: str, *values: Any) -> Any:
    """A tensor's method, or a function of torch. C++ passes by position what Python names."""
    positional: list[Any] = []
    named: dict[str, Any] = {}
    for value in values:
        if isinstance(value, dict):
            named |= value
        elif isinstance(value, torch.dtype) and name != "view":
            named["dtype"] = value
        else:
            positional.append(value)
    if name in _OURS:
        return _OURS[name](*[owner] * (owner is not None), *positional, **named)
    return getattr(torch if owner is None else owner, name)(*positional, **named)


def _to(tensor: torch.Tensor, *flags: Any, **named: Any) -> torch.Tensor:
    if flags and isinstance(flags[0], torch.Tensor):
        return tensor.to(*flags)
    return tensor.to(**named, **dict(zip(("non_blocking", "copy"), flags, strict=False)))


def _subscript(indices: list[Any]) -> tuple[Any, ...]:
    return tuple(... if isinstance(index, str) else index for index in indices)


def _index_put(tensor: torch.Tensor, indices: list[Any], value: Any) -> torch.Tensor:
    tensor[_subscript(indices)] = value
    return tensor


# The operations that Python lacks, or spells otherwise.
_OURS: dict[str, Callable[..., Any]] = {
    "Slice": slice,
    "from_blob": from_blob,
    "index": lambda tensor, indices: tensor[_subscript(indices)],
    "index_put_": _index_put,
    "slice": torch.ops.aten.slice,
    "to": _to,
}
