"""The HIP runtime's functions for modules, kernels and launches."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

from ... import _hardware
from ..._kernel import Kernel
from .. import current
from . import images, modules
from .abi import Dim3, Handles, HipError, Status, Word, export, read_word, write
from .modules import Module

_BUFFER, _BUFFER_SIZE, _END = 1, 2, 3  # the keys of a launch's `extra`

_modules = Handles()
_functions = Handles()  # (module, symbol), by a launch stub's address or a handle
_variables: dict[int, tuple[Module, str]] = {}  # by the address of the host's copy


def kernel_of(function: int) -> Kernel:
    if function not in _functions:
        raise HipError(Status.INVALID_FUNCTION)
    module, symbol = _functions[function]
    kernel: Kernel = module.kernels[symbol]
    return kernel


@export("__hipRegisterFatBinary")
def _register_binary(wrapper: Word) -> int:
    return _modules.add(Module(lambda: ctypes.string_at(read_word(wrapper + 8))))


@export("__hipRegisterFunction")
def _register_function(module: Word, stub: Word, symbol: bytes) -> None:
    _functions[stub] = _modules[module], symbol.decode()


@export("__hipRegisterVar")
def _register_variable(module: Word, shadow: Word, symbol: bytes) -> None:
    _variables[shadow] = _modules[module], symbol.decode()


@export()
def emulator_launch(
    function: Word, grid: Dim3, block: Dim3, lds: Word, stream: Word, arguments: Word, extra: Word
) -> None:
    if current.has_deferred():  # a GPU runs nothing after a fault either
        return
    kernel = kernel_of(function)
    packed = _given_buffer(extra) if extra else _pack(kernel, arguments)
    modules.run(kernel, grid.sizes(), block.sizes(), lds, stream, packed)


def _pack(kernel: Kernel, addresses: int) -> bytes:
    slots = modules.explicit_arguments(kernel)
    if slots and not addresses:
        raise HipError(Status.INVALID_VALUE)
    values = [ctypes.string_at(read_word(addresses + 8 * i), it.size) for i, it in enumerate(slots)]
    return modules.pack(kernel, values)


def _given_buffer(extra: int) -> bytes:
    words: Sequence[int] = list((ctypes.c_size_t * 5).from_address(extra))
    if tuple(words[::2]) != (_BUFFER, _BUFFER_SIZE, _END):
        raise HipError(Status.INVALID_VALUE)
    return ctypes.string_at(words[1], read_word(words[3]))


@export()
def hipModuleLoad(module_at: Word, path: bytes) -> None:
    try:
        with open(path, "rb") as file:
            _load(module_at, file.read())
    except OSError:
        raise HipError(Status.FILE_NOT_FOUND) from None


@export("hipModuleLoadDataEx", "hipModuleLoadFatBinary")
def hipModuleLoadData(module_at: Word, image: Word) -> None:
    _load(module_at, images.read(image))


def _load(module_at: int, code: bytes) -> None:
    module = Module(lambda: code)
    try:
        module.kernels  # noqa: B018  # read now, to refuse it now
    except ValueError:
        raise HipError(Status.INVALID_IMAGE) from None
    write(module_at, _modules.add(module))


def triton_function(binary: bytes, symbol: str) -> int:
    """A handle with which C++ can launch a kernel that Triton has loaded."""
    return _functions.add((Module(lambda: binary), symbol))


@export()
def hipModuleGetGlobal(address_at: Word, size_at: Word, module: Word, symbol: bytes) -> None:
    variable = _modules[module].variable(symbol.decode())
    write(address_at, variable.data_ptr())
    write(size_at, len(variable))


def variable(shadow: int) -> torch.Tensor:
    """The device's copy of a `__device__` or `__constant__` variable."""
    if shadow not in _variables:
        raise HipError(Status.INVALID_SYMBOL)
    module, symbol = _variables[shadow]
    return module.variable(symbol)


@export()
def hipModuleGetFunction(function_at: Word, module: Word, symbol: bytes) -> None:
    if symbol.decode() not in _modules[module].kernels:
        raise HipError(Status.NOT_FOUND)
    write(function_at, _functions.add((_modules[module], symbol.decode())))


@export()
def hipGetFuncBySymbol(function_at: Word, stub: Word) -> None:
    kernel_of(stub)
    write(function_at, stub)


@export()
def hipModuleUnload(module: Word) -> None:
    unloaded = _modules[module]
    del _modules[module]
    for handle in [handle for handle, (owner, _) in _functions.items() if owner is unloaded]:
        del _functions[handle]


@export()
def emulator_kernel_facts(function: Word, facts_at: Word) -> None:
    """For the functions of native/runtime.cpp that fill a struct."""
    names = ("max_flat_workgroup_size", "group_segment_fixed_size", "private_segment_fixed_size")
    facts = [kernel_of(function).metadata[name] for name in (*names, "vgpr_count")]
    for index, fact in enumerate(facts):
        write(facts_at + index * ctypes.sizeof(ctypes.c_int), fact, ctypes.c_int)


@export("hipModuleOccupancyMaxActiveBlocksPerMultiprocessor")
def hipOccupancyMaxActiveBlocksPerMultiprocessor(
    count_at: Word, function: Word, threads: int, lds: Word
) -> None:
    if threads <= 0:
        raise HipError(Status.INVALID_VALUE)
    facts = kernel_of(function).metadata
    room = _hardware.workgroups_per_cu(
        -(-threads // _hardware.LANES),
        facts["vgpr_count"],
        facts["sgpr_count"],
        facts["group_segment_fixed_size"] + lds,
    )
    write(count_at, min(room.values()), ctypes.c_int)
