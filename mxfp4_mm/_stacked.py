"""One packed weight for each expert."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from mxfp4_mm import _formats
from mxfp4_mm._formats import BLOCK
from mxfp4_mm._weight import Packed

Quantized = tuple[Tensor, Tensor]  # unshuffled codes and scales


class Stacked(NamedTuple):
    """`Packed`, for weights [experts, n, k]. It never unpacks more than one expert at a time."""

    n: int
    k: int
    b_shuffle: Tensor
    b_scale_sh: Tensor
    rotation: Tensor | None = None
    parts: int = 1  # 2 if gate's rows and up's are each padded on their own
    is_transposed: bool = False  # whether the plain weight is [experts, k, n]

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = (self.k, self.n) if self.is_transposed else (self.n, self.k)
        return len(self.b_shuffle), *sizes

    def holding(self, experts: Iterable[Quantized], device: torch.device) -> Self:
        """New tensors of our shapes, filled with each expert's codes and scales in turn."""
        b_shuffle, b_scale_sh = (torch.empty_like(x, device=device) for x in self[2:4])
        for index, (codes, scales) in enumerate(experts):
            rows = (self.padded(x.view(torch.uint8).to(device), 0) for x in (codes, scales))
            packed = Packed.from_quantized(*rows, self.k)  # type: ignore[call-arg,arg-type]
            b_shuffle[index], b_scale_sh[index] = packed.b_shuffle, packed.b_scale_sh
        return self._replace(b_shuffle=b_shuffle, b_scale_sh=b_scale_sh)

    def padded(self, x: Tensor, axis: int) -> Tensor:
        """Add zeros to an axis of length n, where the packed weight has its rows of padding."""
        if not (missing := (self.b_shuffle.shape[1] - self.n) // self.parts):
            return x
        parts = x.movedim(axis, -1).unflatten(-1, (self.parts, -1))
        return nn.functional.pad(parts, (0, missing)).flatten(-2).movedim(-1, axis)

    def unpadded(self, x: Tensor, axis: int) -> Tensor:
        parts = x.unflatten(axis, (self.parts, -1))
        return parts.narrow(axis + 1, 0, self.n // self.parts).flatten(axis, axis + 1)

    def expert(self, index: int) -> Packed:
        """A view of one expert's weight, with our rows of padding."""
        tensors = self.b_shuffle[index], self.b_scale_sh[index]
        return Packed(self.b_shuffle.shape[1], self.k, *tensors, self.rotation)

    def to_quantized(self) -> Quantized:
        count, blocks = len(self.b_shuffle), -(-self.k // BLOCK)
        codes, scales = (
            self.b_shuffle.new_empty((count, self.n, width))
            for width in (blocks * BLOCK // 2, blocks)
        )
        for index in range(count):
            own = self.expert(index).to_quantized()
            codes[index], scales[index] = (self.unpadded(x, 0) for x in own)
        return _formats.mark(codes, shuffled=False), _formats.mark(scales, shuffled=False)

    def decode(self, dtype: torch.dtype) -> Tensor:
        values = self.b_shuffle.new_empty(self.shape, dtype=dtype)
        for index, own in enumerate(values.mT if self.is_transposed else values):
            own.copy_(self.unpadded(self.expert(index).decode(dtype), 0))
        return values

    def store(self, values: Tensor) -> None:
        """As `Packed.store`. If one expert's values cannot be held, no expert changes."""
        new = self._replace(b_shuffle=self.b_shuffle.clone(), b_scale_sh=self.b_scale_sh.clone())
        for index, own in enumerate(values.mT if self.is_transposed else values):
            new.expert(index).store(self.padded(own, 0))
        self.b_shuffle.copy_(new.b_shuffle)
        self.b_scale_sh.copy_(new.b_scale_sh)

    def has_empty_padding(self) -> bool:
        is_padding = ~self.padded(self.b_shuffle.new_ones(self.n, dtype=torch.bool), 0)
        has_rows = self.b_shuffle.shape[1] != self.n
        return all(
            own.has_empty_padding()
            and not (has_rows and _formats.unshuffle_weight(own.b_shuffle)[is_padding].any())
            for own in map(self.expert, range(len(self.b_shuffle)))
        )


torch.serialization.add_safe_globals([Stacked])
