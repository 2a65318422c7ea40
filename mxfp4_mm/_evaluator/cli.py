"""The command line of eval.py and mxfp4-mm."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TextIO

from mxfp4_mm._evaluator import json_report, terminal
from mxfp4_mm._evaluator.arguments import parser
from mxfp4_mm._evaluator.cases import (
    Case,
    CaseError,
    official_benchmarks,
    official_tests,
    parse_shape,
    ragged_tests,
    read_cases,
)
from mxfp4_mm._evaluator.check import check
from mxfp4_mm._evaluator.chips import ChipKind
from mxfp4_mm._evaluator.compare import compare
from mxfp4_mm._evaluator.modes import Settings, evaluate
from mxfp4_mm._evaluator.outcome import Outcome, Status, worst
from mxfp4_mm._evaluator.session import Options, Session
from mxfp4_mm._evaluator.worker import EntryFailure, SetupError, Worker

PASSED, USAGE, FAILED, BAD_CASE = 0, 2, 112, 113
_EXIT_STATUSES = {Status.PASS: PASSED, Status.NOT_EMULATED: USAGE, Status.FAIL: FAILED}


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        return _EXIT_STATUSES[_run(args)]
    except CaseError as error:
        terminal.warn(f"error: {error}")
        return BAD_CASE
    except SetupError as error:
        terminal.warn(f"error: {error}")
        return USAGE
    except KeyboardInterrupt:
        terminal.warn("interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`; Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _run(args: argparse.Namespace) -> Status:
    if args.mode == "check":
        terminal.say(f"entry: {args.submission}")
        return check(args.submission, Options(ChipKind.COMPILER, aiter=args.aiter), args.timeout)
    cases, secret = _cases(args), _integer_variable("POPCORN_SEED")
    entries = {"A": args.a, "B": args.b} if args.mode == "compare" else {"entry": args.submission}
    kind = ChipKind.EMULATOR if args.emulate else ChipKind.BEST
    options = Options(kind, args.mode != "test", args.keep_going, args.aiter, args.save)
    with ExitStack() as stack:
        protocol = _open_protocol(stack)
        workers = [
            stack.enter_context(Worker(path, options, args.timeout)) for path in entries.values()
        ]
        chip = workers[-1].chip
        timelines = args.timelines if args.mode == "profile" and chip.emulated else None
        for folder in filter(None, (args.save, args.json and args.json.parent, timelines)):
            _require_writable(folder)
        _admit(cases, workers)
        if args.mode == "test" and not (args.cases or args.shape):
            with suppress(EntryFailure):
                # They go first, as they are small and find the most.
                cases = workers[0].run(Session.with_plans, ragged_tests()) + cases
        terminal.say(f"chip:  {chip.description}")
        for name, path in entries.items():
            terminal.say(f"{name + ':':7}{path}")
        rows: Sequence[Sequence[Outcome]]
        if args.mode == "compare":
            rows = compare([case.with_secret(secret) for case in cases], *workers)
        else:
            settings = Settings(args.mode, secret, args.max_configs, args.timelines, args.listing)
            rows = [[outcome] for outcome in evaluate(settings, cases, workers[0], protocol)]
    results = [
        (entry, case, outcome)
        for case, row in zip(cases, rows, strict=True)
        for entry, outcome in zip(entries.values(), row, strict=True)
    ]
    if args.json:
        json_report.write(args.json, chip, results)
    return worst([outcome.status for *_, outcome in results])


def _cases(args: argparse.Namespace) -> list[Case]:
    given = [*(read_cases(args.cases) if args.cases else ()), *map(parse_shape, args.shape)]
    return given or (official_tests() if args.mode == "test" else official_benchmarks())


def _admit(cases: list[Case], workers: Sequence[Worker]) -> None:
    """Refuse a case that is too large for the machine, or for an entry, before any case runs."""
    for case in cases:
        case.require_fit(workers[-1].chip.free_bytes // len(workers))
    for worker in workers:
        with suppress(EntryFailure):  # each case will fail with it
            if refusal := worker.run(Session.refusal, cases):
                raise refusal


def _require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(f"the folder {folder} cannot be written: {error.strerror}") from None


def _integer_variable(name: str) -> int | None:
    text = os.environ.get(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise SetupError(f"{name} is {text!r}; it must be a whole number") from None


def _open_protocol(stack: ExitStack) -> TextIO | None:
    descriptor = _integer_variable("POPCORN_FD")
    if descriptor is None:
        return None
    try:
        os.write(descriptor, b"")
    except (OSError, OverflowError):
        raise SetupError(f"POPCORN_FD is {descriptor}, which is not open for writing") from None
    return stack.enter_context(open(descriptor, "w", closefd=False))
