"""Plans, and the launches that a plan makes of a call. All of these are plain data."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from .call import Call


class Plan(NamedTuple):
    """A kernel with its sizes. A workgroup, or `splits` that divide k, computes a tile of C."""

    kernel: str
    rows: int
    columns: int
    options: tuple[int | str, ...] = ()  # the kernel's other template arguments
    splits: int = 1
    then: "Plan | None" = None  # for the next product of a layer of experts

    @property
    def parts(self) -> list["Plan"]:
        """One for each product."""
        return [self._replace(then=None), *(self.then.parts if self.then else ())]

    def __str__(self) -> str:
        parts = [f"{self.kernel} {self.rows}x{self.columns}", *map(str, self.options)]
        parts += [f"{self.splits} splits"] * (self.splits > 1)
        return ", ".join(parts) + (f"; {self.then}" if self.then else "")


def chained(first: Plan, *later: Plan) -> Plan:
    return first._replace(then=chained(*later) if later else None)


class Kernel(NamedTuple):
    """What is compiled: a file of a back end's csrc/, a function in it, and macros."""

    file: str
    function: str
    macros: tuple[tuple[str, int | str], ...] = ()


class Address(NamedTuple):
    """In one of the call's tensors, or in "scratch", or in "counters"."""

    tensor: str
    offset: int = 0


class TensorMap(NamedTuple):
    """For Hopper's TMA: an array of 32-bit words with three axes, the fastest first."""

    base: Address
    sizes: tuple[int, int, int]
    pitches: tuple[int, int]  # in bytes
    box: tuple[int, int, int]


Scalar = int | float | Address | None  # u32, float, a pointer, or a null pointer
Argument = Scalar | tuple[Scalar, ...] | TensorMap  # a tuple is a struct


class Operands(NamedTuple):
    """Where a product's tensors are."""

    call: Call
    a: Address
    c: Address
    prefix: str = ""  # of the others' names; a layer's second product has one

    @property
    def weights(self) -> tuple[Address, Address]:
        return Address(f"{self.prefix}b"), Address(f"{self.prefix}scales")

    @property
    def bias(self) -> Address | None:
        return Address(f"{self.prefix}bias") if self.call.bias else None

    @property
    def rotation(self) -> Address | None:
        return Address(f"{self.prefix}rotation") if self.call.rotation else None

    @property
    def problem(self) -> tuple[Scalar, ...]:
        """The struct of that name in mxfp4.cuh."""
        call = self.call
        return self.a, *self.weights, self.c, call.a_pitch, call.m, call.n, call.k


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]  # on Hopper, the workgroups along z make a cluster
    arguments: tuple[Argument, ...]
    threads: int | None = None  # by default, the kernel's launch bound
    shared_bytes: int = 0  # beyond what the kernel declares


class Schedule(NamedTuple):
    launches: Sequence[Launch]
    scratch_bytes: int = 0  # which hold nothing from one call to the next
    counter_words: int = 0  # which are zero between calls


class Backend(Protocol):
    """What each chip's package defines. `units` is the GPU's number of compute units."""

    def candidates(self, call: Call, units: int) -> list[Plan]:
        """The plans worth timing, the likely fastest first. There are none if no kernel fits."""

    def variants(self, call: Call) -> Iterable[Plan]:
        """A plan for each kernel that a call with these options may come to need."""

    def schedule(self, call: Call, plan: Plan, units: int, a: Address, c: Address) -> Schedule:
        """The other tensors are named "b", "scales", "bias" and so on, as the operator has it."""


class Scratch:
    """Lays out the arrays that a schedule's launches hand to one another."""

    _ALIGNMENT = 256

    def __init__(self) -> None:
        self.bytes = 0

    def take(self, size: int) -> Address:
        start = self.bytes + -self.bytes % self._ALIGNMENT
        self.bytes = start + size
        return Address("scratch", start)


def kernel(file: str, function: str, **macros: int | str) -> Kernel:
    texts = ((name, int(it) if isinstance(it, bool) else it) for name, it in macros.items())
    return Kernel(file, function, tuple(texts))


def cdiv(x: int, y: int) -> int:
    return -(-x // y)
