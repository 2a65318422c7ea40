"""The command line, and starting the program that it names."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from .._fault import BuildFailure, NotEmulated
from .._host.hip import executables, tools
from . import process, report
from .journal import Journal

_SELF = "mxfp4_mm.gfx950"
_USAGE = "[--estimate] [--keep-going] [--json FILE] (PROGRAM | -m MODULE) [ARGUMENT]..."
_HIP_SUFFIXES = (".hip", ".cu", ".cpp")
_SITE = Path(__file__).with_name("site")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m {_SELF}",
        usage=f"%(prog)s {_USAGE}",
        description="Run a GPU program, unchanged, on the virtual MI355X, and check its kernels.",
        epilog="The exit status is 112 after a fault, even one that the program caught, 2 if the "
        "emulator lacks something, and otherwise the program's.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--estimate", action="store_true", help="report each kernel's estimated time")
    add("--keep-going", action="store_true", help="only warn of faults that the chip survives")
    add("--json", type=Path, metavar="FILE", help="also write the report there")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a Python module, such as pytest")
    about = "a Python script, a .hip file, hipcc, what that has built, or a command such as make"
    add("program", nargs=argparse.REMAINDER, metavar="PROGRAM", help=about)
    return parser


def main(arguments: Sequence[str]) -> int:
    # From the program on, every word is the program's, `--` too.
    parser, start = _parser(), _own_words(arguments)
    options, words = parser.parse_args(arguments[:start]), list(arguments[start:])
    if not words or words == ["-m"]:
        parser.error("name a program, or a module after -m")
    if options.json and (options.json.is_dir() or not os.access(options.json.parent, os.W_OK)):
        parser.error(f"{options.json} cannot be written")
    try:
        if not start and _is_hip(words[0]) and (journal := Journal.inherited()):
            return _run_hip(journal, words)
        command = _command(words)
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(f"{folder}/journal", options.estimate, options.keep_going)
        Path(journal.path).touch()
        status = _wait_for(command, _environment(journal, Path(folder), command))
        run = report.record(journal.read()[0], status)
    if words[0] != "hipcc" or run["status"]:
        print(report.text(run), file=sys.stderr)
    if options.json:
        options.json.write_text(json.dumps(run, indent=2) + "\n")
    return run["status"]


def _own_words(arguments: Sequence[str]) -> int:
    for index, word in enumerate(arguments):
        is_value = index and arguments[index - 1] == "--json"
        if not is_value and (word.startswith("-m") or not word.startswith("-")):
            return index
    return len(arguments)


def _is_hip(program: str) -> bool:
    if program == "hipcc" or program.endswith(_HIP_SUFFIXES):
        return True
    return os.path.isfile(program) and bool(executables.unwrap(Path(program)))


def _command(words: list[str]) -> list[str]:
    program = words[0]
    if program == "hipcc":
        return [sys.executable, "-P", "-m", _SELF, *words]
    if program.startswith("-m") or (os.path.isdir(program) and not shutil.which(program)):
        return [sys.executable, *words]
    if not os.path.isfile(program) and (found := shutil.which(program)):
        return [found, *words[1:]]
    os.stat(program)
    if _is_hip(program):
        return [sys.executable, "-P", "-m", _SELF, *words]
    if program.endswith(".py") or not os.access(program, os.X_OK):
        return [sys.executable, *words]
    return [os.path.abspath(program), *words[1:]]


def _environment(journal: Journal, folder: Path, command: Sequence[str]) -> dict[str, str]:
    (hipcc := folder / "hipcc").write_bytes(executables.script("hipcc"))
    hipcc.chmod(0o755)
    variables = os.environ | journal.variables
    variables.pop("PYTEST_CURRENT_TEST", None)  # a test that runs the command is not of this run
    for name, first, separator in (
        ("PATH", folder, os.pathsep),
        ("PYTHONPATH", _SITE, os.pathsep),
        ("PYTEST_PLUGINS", f"{__package__}.pytest_plugin", ","),
    ):
        variables[name] = separator.join(filter(None, [str(first), variables.get(name)]))
    return variables | ({"_MXFP4_MM_JOIN_AT_ONCE": "1"} if command[0] == sys.executable else {})


def _wait_for(command: Sequence[str], environment: dict[str, str]) -> int:
    with subprocess.Popen(command, env=environment, close_fds=False) as child, ExitStack() as stack:
        # A terminal sends Ctrl-C to the child too. Either way, the report still follows.
        for number, handler in (
            (signal.SIGINT, signal.SIG_IGN),
            (signal.SIGTERM, lambda *_: child.terminate()),
        ):
            stack.callback(signal.signal, number, signal.signal(number, handler))
        return child.wait()


def _run_hip(journal: Journal, words: Sequence[str]) -> int:
    """Within a run, the compiler and HIP programs work in this very process."""
    process.join(journal)
    try:
        if words[0] == "hipcc":
            print(end=tools.hipcc(words[1:], Path.cwd()))
            return 0
        if not (code := executables.unwrap(Path(words[0]))):
            with tempfile.TemporaryDirectory() as folder:
                tools.hipcc([os.path.abspath(words[0]), "-o", f"{folder}/program"], Path.cwd())
                code = executables.unwrap(Path(folder, "program"))
        executables.run(code, words)
    except (BuildFailure, NotEmulated) as failure:
        print(f"{words[0]}: {failure.kind}; the report says why", file=sys.stderr)
        return 1
