"""One input of a case, and the judgement of what an entry makes of it."""

from pathlib import Path

import torch
from torch import Tensor

from mxfp4_mm._evaluator.cases import Case
from mxfp4_mm._formats import BLOCK
from mxfp4_mm._mismatch import mismatch
from mxfp4_mm._problem import reference, task

INPUT_NAMES = ("A", "B", "B_q", "B_shuffle", "B_scale_sh")
_WIDEST = 100  # as a power of two
# An entry can import `reference` too, so this is taken before any entry runs.
_UNTOUCHED = dict(vars(reference))


class WrongOutput(Exception):
    """The entry returned, but what it did is not what the problem asks."""


class Trial:
    def __init__(self, case: Case, device: str, wide: bool = False) -> None:
        _require_untouched_reference()
        self.case = case
        self.data = reference.generate_input(
            case.m, case.n, case.k, case.seed % 2**64, device=device
        )
        if wide:
            self.data = _widened(*self.data[:2])
        a, b, b_q, b_shuffle, b_scale_sh = (tensor.clone() for tensor in self.data)
        self._copy = a, b, b_q, b_shuffle, b_scale_sh
        self._accepted: Tensor | None = None

    def check(self, output: object, save_to: Path | None = None) -> None:
        _require_untouched_reference()
        # The reference is slow, and an entry's plans mostly give equal outputs.
        if self._accepted is None or mismatch(output, self._accepted, rtol=0, atol=0):
            right, why = reference.check_implementation(self._copy, output)
            if not right:
                raise WrongOutput(why + (self._save(output, save_to) if save_to else ""))
            assert isinstance(output, Tensor)
            self._accepted = output.detach().clone()
        for name, now, before in zip(INPUT_NAMES, self.data, self._copy, strict=True):
            if now.stride() != before.stride() or not torch.equal(_bytes(now), _bytes(before)):
                raise WrongOutput(f"the entry changed its input {name}")

    def _save(self, output: object, folder: Path) -> str:
        tensors = dict(zip(INPUT_NAMES, self._copy, strict=True))
        tensors["expected"] = reference.ref_kernel(self._copy)
        if type(output) is Tensor:
            tensors["output"] = output.detach()
        path = folder / f"wrong-{self.case.file_stem}.pt"
        torch.save({name: tensor.cpu() for name, tensor in tensors.items()}, path)
        return f"\nthe tensors are in {path}"


def _widened(a: Tensor, b: Tensor) -> task.input_t:
    """`randn` gives only three scales. Here each block of k has its own, which A's undoes."""
    blocks = torch.arange(a.shape[1], device=a.device) // BLOCK
    exponents = (blocks * 37 + _WIDEST) % (2 * _WIDEST + 1) - _WIDEST
    powers = (exponents.int() + 127 << 23).view(torch.float32)  # a GPU's pow may not be exact
    a, b = (a / powers).bfloat16(), (b * powers).bfloat16()
    a[0::3, :BLOCK], a[1::3, :BLOCK] = torch.finfo(torch.bfloat16).tiny, 0  # below every scale
    return reference._with_weights(a, b)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)


def _require_untouched_reference() -> None:
    for name, value in _UNTOUCHED.items():
        if getattr(reference, name, None) is not value:
            raise WrongOutput(f"the entry changed reference.{name}, which judges it")
