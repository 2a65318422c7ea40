"""The kernel families in csrc/, the sizes that each is built for, and how a plan launches one."""

import ctypes
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor

FLAGS = ("-O3", "-gencode=arch=compute_90a,code=sm_90a")
STEP = 128  # values of k
_SOURCES = Path(__file__).with_name("csrc")
_CALL = struct.Struct("7P6I")  # call.cuh defines this, and launch.cuh Mode

Mode = Literal["ROUNDED", "UNROUNDED", "NARROWED"]
_MODE_TEXT = {"ROUNDED": "", "UNROUNDED": ", bf16 A", "NARROWED": ", FP8"}

Variant = tuple[Any, ...]  # template arguments


class Chip(Protocol):
    """What the entry hands over: its builder, and the C++ that it shares."""

    @property
    def arch(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def compute_units(self) -> int: ...

    @property
    def skeleton(self) -> Mapping[str, str]: ...

    def __hash__(self) -> int: ...

    def library(
        self, name: str, source: str, flags: Sequence[str], headers: Mapping[str, str]
    ) -> ctypes.CDLL: ...


@functools.cache
def sources() -> dict[str, str]:
    """The text of each file in csrc/."""
    return {path.name: path.read_text() for path in sorted(_SOURCES.glob("*.c[up]*"))}


def headers(skeleton: Mapping[str, str]) -> dict[str, str]:
    """All that a family may include, by name."""
    return {**skeleton, **{name: text for name, text in sources().items() if name.endswith(".cuh")}}


@dataclass(frozen=True)
class Family:
    """One .cu file, which is built alone, with a launcher for each list of template arguments."""

    name: str
    variants: tuple[Variant, ...]
    mode: Mode = "ROUNDED"

    def source(self) -> str:
        launchers = (
            f"LAUNCHER(launch_{index}, {', '.join(map(str, variant))})\n"
            for index, variant in enumerate(self.variants)
        )
        return "".join([f"#define MODE {self.mode}\n", sources()[f"{self.name}.cu"], *launchers])

    def library(self, chip: Chip) -> ctypes.CDLL:
        name = f"sm90_{self.name}_{self.mode.lower()}"
        return chip.library(name, self.source(), FLAGS, headers(chip.skeleton))

    def launcher(
        self, chip: Chip, variant: Variant, prefix: str = ""
    ) -> "ctypes._NamedFuncPointer":
        function = self.library(chip)[f"{prefix}launch_{self.variants.index(variant)}"]
        function.restype = ctypes.c_char_p
        return function

    def loaded(self, chip: Chip) -> dict[Variant, "ctypes._NamedFuncPointer"]:
        """Builds the family, and loads all its kernels now, so that no later launch has to."""
        return _loaded(chip, self)


def _families(
    name: str, variants: tuple[Variant, ...], narrowed: tuple[Variant, ...] = ()
) -> dict[Mode, Family]:
    by_mode: dict[Mode, tuple[Variant, ...]]
    by_mode = {"ROUNDED": variants, "UNROUNDED": variants, "NARROWED": narrowed}
    return {mode: Family(name, sizes, mode) for mode, sizes in by_mode.items() if sizes}


@functools.cache
def _loaded(chip: Chip, family: Family) -> dict[Variant, "ctypes._NamedFuncPointer"]:
    for variant in family.variants:
        load = family.launcher(chip, variant, "load_for_")
        with torch.cuda.device(chip.device):
            if error := load():
                raise RuntimeError(f"the {family.name} kernels failed to load: {error.decode()}")
    return {variant: family.launcher(chip, variant) for variant in family.variants}


@dataclass(frozen=True)
class Plan:
    """A kernel that gives each block, or each cluster of blocks, `rows` x `columns` of C."""

    families: ClassVar[dict[Mode, Family]]
    rows: int
    columns: int
    mode: Mode = field(default="ROUNDED", kw_only=True)

    @property
    def variant(self) -> Variant:
        return self.rows, self.columns

    @property
    def cluster(self) -> int:
        """How many blocks divide k between them."""
        return 1

    @property
    def ways(self) -> int:
        """How many warps of a block divide k between them."""
        return 1

    @property
    def most_resident(self) -> int:
        """How many blocks fit a multiprocessor's registers and shared memory."""
        return 1

    def steps_of_warp(self, k: int) -> float:
        return -(-k // (STEP * self.cluster))

    def scratch_bytes(self, m: int, n: int, k: int) -> int:
        return 0

    def function(self, chip: Chip) -> "ctypes._NamedFuncPointer":
        """The C++ launcher, which takes a `call`."""
        return self.families[self.mode].loaded(chip)[self.variant]

    def call(
        self, chip: Chip, m: int, n: int, k: int, pitch: int, addresses: Sequence[int] = (0,) * 7
    ) -> bytes:
        return _CALL.pack(*addresses, pitch, m, n, k, self.cluster, chip.compute_units)

    def launcher(self, chip: Chip) -> Callable[..., None]:
        if chip.arch != "sm90":
            raise ValueError(f"plan ({self}) is for another chip than {chip.arch}")
        function = self.function(chip)

        def launch(
            a: Tensor, b: Tensor, scales: Tensor, c: Tensor, bias: Tensor | None = None
        ) -> None:
            (m, n), k = c.shape, a.shape[1]
            size = self.scratch_bytes(m, n, k)
            scratch = a.new_empty((size,), dtype=torch.uint8) if size else None
            addresses = [0 if x is None else x.data_ptr() for x in (a, b, scales, c, bias, scratch)]
            addresses.append(torch._C._cuda_getCurrentRawStream(chip.device.index))
            if error := function(self.call(chip, m, n, k, a.stride(0) * a.itemsize, addresses)):
                raise RuntimeError(f"{self} failed to launch: {error.decode()}")

        return launch

    def _text(self, kernel: str, *details: str) -> str:
        sizes = ", ".join([f"{self.rows}x{self.columns}", *details])
        return f"C++ {kernel} {sizes}{_MODE_TEXT[self.mode]}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


@dataclass(frozen=True)
class SplitK(Plan):
    _SIZES = (8, 16, 8), (8, 32, 8), (16, 32, 8), (16, 48, 8), (8, 16, 32), (8, 32, 32)
    families = _families("warp_split", _SIZES)
    waves: int

    @property
    def variant(self) -> Variant:
        return self.rows, self.columns, self.waves

    @property
    def ways(self) -> int:
        return self.waves

    @property
    def most_resident(self) -> int:
        return 256 // (self.rows * self.waves)

    def steps_of_warp(self, k: int) -> float:
        return -(-2 * k // (STEP * self.waves)) / 2  # it takes half a step at a time

    def __str__(self) -> str:
        return self._text("split-K", f"{self.waves} waves")


@dataclass(frozen=True)
class Warpgroup(Plan):
    _SIZES = (16, 64), (16, 128), (16, 192), (32, 64), (32, 128), (32, 192), (64, 128), (64, 192)
    families = _families("warpgroup", _SIZES)
    splits: int = 1

    @property
    def cluster(self) -> int:
        return self.splits

    @property
    def most_resident(self) -> int:
        return 2 if self.columns == 64 else 1

    def __str__(self) -> str:
        return self._text("warpgroup", _counted(self.splits, "split"))


@dataclass(frozen=True)
class Pipelined(Plan):
    _TALL = tuple((rows, 128) for rows in range(64, 193, 16))
    _SIZES = (16, 128), (32, 128), *_TALL, (16, 192), (32, 192), (64, 192), (96, 192), (128, 192)
    families = _families("pipelined", _SIZES, narrowed=_TALL)
    splits: int = 1

    @property
    def cluster(self) -> int:
        return self.splits

    def scratch_bytes(self, m: int, n: int, k: int) -> int:
        """A's operand; and for FP8 the factors, with room for a piece that overhangs them."""
        values = m * -(-k // STEP) * STEP
        if self.mode == "NARROWED":
            return values + (m + n + self.rows + self.columns) * torch.float32.itemsize
        return values * torch.bfloat16.itemsize

    def __str__(self) -> str:
        return self._text("pipelined", _counted(self.splits, "split"))


KINDS: tuple[type[Plan], ...] = (SplitK, Warpgroup, Pipelined)
FAMILIES = tuple(family for kind in KINDS for family in kind.families.values())
