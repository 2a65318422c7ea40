"""The results of the four official modes, for a person or for the leaderboard's service."""

import base64
from collections.abc import Sequence
from dataclasses import asdict
from statistics import geometric_mean
from typing import TextIO

from mxfp4_mm._evaluator import terminal
from mxfp4_mm._evaluator.cases import Case
from mxfp4_mm._evaluator.chips import Chip
from mxfp4_mm._evaluator.outcome import Estimated, Outcome, Status, worst

ESTIMATE_UNIT = "us, estimated by a model of the MI355X and not measured"
WORDS = {Status.PASS: "pass", Status.NOT_EMULATED: "no verdict", Status.FAIL: "FAIL"}


def label(index: int, cases: Sequence[Case]) -> str:
    case, total = cases[index], str(len(cases))
    return f"[{index + 1:{len(total)}}/{total}] m={case.m:<4} n={case.n:<5} k={case.k:<5}"


def say_verdict(statuses: Sequence[Status], chip: Chip) -> None:
    status = worst(statuses)
    word = {Status.PASS: "passed", Status.NOT_EMULATED: "no verdict", Status.FAIL: "FAILED"}[status]
    line = f"{word}: {statuses.count(status)} of {len(statuses)} cases"
    line += ", emulated" * chip.emulated
    terminal.say(line + "; the limit is ours, not the entry's" * (status is Status.NOT_EMULATED))


def say_remarks(outcome: Outcome, prefix: str = "") -> None:
    for warning in outcome.remarks.warnings:
        terminal.say_indented(f"{prefix}warning: {warning}")
    if names := ", ".join(outcome.remarks.stand_ins):
        terminal.say_indented(f"{prefix}by stand-ins, and not executed as gfx950 code: {names}")
    if outcome.estimate and (names := ", ".join(dict.fromkeys(outcome.estimate.rough))):
        terminal.say_indented(f"{prefix}estimated only roughly, and likely too low: {names}")


def _with_doubts(estimate: Estimated) -> str:
    low, high = estimate.range
    return f"{estimate.microseconds:.2f} us +- {estimate.error:.1%}, range {low:.2f} to {high:.2f}"


class HumanReport:
    def __init__(self, cases: Sequence[Case], chip: Chip) -> None:
        self._cases, self._chip = cases, chip

    def begin(self, index: int) -> None:
        self.progress(index, "")

    def progress(self, index: int, doing: str) -> None:
        terminal.progress(f"{label(index, self._cases)} {doing}".rstrip())

    def end(self, index: int, outcome: Outcome) -> None:
        result, details = WORDS[outcome.status], [outcome.error, outcome.profile]
        if stats := outcome.stats:
            result = (
                f"{stats.mean / 1e3:7.2f} +- {stats.err / 1e3:.2f} us  best {stats.best / 1e3:6.2f}"
                f"  {self._cases[index].compulsory_bytes / stats.mean:5.0f} GB/s"
            )
        elif outcome.emulated and (estimate := outcome.estimate):
            result = f"estimated {_with_doubts(estimate)}"
            counts = outcome.emulated
            details.insert(0, counts.detail if outcome.profile else counts.summary)
        forced = f"(also passed, {outcome.forced})" if outcome.forced else ""
        parts = filter(None, (result, outcome.plan, forced))
        terminal.say(f"{label(index, self._cases)} {'  '.join(parts)}")
        for text in filter(None, details):
            terminal.say_indented(text)
        say_remarks(outcome)

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        times = [outcome.stats.mean for outcome in outcomes if outcome.stats]
        estimates = [outcome.estimate for outcome in outcomes if outcome.estimate]
        if len(times) == len(outcomes):
            terminal.say(f"geomean: {geometric_mean(times) / 1e3:.2f} us")
        if len(estimates) == len(outcomes):
            terminal.say(
                f"geomean: estimated {_with_doubts(Estimated.geomean(estimates))} (not a measured "
                "time; +- is the model's mean error, and the range is over its plausible constants)"
            )
        say_verdict([outcome.status for outcome in outcomes], self._chip)


class ProtocolReport:
    """`key: value` lines on the descriptor that POPCORN_FD names."""

    def __init__(self, cases: Sequence[Case], chip: Chip, mode: str, file: TextIO) -> None:
        self._cases, self._chip, self._mode, self._file = cases, chip, mode, file
        self._kind = "test" if mode == "test" else "benchmark"
        self._write(f"{self._kind}-count", len(cases))

    def begin(self, index: int) -> None:
        self._write(f"{self._kind}.{index}.spec", self._cases[index].spec)

    def progress(self, index: int, doing: str) -> None:
        """The service has no line for it."""

    def end(self, index: int, outcome: Outcome) -> None:
        fields: dict[str, object] = asdict(outcome.stats) if outcome.stats else {}
        emulated = self._chip.description if self._chip.emulated else ""
        if outcome.status is Status.FAIL:
            fields = {"status": "fail", "error": terminal.shortened(_one_line(outcome.error))}
        elif outcome.status is Status.NOT_EMULATED:  # the protocol has only pass and fail
            fields = {"message": terminal.shortened(_one_line(f"no verdict: {outcome.error}"))}
        elif self._mode == "test":
            fields = {"status": "pass", "message": emulated} if emulated else {"status": "pass"}
        if self._mode == "profile":  # the service expects a report of a failed case too
            # Counts alone: an estimate must never reach the service.
            profile = outcome.emulated.detail if outcome.emulated else outcome.profile
            text = f"{emulated}\n{terminal.shortened(outcome.error)}{profile}".lstrip("\n")
            report = "\n".join(map(terminal.printable, text.split("\n")))
            fields["report"] = base64.b64encode(report.encode(), b"+*").decode()
        for name, value in fields.items():
            self._write(f"{self._kind}.{index}.{name}", value)

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        if (status := worst([each.status for each in outcomes])) is not Status.NOT_EMULATED:
            self._write("check", status.value)

    def _write(self, key: str, value: object) -> None:
        print(f"{key}: {value}", file=self._file, flush=True)


def _one_line(text: str) -> str:
    """`text` in ASCII, a line break as the two characters that the service shows as one."""
    return terminal.printable(text).encode("ascii", "backslashreplace").decode()
