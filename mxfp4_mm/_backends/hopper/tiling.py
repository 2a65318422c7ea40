"""How blocks share out the tiles of a dense product, as Dense in schedulers.cuh has it."""

from typing import NamedTuple

from ..call import Call
from ..plan import Plan, Scalar, cdiv
from .launches import divided, divisors

_STRIP = 8  # tiles


class Tiling(NamedTuple):
    across: int
    down: int
    strip: int  # its height, in tiles
    blocks: int  # for each split of k

    @property
    def band(self) -> int:
        """The height in tiles of the strips in which the blocks start."""
        return cdiv(self.blocks, self.strip * self.across) * self.strip

    def from_scratch(self, k_tiles: int, head: int) -> int:
        """How many of a split's k-tiles are read from there. Only later tiles read its head."""
        has_later_tiles = self.blocks < self.across * self.down
        return k_tiles if has_later_tiles else max(k_tiles - head, 0)

    @property
    def argument(self) -> tuple[Scalar, ...]:
        whole, rest = divmod(self.down, self.strip)
        words = divisors(self.strip * self.across, self.strip, rest or self.strip)
        return self.across * self.down, self.down, whole, *words


def tiling_of(call: Call, plan: Plan, units: int) -> Tiling:
    """Blocks start on few rows, in even rounds, as they must wait for the rows to be prepared.

    On a wide layer the tiles of one row would share no weights in L2, so they go down strips. So do
    clusters, which measured up to 7% faster that way.
    """
    across, down = cdiv(call.n, plan.columns), cdiv(call.m, plan.rows)
    tiles, resident = across * down, int(plan.options[0] if plan.options else 1)
    if divided(call, plan)[1] > 1:
        return Tiling(across, down, _STRIP, tiles)
    blocks = min(tiles, units * resident) if resident > 1 else cdiv(tiles, cdiv(tiles, units))
    return Tiling(across, down, _STRIP if 2 * across > units else 1, blocks)
