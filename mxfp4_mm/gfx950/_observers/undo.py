"""Keeps what a launch overwrites, so that it can be run again."""

from __future__ import annotations

import numpy as np

from .._machine.events import GlobalAccess, Observer, Use
from .._machine.regions import Region
from .._machine.selection import Array, Selection


class Undo(Observer):
    def __init__(self) -> None:
        self._before: dict[Region, Array] = {}

    def global_access(self, waves: Selection, access: GlobalAccess) -> None:
        if access.use is not Use.READ:
            for part in access.parts:
                if part.region not in self._before:
                    self._before[part.region] = part.region.content.data.copy()

    def written(self) -> list[Array]:
        return [region.content.data for region in self._before]

    def results(self) -> dict[Region, Array]:
        return {region: region.content.data.copy() for region in self._before}

    def restore(self) -> None:
        # Backwards, since regions may overlap and the first copy is then the true one.
        for region, content in reversed(self._before.items()):
            np.copyto(region.content.data, content)
        self._before.clear()
