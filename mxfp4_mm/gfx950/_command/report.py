"""What a run came to: its exit status, a few lines for a person, and a record for a program."""

from __future__ import annotations

import re
import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import torch

from .journal import Event

FAULT, LIMIT = 112, 2

_LISTED = 12
_LISTS = {"faults": "fault", "limits": "limit", "warnings": "warning"}
_LARGEST = ("vector_registers", "lds_bytes", "spills")


def record(events: Sequence[Event], program_status: int) -> dict[str, Any]:
    """`program_status` is negative for a signal."""
    of_kind, launches = defaultdict(list), defaultdict(list)
    for event in events:
        of_kind[event["event"]].append(event)
    for launch in of_kind["launch"]:
        launches[launch["kernel"]].append(launch)
    status = program_status if program_status >= 0 else 128 - program_status
    # Skipped tests must not hide that others failed.
    only_skipped = status and all(limit["test"] for limit in of_kind["limit"])
    if of_kind["fault"]:
        status = FAULT
    elif of_kind["limit"] and not only_skipped:
        status = LIMIT
    return {
        "status": status,
        "program_status": program_status,
        "kernels": [_kernel(*item) for item in launches.items()],
        **{name: _distinct(of_kind[kind]) for name, kind in _LISTS.items()},
        "uncompiled": bool(of_kind["uncompiled"]),
    }


def _kernel(symbol: str, launches: Sequence[Event]) -> dict[str, Any]:
    name = torch._C._demangle(symbol) if symbol.startswith("_Z") else symbol
    chosen = [it for it in launches if not it["timed"]] or launches  # not a tuner's losers
    return {
        "kernel": re.sub(r"^void |\([^()]*\)$", "", name),
        "launches": len(launches),
        "timed_launches": sum(it["timed"] for it in launches),
        "instructions": sum(it["instructions"] for it in launches),
        **{fact: max(it[fact] for it in chosen) for fact in _LARGEST},
        "estimated_us": [it["estimated_us"] for it in chosen if it["estimated_us"] is not None],
    }


def _distinct(events: Sequence[Event]) -> list[Event]:
    distinct = {(it["message"], it["test"]): it for it in events}.values()
    return [{key: it[key] for key in it if key not in ("event", "process")} for it in distinct]


def text(run: dict[str, Any]) -> str:
    """The program chose some of these words, so its control characters are spelt out."""
    lines = "\n".join(_lines(run)).expandtabs()
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in lines)


def _lines(run: dict[str, Any]) -> Iterator[str]:
    counts = {"launches": sum(kernel["launches"] for kernel in run["kernels"])}
    counts |= {name: len(run[name]) for name in _LISTS if run[name] or name != "limits"}
    yield "virtual MI355X: " + ", ".join(_counted(*item) for item in counts.items())
    kernels = sorted(run["kernels"], key=lambda it: -it["instructions"])
    yield from _shortened([_kernel_line(kernel) for kernel in kernels])
    if any(kernel["estimated_us"] for kernel in kernels):
        yield "  Times are a model's estimates of one launch with cold caches, not measurements."
    for name, word in _LISTS.items():
        yield from _shortened([_message(word, event) for event in run[name]])
    if not kernels and not run["faults"]:
        yield "  No kernel ran, so nothing was checked. torch's own operations run on the CPU."
    if run["uncompiled"]:
        yield "  torch.compile ran uncompiled: no kernel of its own was built or checked."
    if (number := -run["program_status"]) > 0:
        yield f"  The program was ended by signal {number} ({signal.strsignal(number)})."


def _counted(plural: str, count: int) -> str:
    return f"{count:,} {re.sub('(?<=ch)es$|s$', '', plural) if count == 1 else plural}"


def _kernel_line(kernel: dict[str, Any]) -> str:
    line = f"  {kernel['kernel']}: {_counted('launches', kernel['launches'])}"
    if timed := kernel["timed_launches"]:
        line += f" ({timed:,} for a tuner or a benchmark)"
    line += f", {kernel['vector_registers']} VGPRs, {kernel['lds_bytes']:,} bytes of LDS"
    if kernel["spills"]:
        line += f", {_counted('spills', kernel['spills'])}"
    if times := kernel["estimated_us"]:
        least, most = f"{min(times):.2f}", f"{max(times):.2f}"
        line += f", estimated {fmean(times):.2f} us" + f" ({least} to {most})" * (least != most)
    return line


def _message(word: str, event: Event) -> str:
    where = f" in {event['test']}" if event["test"] else ""
    return f"  {word}{where}: {event['message'].rstrip()}".replace("\n", "\n    ")


def _shortened(lines: list[str]) -> list[str]:
    more = f"  ... and {len(lines) - _LISTED:,} more, which --json lists"
    return lines if len(lines) <= _LISTED else [*lines[:_LISTED], more]
