"""Work that plain torch does here, where the runner has a library's kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from mxfp4_mm.gfx950 import not_emulated


@dataclass(frozen=True)
class Served:
    stand_ins: set[str] = field(default_factory=set)
    """The names of what has run as plain torch, and not as gfx950 code. It may be cleared."""


_records: list[Served] = []


@contextmanager
def serving() -> Iterator[Served]:
    _records.append(Served())
    try:
        yield _records[-1]
    finally:
        _records.pop()


def compute(
    name: str,
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    """Fills the outputs with `function(*inputs)`, as what torch's modes take for one operation.

    So the emulator counts it as one launch, and a graph can capture it.
    """

    def operation(*tensors: Tensor, out: Sequence[Tensor]) -> None:
        if has_torch_function(tensors):
            handle_torch_function(operation, tensors, *tensors, out=out)
            return
        for record in _records:
            record.stand_ins.add(name)
        try:
            for output, result in zip(out, function(*tensors), strict=True):
                output.copy_(result)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            # A kernel checks less than torch does, so only running it tells what would happen.
            raise not_emulated(
                f"the stand-in for {name} cannot take these operands ({error}). If they are as "
                "meant, give --aiter a checkout of ROCm/aiter (the runner has commit f3be04a)"
            ) from None

    operation.__name__ = name
    operation.is_one_launch = True  # type: ignore[attr-defined]
    operation(*inputs, out=tuple(outputs))
