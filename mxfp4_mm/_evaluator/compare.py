"""`compare`: two entries side by side, each in a process of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from mxfp4_mm._evaluator import terminal
from mxfp4_mm._evaluator.cases import Case
from mxfp4_mm._evaluator.reports import COUNT_UNIT, label, say_verdict
from mxfp4_mm._evaluator.session import Session
from mxfp4_mm._evaluator.timing import paired_ratio
from mxfp4_mm._evaluator.worker import EntryFailure, Worker

_PAIRS = 100


@dataclass(frozen=True)
class _Ratio:
    """B's cost over A's, with its standard error if it was timed."""

    value: float
    error: float | None = None

    def __str__(self) -> str:
        if self.error is None:
            return f"B/A {self.value:.3f}" if math.isfinite(self.value) else "B/A undefined"
        noise = 2 * self.error
        verdict = "B is faster" if self.value < 1 else "A is faster"
        if abs(self.value - 1) <= noise:
            verdict = "within the noise"
        return f"B/A {self.value:.3f} +- {noise:.3f}  {verdict}"


def compare(cases: Sequence[Case], a: Worker, b: Worker) -> bool:
    """Print a line a case, then the geomean. Return whether both entries passed every case."""
    ratios = []
    terminal.say(f"unit:  {COUNT_UNIT if a.chip.emulated else 'us; +- is two standard errors'}")
    for index, case in enumerate(cases):
        terminal.progress(label(index, cases))
        try:
            for worker in (a, b):
                worker.run(Session.prepare, case)
            costs, ratio = _count(a, b) if a.chip.emulated else _time(a, b)
        except EntryFailure as failure:
            terminal.say(f"{label(index, cases)} FAIL  {failure.entry}")
            terminal.say_indented(str(failure))
        else:
            terminal.say(f"{label(index, cases)} {costs}  {ratio}")
            ratios.append(ratio)
    if len(ratios) == len(cases):
        terminal.say(f"geomean: {_geomean(ratios)}")
    say_verdict(len(cases) - len(ratios), len(cases), a.chip)
    return len(ratios) == len(cases)


def _count(a: Worker, b: Worker) -> tuple[str, _Ratio]:
    of_a, of_b = (worker.run(Session.count, False).instructions for worker in (a, b))
    return f"A {of_a:7,}  B {of_b:7,}", _Ratio(of_b / of_a if of_a and of_b else math.nan)


def _time(a: Worker, b: Worker) -> tuple[str, _Ratio]:
    times: dict[Worker, list[float]] = {a: [], b: []}
    for pair in range(1 + _PAIRS):
        for worker in (a, b) if pair % 2 else (b, a):  # neither always follows the other
            times[worker].append(worker.run(Session.time_once))
    of_a, of_b = times[a][1:], times[b][1:]  # the first pair warms up
    costs = f"A {sum(of_a) / _PAIRS / 1e3:7.2f}  B {sum(of_b) / _PAIRS / 1e3:7.2f}"
    return costs, _Ratio(*paired_ratio(of_a, of_b))


def _geomean(ratios: Sequence[_Ratio]) -> _Ratio:
    value = geometric_mean([ratio.value for ratio in ratios])
    relative = [ratio.error / ratio.value for ratio in ratios if ratio.error is not None]
    return _Ratio(value, value * math.hypot(*relative) / len(ratios) if relative else None)
