"""The process in which an entry runs, so that its crash or hang fails one case and no more."""

import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, Concatenate, ParamSpec, TypeVar

import psutil

from mxfp4_mm._evaluator import terminal
from mxfp4_mm._evaluator.chips import Chip, ChipKind
from mxfp4_mm._evaluator.session import Session, WrongOutput

P = ParamSpec("P")
R = TypeVar("R")

_START_SECONDS = 120
_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"


class EntryFailure(Exception):
    """The entry was wrong, raised, crashed or hung. The message gives the cause."""

    def __init__(self, entry: Path, cause: str) -> None:
        super().__init__(cause)
        self.entry = entry


class SetupError(Exception):
    """This machine cannot run any entry."""


class _NoResult(Exception):
    """The child raised, ended or did not answer."""


class Worker:
    """Calls the methods of a `Session` in a child process, which it replaces after a failure."""

    def __init__(self, entry: Path, kind: ChipKind, timeout: float) -> None:
        self.entry = entry
        self.timeout = timeout
        self._kind = kind
        self._child: _Child | None = None
        self._imported = False
        self._import_failure: EntryFailure | None = None

    def __enter__(self) -> "Worker":
        self.chip = self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def run(self, job: Callable[Concatenate[Session, P], R], *args: P.args, **_: P.kwargs) -> R:
        if self._import_failure:
            raise self._import_failure
        if not self._child:
            self._start()
        if not self._imported:
            try:
                self._request(self.timeout, Session.load, self.entry)
            except EntryFailure as failure:
                self._import_failure = EntryFailure(self.entry, f"on import: {failure}")
                raise self._import_failure from None
            self._imported = True
        return self._request(self.timeout, job, *args)

    def _start(self) -> Chip:
        self._child, self._imported = _Child(), False
        try:
            return self._request(_START_SECONDS, Session.open, self._kind)
        except EntryFailure as failure:
            raise SetupError(str(failure)) from None

    def _request(self, timeout: float, job: Callable[..., R], *args: object) -> R:
        assert self._child
        try:
            result = self._child.request(timeout, job, args)
        except BaseException as error:
            self._stop()  # after a fault, a GPU context fails every later call
            if isinstance(error, _NoResult):
                raise EntryFailure(self.entry, str(error)) from None
            raise
        if isinstance(result, WrongOutput):
            raise EntryFailure(self.entry, str(result))
        return result

    def _stop(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None


class _Child:
    def __init__(self) -> None:
        self._connection, childs_end = Pipe()
        with childs_end:
            # -P and a copy of our path keep the files of the user's folder from being imported.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _CHILD, str(childs_end.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[childs_end.fileno()],
                env=_childs_environment(),
                start_new_session=True,
                errors="backslashreplace",
            )
        self._relay = threading.Thread(target=_relay, args=[self._process.stdout], daemon=True)
        self._relay.start()

    def request(self, timeout: float, job: Callable[..., object], args: tuple) -> Any:
        try:
            self._connection.send((job, args))
            if not self._connection.poll(timeout):
                self._process.terminate()  # makes it print where it stood
                self._exit_status()
                raise _NoResult(f"no result after {timeout:g} s; --timeout allows more")
            raised, result = self._connection.recv()
        except (EOFError, ConnectionError):
            raise _NoResult(_describe_exit(self._exit_status())) from None
        if raised:
            raise _NoResult(result)
        return result

    def kill(self) -> None:
        _kill_session(self._process.pid)
        self._relay.join(timeout=2)
        self._connection.close()
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()

    def _exit_status(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        return self._process.returncode


def _childs_environment() -> dict[str, str]:
    """Ours without the service's secrets, and with our ninja, which `load_inline` seeks on PATH."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith("POPCORN_")}
    variables["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    return variables


def _relay(output: IO[str]) -> None:
    with output:
        while line := output.readline(10_000):
            terminal.warn("| " + line.rstrip("\n"))


def _describe_exit(status: int | None) -> str:
    if status is None:
        return "the entry closed its connection to the evaluator"
    if status < 0:
        return f"the entry's process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"the entry's process exited with status {status}"


def _kill_session(leader: int) -> None:
    """Kill a worker and all that it started, the worker last.

    A process group is too little: ninja gives each compiler a group of its own.
    """
    members = set()
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(process.pid) == leader:
                members |= {process, *process.children(recursive=True)}
    for process in sorted(members, key=lambda member: member.pid == leader):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def serve() -> None:
    """The child's main loop: answer each request with (whether it raised, result or cause)."""
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    del sys.argv[1:]
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
    threading.Thread(target=_end_with_parent, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    session = Session()
    while True:
        job, args = connection.recv()
        try:
            connection.send((False, job(session, *args)))
        except WrongOutput as wrong:
            connection.send((False, wrong))
        except BaseException as error:
            connection.send((True, _describe_exception(error, session.entry_path)))


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)  # returns when the evaluator has gone, even by SIGKILL
    _kill_session(os.getpid())


def _describe_exception(error: BaseException, entry: Path | None) -> str:
    """The exception and its causes, then the entry's own lines that led to it."""
    lines = traceback.format_exception_only(error)
    cause = error
    while cause.__cause__ and len(lines) < 10:
        cause = cause.__cause__
        lines += ["caused by ", *traceback.format_exception_only(cause)]
    frames = traceback.extract_tb(error.__traceback__)
    lines += traceback.format_list([frame for frame in frames if frame.filename == str(entry)])
    return "".join(lines).rstrip()
