"""What the emulator raises when a kernel misbehaves."""

from __future__ import annotations

from ._assembly import Instruction


class KernelFault(Exception):
    """A kernel did something that is wrong, or only right by luck, on an MI355X.

    `kind` is one of "out of bounds", "write to an input", "missing wait", "LDS race",
    "missing wait states", "stuck barrier", "endless kernel", "trap" and "unsupported".
    """

    kind: str
    kernel: str
    instruction: str
    workgroup: tuple[int, int, int]
    wave: int
    lane: int
    source: str | None
    tensor: str | None


class Violation(Exception):
    """A fault as a check sees it. The executor adds the kernel, the workgroup and the wave.

    `row` counts among the waves that execute the instruction together.
    """

    instruction: Instruction | None = None
    """Set by checks that look ahead of the instruction being executed."""

    def __init__(
        self, kind: str, why: str, row: int = 0, lane: int | None = None, tensor: str | None = None
    ) -> None:
        super().__init__(why)
        self.kind, self.row, self.lane, self.tensor = kind, row, lane, tensor


def unsupported(what: str) -> Violation:
    return Violation("unsupported", f"the emulator does not implement {what}")
