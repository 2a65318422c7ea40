"""Each rank's share of a weight that transformers splits over several."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from mxfp4_mm._formats import BLOCK

Runs = list[slice]


class Share(NamedTuple):
    """For each axis of a tensor, the runs of indices that this rank holds."""

    axes: tuple[Runs, ...]

    @classmethod
    def of(cls, parameter: Any) -> Self:
        """Read it from a parameter on the meta device, which is a DTensor if it is split."""
        axes = [torch.arange(size, device="cpu") for size in parameter.shape]
        for mesh_axis, placement in enumerate(getattr(parameter, "placements", ())):
            if hasattr(placement, "dim"):
                mesh = parameter.device_mesh
                ranks, rank = mesh.size(mesh_axis), mesh.get_local_rank(mesh_axis)
                # Joined layers, such as gate and up, are each split on their own.
                parts = axes[placement.dim].chunk(getattr(placement, "split_factor", 1))
                lengths = [-(-len(part) // ranks) for part in parts]
                own = [x[rank * n : (rank + 1) * n] for x, n in zip(parts, lengths, strict=True)]
                axes[placement.dim] = torch.cat(own)
        return cls(tuple(map(_runs, axes)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(run.stop - run.start for run in runs) for runs in self.axes)

    def require_whole_blocks(self, name: str, k: int, block: int = BLOCK) -> None:
        """Raise unless the last axis, of length k, is cut only between blocks."""
        if not all(self.shape):
            raise ValueError(f"{name} is too small to split: one rank would get none of it")
        edges = {edge for run in self.axes[-1] for edge in (run.start, run.stop)} - {k}
        if cut := sorted(edge for edge in edges if edge % block):
            kind = "block" if block == BLOCK else "rotation"
            raise ValueError(
                f"{name} cannot be split over this many ranks: a cut at {cut[0]} of its {k} inputs "
                f"would fall inside a {kind} of {block} values"
            )

    def packed(self, items_per_block: int) -> Self:
        """The same share of codes, with 16 items to a block, or of scales, with 1."""
        last = [
            slice(run.start // BLOCK * items_per_block, -(-run.stop // BLOCK) * items_per_block)
            for run in self.axes[-1]
        ]
        return type(self)((*self.axes[:-1], last))

    def take(self, source: Any, *index: slice) -> Tensor:
        """Read the share, and no more, from a tensor or from a slice of safetensors."""
        if len(index) == len(self.axes):
            return source[index]
        parts = [self.take(source, *index, run) for run in self.axes[len(index)]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, len(index))

    def put(self, whole: Tensor, values: Tensor) -> None:
        """Undo `take`."""
        indices = [torch.cat([torch.arange(r.start, r.stop) for r in runs]) for runs in self.axes]
        whole[torch.meshgrid(indices, indexing="ij")] = values


def _runs(indices: Tensor) -> Runs:
    starts = (indices.diff() != 1).nonzero().flatten() + 1
    return [slice(int(x[0]), int(x[-1]) + 1) for x in indices.tensor_split(starts) if len(x)]
