"""The four official modes: test, benchmark, leaderboard and profile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO

from mxfp4_mm._evaluator.cases import Case
from mxfp4_mm._evaluator.outcome import Outcome, Status
from mxfp4_mm._evaluator.reports import HumanReport, ProtocolReport
from mxfp4_mm._evaluator.session import Session
from mxfp4_mm._evaluator.worker import EntryFailure, Worker

_NO_TIMES = (
    "the service expects measured times, and the emulated MI355X gives only counts and estimates: "
    "run this mode on a gfx950 or sm90 GPU, or without POPCORN_FD to see those"
)


@dataclass(frozen=True)
class Settings:
    mode: str
    secret: int | None = None
    max_configurations: int | None = None
    timelines: Path = Path("build")
    every_instruction: bool = False


def evaluate(
    settings: Settings, cases: Sequence[Case], worker: Worker, protocol: TextIO | None
) -> list[Outcome]:
    """Run and report every case, whatever becomes of the others."""
    chip, mode = worker.chip, settings.mode
    report = ProtocolReport(cases, chip, mode, protocol) if protocol else HumanReport(cases, chip)
    outcomes = []
    for index, case in enumerate(cases):
        report.begin(index)
        if protocol and chip.emulated and mode in ("benchmark", "leaderboard"):
            outcome = Outcome(Status.FAIL, _NO_TIMES)
        else:
            progress = partial(report.progress, index)
            case = case.with_secret(settings.secret)
            outcome = attempt(worker, partial(_run, settings, case, worker, progress))
        report.end(index, outcome)
        outcomes.append(outcome)
    report.finish(outcomes)
    return outcomes


def attempt(worker: Worker, run: Callable[[], Outcome]) -> Outcome:
    try:
        outcome = run()
    except EntryFailure as failure:
        outcome = Outcome(failure.status, str(failure))
    outcome.remarks = worker.remarks
    return outcome


def _run(
    settings: Settings, case: Case, worker: Worker, progress: Callable[[str], None]
) -> Outcome:
    outcome = Outcome(plan=worker.run(Session.prepare, case))
    mode, ranked = settings.mode, settings.mode == "leaderboard"
    if mode == "test":
        outcome.emulated = worker.run(Session.call_again)
        outcome.forced = _force_variants(worker, settings.max_configurations, progress)
    elif worker.chip.emulated:
        outcome.emulated = worker.run(Session.call_again, estimate=True, ranked=ranked)
        if mode == "profile":
            timeline = settings.timelines.absolute() / f"timeline-{case.file_stem}.json"
            explained = worker.run(Session.profile_estimate, timeline, settings.every_instruction)
            outcome.profile = explained
    elif mode == "profile":
        outcome.profile = worker.run(Session.profile)
    else:
        outcome.stats = worker.run(Session.time, ranked)
    return outcome


def _force_variants(worker: Worker, limit: int | None, progress: Callable[[str], None]) -> str:
    """Check all that a tuner could choose, and say how much that was."""
    plans, configurations = worker.run(Session.list_variants)
    names, unfit = plans + configurations[:limit], 0
    for index, name in enumerate(names):
        progress(f"{index + 1} of {len(names)}: {name}")
        try:
            unfit += not worker.run(Session.force, index)
        except EntryFailure as failure:
            raise EntryFailure(f"with {name}: {failure}", failure.status) from None
    left_out = len(plans) + len(configurations) - len(names)
    counts = {
        "plans": len(plans),
        "configurations": len(configurations) - left_out - unfit,
        "unfit for the chip": unfit,
        "left out by --max-configs": left_out,
    }
    return ", ".join(f"{what}: {count}" for what, count in counts.items() if count)
