"""The evaluator's modes and options."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from mxfp4_mm._evaluator import terminal
from mxfp4_mm._evaluator.loading import OUR_ENTRY

_MAX_TIMEOUT = 86_400
_MODES = {
    "test": "check the entry's output on each case, with every plan that it could choose",
    "benchmark": "check once, then time with cold caches (emulated: estimate instead)",
    "leaderboard": "the ranked run: like benchmark, each run on a new input and checked",
    "profile": "show where one call's time goes (emulated: its estimated time)",
    "compare": "check two entries, then time them in turns (emulated: compare estimates)",
    "check": "say, with no GPU, whether the service would take the entry",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(terminal.printable(message))


def parser() -> argparse.ArgumentParser:
    top = _Parser(description="Evaluate an entry for GPU MODE's amd-mxfp4-mm leaderboard.")
    subparsers = top.add_subparsers(dest="mode", required=True, metavar="MODE")
    for mode, purpose in _MODES.items():
        subparser = subparsers.add_parser(mode, help=purpose, description=purpose)
        subparser.set_defaults(max_configs=None, timelines=Path("build"))
        subparser.set_defaults(listing=False)
        _add_entries(mode, subparser.add_argument)
        if mode != "check":
            _add_cases_and_reports(subparser.add_argument)
        _add_mode_options(mode, subparser.add_argument)
    return top


def _add_entries(mode: str, add: Callable[..., object]) -> None:
    if mode == "compare":
        add("a", type=_entry, metavar="A.py", help="the baseline")
        add("b", type=_entry, metavar="B.py", help="the entry to compare with it")
    else:
        about = "the entry (default: this project's)"
        add("--submission", type=_entry, default=OUR_ENTRY, metavar="FILE", help=about)
    add("--aiter", type=_aiter, metavar="FOLDER", help="your own checkout of ROCm/aiter")
    about = "when an import, a call or a case's timing counts as hung (default: %(default)g)"
    add("--timeout", type=_seconds, default=180.0, metavar="SECONDS", help=about)


def _add_cases_and_reports(add: Callable[..., object]) -> None:
    about = "lines like 'm: 4; n: 2880; k: 512; seed: 1' (default: the official cases)"
    add("cases", nargs="?", type=Path, metavar="CASEFILE", help=about)
    add("--shape", action="append", default=[], metavar="M,N,K", help="a case; may be repeated")
    add("--emulate", action="store_true", help="use the virtual MI355X even beside a GPU")
    about = "emulated: only warn of faults that the chip would survive"
    add("--keep-going", action="store_true", help=about)
    add("--json", type=_new_file, metavar="FILE", help="also write the results there")
    add("--save", type=_absolute, metavar="FOLDER", help="keep the tensors of a wrong output")


def _add_mode_options(mode: str, add: Callable[..., object]) -> None:
    if mode == "test":
        about = "how many configurations of triton.autotune to force a case (default: all)"
        add("--max-configs", type=_count, metavar="N", help=about)
    if mode == "profile":
        about = "emulated: where the timelines go (default: %(default)s)"
        add("--timelines", type=Path, metavar="FOLDER", help=about)
        add("--listing", action="store_true", help="emulated: show every instruction")


def _entry(text: str) -> Path:
    if not (os.path.isfile(text) and os.access(text, os.R_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not a readable file")
    return Path(text).absolute()


def _absolute(text: str) -> Path:
    """An entry may change the worker's current folder."""
    return Path(text).absolute()


def _new_file(text: str) -> Path:
    if os.path.isdir(text):
        raise argparse.ArgumentTypeError(f"{text} is a folder")
    return Path(text)


def _aiter(text: str) -> Path:
    from mxfp4_mm._evaluator.runner import check_aiter

    try:
        check_aiter(_absolute(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return _absolute(text)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 0")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= _MAX_TIMEOUT:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a number above 0 and up to {_MAX_TIMEOUT}")
