"""`compare`: two entries side by side, each in a process of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

from mxfp4_mm._evaluator import terminal
from mxfp4_mm._evaluator.cases import Case
from mxfp4_mm._evaluator.modes import attempt
from mxfp4_mm._evaluator.outcome import Outcome, Status, worst
from mxfp4_mm._evaluator.reports import ESTIMATE_UNIT, WORDS, label, say_remarks, say_verdict
from mxfp4_mm._evaluator.session import Session
from mxfp4_mm._evaluator.timing import Stats, paired_ratio
from mxfp4_mm._evaluator.worker import EntryFailure, Worker

_PAIRS = 100


@dataclass(frozen=True)
class _Ratio:
    """B's time over A's. Within `margin` of 1, it names no winner."""

    value: float
    margin: float
    estimated: bool
    rough: frozenset[str] = frozenset()
    """Which of A and B have a rough cost. It can be too low by any amount, so they cannot win."""

    def __str__(self) -> str:
        lower = "B" if self.value < 1 else "A"
        verdict = f"{lower} is faster" + " by estimate" * self.estimated
        if abs(self.value - 1) <= self.margin:
            verdict = "within the model's error" if self.estimated else "within the noise"
        elif lower in self.rough:
            verdict = f"no winner: {lower}'s estimate is rough"
        return f"B/A {self.value:.3f} +- {self.margin:.3f}  {verdict}"


def compare(cases: Sequence[Case], a: Worker, b: Worker) -> list[tuple[Outcome, Outcome]]:
    """Print a line a case, then the geomean."""
    ratios, pairs = [], []
    unit = f"{ESTIMATE_UNIT}; +- is the model's" if a.chip.emulated else "us; +- is two standard"
    terminal.say(f"unit:  {unit} {'mean error' if a.chip.emulated else 'errors'}")
    for index, case in enumerate(cases):
        terminal.progress(label(index, cases))
        outcomes = {worker: attempt(worker, partial(_prepare, worker, case)) for worker in (a, b)}
        passed = all(outcome.status is Status.PASS for outcome in outcomes.values())
        if passed and (ratio := _estimate(outcomes) if a.chip.emulated else _time(outcomes)):
            of_a, of_b = map(_microseconds, outcomes.values())
            terminal.say(f"{label(index, cases)} A {of_a:7.2f}  B {of_b:7.2f}  {ratio}")
            ratios.append(ratio)
        for worker, outcome in outcomes.items():
            if outcome.status is not Status.PASS:
                terminal.say(f"{label(index, cases)} {WORDS[outcome.status]}  {worker.entry}")
                terminal.say_indented(outcome.error)
            say_remarks(outcome, f"{'A' if worker is a else 'B'}: ")
        pairs.append((outcomes[a], outcomes[b]))
    if len(ratios) == len(cases):
        terminal.say(f"geomean: {_geomean(ratios)}")
    say_verdict([worst([first.status, second.status]) for first, second in pairs], a.chip)
    return pairs


def _prepare(worker: Worker, case: Case) -> Outcome:
    outcome = Outcome(plan=worker.run(Session.prepare, case))
    if worker.chip.emulated:
        outcome.emulated = worker.run(Session.call_again, estimate=True)
    return outcome


def _microseconds(outcome: Outcome) -> float:
    if outcome.stats:
        return outcome.stats.mean / 1e3
    assert outcome.estimate
    return outcome.estimate.microseconds


def _estimate(outcomes: dict[Worker, Outcome]) -> _Ratio:
    a, b = outcomes.values()
    assert a.estimate and b.estimate
    margin = max(a.estimate.error, b.estimate.error)
    rough = frozenset(name for name, it in (("A", a.estimate), ("B", b.estimate)) if it.rough)
    return _Ratio(_microseconds(b) / _microseconds(a), margin, estimated=True, rough=rough)


def _time(outcomes: dict[Worker, Outcome]) -> _Ratio | None:
    a, b = outcomes
    times: dict[Worker, list[float]] = {a: [], b: []}
    for pair in range(1 + _PAIRS):
        for worker in (a, b) if pair % 2 else (b, a):  # neither always follows the other
            try:
                times[worker].append(worker.run(Session.time_once))
            except EntryFailure as failure:
                outcomes[worker] = Outcome(failure.status, str(failure))
                return None
    of_a, of_b = times[a][1:], times[b][1:]  # the first pair warms up
    outcomes[a].stats, outcomes[b].stats = Stats.of(of_a), Stats.of(of_b)
    value, error = paired_ratio(of_a, of_b)
    return _Ratio(value, 2 * error, estimated=False)


def _geomean(ratios: Sequence[_Ratio]) -> _Ratio:
    value = geometric_mean([ratio.value for ratio in ratios])
    if ratios[0].estimated:  # the model may err alike on every shape, so nothing averages out
        rough = frozenset(name for ratio in ratios for name in ratio.rough)
        return _Ratio(value, max(ratio.margin for ratio in ratios), estimated=True, rough=rough)
    relative = math.hypot(*(ratio.margin / ratio.value for ratio in ratios))
    return _Ratio(value, value * relative / len(ratios), estimated=False)
