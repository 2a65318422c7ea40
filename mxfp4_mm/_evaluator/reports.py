"""The results of the four official modes, for a person or for the leaderboard's service."""

import base64
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import geometric_mean
from typing import TextIO

from mxfp4_mm._evaluator import terminal
from mxfp4_mm._evaluator.cases import Case
from mxfp4_mm._evaluator.chips import Chip
from mxfp4_mm._evaluator.session import Counts
from mxfp4_mm._evaluator.timing import Stats

# The service reads its pipe only after we exit, so a run must write under the pipe's 64 KiB.
_MAX_ERROR_CHARACTERS = 4000
COUNT_UNIT = "instructions on the busiest CU (a count, not a time)"


@dataclass(frozen=True)
class Outcome:
    """What became of one case."""

    error: str | None = None
    plan: str = ""
    stats: Stats | None = None
    counts: Counts | None = None
    profile: str = ""


def label(index: int, cases: Sequence[Case]) -> str:
    case, total = cases[index], str(len(cases))
    return f"[{index + 1:{len(total)}}/{total}] m={case.m:<4} n={case.n:<5} k={case.k:<5}"


def say_verdict(failed: int, total: int, chip: Chip) -> None:
    verdict = f"FAILED: {failed} of {total}" if failed else f"passed: {total} of {total}"
    terminal.say(f"{verdict} cases{', emulated' if chip.emulated else ''}")


class HumanReport:
    def __init__(self, cases: Sequence[Case], chip: Chip) -> None:
        self._cases, self._chip = cases, chip

    def begin(self, index: int) -> None:
        terminal.progress(label(index, self._cases))

    def end(self, index: int, outcome: Outcome) -> None:
        if outcome.error is not None:
            result = "FAIL"
        elif stats := outcome.stats:
            result = (
                f"{stats.mean / 1e3:7.2f} +- {stats.err / 1e3:.2f} us  best {stats.best / 1e3:6.2f}"
                f"  {self._cases[index].compulsory_bytes / stats.mean:5.0f} GB/s"
            )
        else:
            result = outcome.counts.summary if outcome.counts else "pass"
        terminal.say(f"{label(index, self._cases)} {result}  {outcome.plan}".rstrip())
        if text := outcome.error or outcome.profile:
            terminal.say_indented(text)

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        times = [outcome.stats.mean for outcome in outcomes if outcome.stats]
        counts = [outcome.counts.instructions for outcome in outcomes if outcome.counts]
        if len(times) == len(outcomes):
            terminal.say(f"geomean: {geometric_mean(times) / 1e3:.2f} us")
        if len(counts) == len(outcomes) and all(counts):
            terminal.say(f"geomean: {geometric_mean(counts):,.0f} {COUNT_UNIT}")
        failed = sum(outcome.error is not None for outcome in outcomes)
        say_verdict(failed, len(outcomes), self._chip)


class ProtocolReport:
    """`key: value` lines on the descriptor that POPCORN_FD names."""

    def __init__(self, cases: Sequence[Case], chip: Chip, mode: str, file: TextIO) -> None:
        self._cases, self._chip, self._mode, self._file = cases, chip, mode, file
        self._kind = "test" if mode == "test" else "benchmark"
        self._write(f"{self._kind}-count", len(cases))

    def begin(self, index: int) -> None:
        self._write(f"{self._kind}.{index}.spec", self._cases[index].spec)

    def end(self, index: int, outcome: Outcome) -> None:
        fields: dict[str, object] = asdict(outcome.stats) if outcome.stats else {}
        emulated = self._chip.description if self._chip.emulated else ""
        if outcome.error is not None:
            fields = {"status": "fail", "error": _shorten(_one_line(outcome.error))}
        elif self._mode == "test":
            fields = {"status": "pass", "message": emulated} if emulated else {"status": "pass"}
        if self._mode == "profile":  # the service expects a report of a failed case too
            text = f"{emulated}\n{_shorten(outcome.error or '')}{outcome.profile}".lstrip("\n")
            report = "\n".join(map(terminal.printable, text.split("\n")))
            fields["report"] = base64.b64encode(report.encode(), b"+*").decode()
        for name, value in fields.items():
            self._write(f"{self._kind}.{index}.{name}", value)

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        self._write("check", "pass" if all(each.error is None for each in outcomes) else "fail")

    def _write(self, key: str, value: object) -> None:
        print(f"{key}: {value}", file=self._file, flush=True)


def _one_line(text: str) -> str:
    """`text` in ASCII, a line break as the two characters that the service shows as one."""
    return terminal.printable(text).encode("ascii", "backslashreplace").decode()


def _shorten(text: str) -> str:
    half = _MAX_ERROR_CHARACTERS // 2
    return text if len(text) <= _MAX_ERROR_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
