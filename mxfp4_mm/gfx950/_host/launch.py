"""Hands a launch to the chip, with what only the host can give it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from .._dispatch import Dispatch
from .._fault import KernelFault
from .._span import Span
from . import current, placement, pointers, queues
from .printing import Printout


def launch(stream: int, dispatch: Dispatch) -> None:
    queues.enqueue(stream, lambda: _run(dispatch))


def _run(dispatch: Dispatch) -> None:
    # A pointer that the chip cannot follow is harmless until the kernel does follow it.
    stray = {
        name: "points to host memory" if span.alive else "was freed before the graph's replay"
        for _, name, span in dispatch.pointers
        if not (span.alive and placement.reachable(span))
    }
    usable = [pointer for pointer in dispatch.pointers if pointer[1] not in stray]
    printout = Printout(replace(dispatch, pointers=usable, find=_find))
    try:
        current.device().submit(printout.dispatch)
    except KernelFault as fault:
        printout.show(errors=False)
        _explain(fault, printout.assertion(), stray)
        current.recorded(fault)
        raise
    printout.show(errors=True)


def _find(address: int) -> Span | None:
    span = pointers.search(address)
    return span if span and placement.reachable(span) else None


def _explain(fault: KernelFault, assertion: str | None, stray: Mapping[str, str]) -> None:
    notes = [assertion] if assertion else []
    if fault.kind == "out of bounds" and fault.tensor is None:
        notes += [f"{name} {why}" for name, why in stray.items()]
    fault.args = ("; ".join([str(fault), *notes]),)
