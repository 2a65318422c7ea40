"""The process in which an entry runs, so that its crash or hang fails one case and no more."""

import contextlib
import faulthandler
import os
import re
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from mxfp4_mm._evaluator import machine, reaper, terminal
from mxfp4_mm._evaluator.chips import Chip
from mxfp4_mm._evaluator.outcome import Remarks, Status
from mxfp4_mm._evaluator.session import Options, Session
from mxfp4_mm._evaluator.trial import WrongOutput

P = ParamSpec("P")
R = TypeVar("R")

_START_SECONDS = 120
_GRACE_SECONDS = 0.5  # for the child to say that the emulator is what is slow
_POLL_SECONDS = 0.1
_OUR_MODULE = re.compile(r"^mxfp4_mm\.(\w+\.)+")  # before the name of an exception
_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"


class EntryFailure(Exception):
    """The entry was wrong, raised, crashed, hung or met a limit of ours. The message says how."""

    def __init__(self, cause: str, status: Status = Status.FAIL) -> None:
        super().__init__(cause)
        self.status = status


class SetupError(Exception):
    """This machine cannot run any entry."""


@dataclass(frozen=True)
class _Answer:
    result: Any = None
    status: Status = Status.PASS
    cause: str = ""
    remarks: Remarks | None = None
    can_go_on: bool = False  # after a fault, a GPU context fails every later call


class Worker:
    """Calls the methods of a `Session` in a child process, which it replaces after a failure."""

    def __init__(self, entry: Path, options: Options, timeout: float) -> None:
        self.entry = entry
        self.timeout = timeout
        self.remarks = Remarks()
        """Those on the latest case."""
        self._options = options
        self._child: _Child | None = None
        self._imported = False
        self._import_failure: EntryFailure | None = None

    def __enter__(self) -> "Worker":
        self.chip = self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def run(
        self, job: Callable[Concatenate[Session, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        if self._import_failure:
            raise self._import_failure
        if not self._child:
            self._start()
        if not self._imported:
            try:
                self._request(self.timeout, Session.load, self.entry)
            except EntryFailure as failure:
                self._import_failure = EntryFailure(f"on import: {failure}", failure.status)
                raise self._import_failure from None
            self._imported = True
        return self._request(self.timeout, partial(job, **kwargs), *args)

    def _start(self) -> Chip:
        self._child, self._imported = _Child(), False
        try:
            return self._request(_START_SECONDS, Session.open, self._options)
        except EntryFailure as failure:
            raise SetupError(str(failure)) from None

    def _request(self, timeout: float, job: Callable[..., R], *args: object) -> R:
        assert self._child
        try:
            answer = self._child.request(timeout, job, args)
        except BaseException:
            self._stop()
            raise
        self.remarks = answer.remarks or Remarks()
        if not answer.can_go_on:
            self._stop()
        if answer.status is not Status.PASS:
            raise EntryFailure(answer.cause, answer.status)
        return answer.result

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
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[childs_end.fileno()],
                env=_childs_environment(),
                start_new_session=True,
                errors="backslashreplace",
            )
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, str(self._process.pid)],
            stdin=subprocess.PIPE,
            start_new_session=True,  # so that Ctrl-C spares it
        )
        self._last_lines: deque[str] = deque(maxlen=50)
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def request(self, timeout: float, job: Callable[..., object], args: tuple) -> _Answer:
        deadline = time.monotonic() + timeout + _GRACE_SECONDS
        kills, cramped = machine.kills_for_memory(), False
        self._last_lines.clear()
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send((timeout, job, args))
            # A process that the entry forked may hold the connection open after the entry's end.
            while self._process.poll() is None:
                cramped = machine.is_near_its_cap(self._process.pid) or cramped
                if self._connection.poll(_POLL_SECONDS):
                    return self._connection.recv()
                if time.monotonic() > deadline:
                    self._process.terminate()  # makes it print where it stood
                    self._exit_status()
                    cause = f"no result after {timeout:g} s; --timeout allows more"
                    return _failed(cause, "memory" if cramped else None)
        status = self._exit_status()
        self.kill()  # so that all its output has been read
        if cramped or (status == -signal.SIGKILL and machine.kills_for_memory() > kills):
            return _failed(_describe_exit(status), "memory")
        if status in (-signal.SIGXCPU, -signal.SIGXFSZ):
            return _failed(_describe_exit(status), "a limit of ulimit")
        return _failed(_describe_exit(status), machine.refusal("".join(self._last_lines)))

    def kill(self) -> None:
        if self._reaper.returncode is None:
            self._reaper.communicate()
        self._process.kill()  # in case the entry has killed the reaper
        self._relay.join(timeout=2)
        self._connection.close()
        self._process.wait()

    def _exit_status(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        return self._process.returncode

    def _relay_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            while line := output.readline(10_000):
                self._last_lines.append(line)
                terminal.warn("| " + line.rstrip("\n"))


def _failed(cause: str, shortage: str | None, remarks: Remarks | None = None) -> _Answer:
    if not shortage:
        return _Answer(None, Status.FAIL, cause, remarks)
    advice = f"this machine ran short ({shortage}): lift its cap, or try a smaller case"
    return _Answer(None, Status.NOT_EMULATED, f"{cause}\n{advice}", remarks)


def _childs_environment() -> dict[str, str]:
    """Ours without the service's secrets, and with our ninja, which `load_inline` seeks on PATH."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith("POPCORN_")}
    variables["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    return variables


def _describe_exit(status: int | None) -> str:
    if status is None:
        return "the entry closed its connection to the evaluator"
    if status < 0:
        return f"the entry's process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"the entry's process exited with status {status}"


def serve() -> None:
    """The child's main loop: answer each request."""
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)  # only this process may answer
    del sys.argv[1:]
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
    session, sending = Session(), threading.Lock()

    def give_up(timeout: float) -> None:
        """An endless kernel is a fault of its own, so one that is still running is only slow."""
        with sending:
            if session.is_emulating():
                cause = f"the emulator was still at work after {timeout:g} s; --timeout allows more"
                connection.send(_Answer(None, Status.NOT_EMULATED, cause))

    while True:
        timeout, job, args = connection.recv()
        watchdog = threading.Timer(timeout, give_up, [timeout])
        watchdog.daemon = True
        watchdog.start()
        answer = _answer(session, job, args)
        watchdog.cancel()
        with sending:
            connection.send(answer)


