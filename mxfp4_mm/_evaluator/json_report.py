"""`--json`: the results for a program to read."""

import json
from collections.abc import Iterable
from pathlib import Path

from mxfp4_mm._evaluator.cases import Case
from mxfp4_mm._evaluator.chips import Chip
from mxfp4_mm._evaluator.outcome import Outcome


def write(path: Path, chip: Chip, results: Iterable[tuple[Path, Case, Outcome]]) -> None:
    report = {"chip": chip.description, "cases": [_record(*result) for result in results]}
    path.write_text(json.dumps(report, indent=2) + "\n")


def _record(entry: Path, case: Case, outcome: Outcome) -> dict[str, object]:
    return {
        "entry": str(entry),
        "m": case.m,
        "n": case.n,
        "k": case.k,
        "status": outcome.status.value,
        "error": outcome.error or None,
        "plan": outcome.plan or None,
        "estimated_us": outcome.estimate.microseconds if outcome.estimate else None,
        "estimated_range_us": outcome.estimate.range if outcome.estimate else None,
        "measured_us": outcome.stats.mean / 1e3 if outcome.stats else None,
        "warnings": outcome.remarks.warnings,
        "stand_ins": outcome.remarks.stand_ins,
        "rough": outcome.estimate.rough if outcome.estimate else (),
        "launches": outcome.emulated.launches if outcome.emulated else [],
    }
