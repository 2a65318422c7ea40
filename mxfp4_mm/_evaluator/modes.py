"""The four official modes: test, benchmark, leaderboard and profile."""

from collections.abc import Sequence
from typing import TextIO

from mxfp4_mm._evaluator.cases import Case
from mxfp4_mm._evaluator.reports import HumanReport, Outcome, ProtocolReport
from mxfp4_mm._evaluator.session import Session
from mxfp4_mm._evaluator.worker import EntryFailure, Worker

_NO_TIMES = (
    "the service expects times, and the emulated MI355X gives only counts: "
    "run this mode on a gfx950 or sm90 GPU, or without POPCORN_FD to see the counts"
)


def evaluate(
    mode: str, cases: Sequence[Case], worker: Worker, protocol: TextIO | None, secret: int | None
) -> bool:
    """Run and report every case, whatever becomes of the others. Return whether all passed."""
    chip = worker.chip
    report = ProtocolReport(cases, chip, mode, protocol) if protocol else HumanReport(cases, chip)
    refused = protocol and chip.emulated and mode in ("benchmark", "leaderboard")
    outcomes = []
    for index, case in enumerate(cases):
        report.begin(index)
        try:
            outcome = (
                Outcome(_NO_TIMES) if refused else _run(mode, case.with_secret(secret), worker)
            )
        except EntryFailure as failure:
            outcome = Outcome(str(failure))
        report.end(index, outcome)
        outcomes.append(outcome)
    report.finish(outcomes)
    return all(outcome.error is None for outcome in outcomes)


def _run(mode: str, case: Case, worker: Worker) -> Outcome:
    plan = worker.run(Session.prepare, case)
    if mode == "test":
        return Outcome(plan=plan)
    ranked = mode == "leaderboard"
    if worker.chip.emulated:
        counts = worker.run(Session.count, ranked)
        return Outcome(plan=plan, counts=counts, profile=counts.detail if mode == "profile" else "")
    if mode == "profile":
        return Outcome(plan=plan, profile=worker.run(Session.profile))
    return Outcome(plan=plan, stats=worker.run(Session.time, ranked))