def _answer(session: Session, job: Callable[..., object], args: tuple) -> _Answer:
    result = raised = None
    try:
        result = job(session, *args)
    except BaseException as error:
        raised = error
    first, remarks = session.first_error(raised), session.remarks()
    if first is None:
        return _Answer(result, remarks=remarks, can_go_on=True)
    if isinstance(first, WrongOutput):
        return _Answer(None, Status.FAIL, str(first), remarks, can_go_on=True)
    described = _describe_exception(first)
    # The entry's own lines, which lead to the exception.
    frames = traceback.extract_tb(first.__traceback__)
    lines = traceback.format_list([it for it in frames if it.filename == str(session.entry_path)])
    cause = terminal.shortened("".join([described, *lines]).rstrip())
    if raised is None:
        cause += "\nthe entry caught this and went on, which would hide it"
    if session.is_our_limit(first):
        return _Answer(None, Status.NOT_EMULATED, cause, remarks)
    shortage = "memory" if isinstance(first, MemoryError) else machine.refusal(described)
    return _failed(cause, shortage, remarks)


def _describe_exception(error: BaseException) -> str:
    """The exception and its causes."""
    lines = traceback.format_exception_only(error)
    cause = error
    while cause.__cause__ and len(lines) < 10:
        cause = cause.__cause__
        lines += ["caused by ", *traceback.format_exception_only(cause)]
    return "".join(_OUR_MODULE.sub("", line) for line in lines)
