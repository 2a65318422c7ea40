"""A fault fails the test that caused it, and a limit of the emulator skips that test."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from .._fault import NotEmulated
from .journal import Event, Journal
from .torch_limits import record_if_limit

_journal = Journal.inherited()
_read_up_to = 0


def _new_events() -> list[Event]:
    global _read_up_to
    if _journal is None:
        return []
    events, _read_up_to = _journal.read(_read_up_to)
    return events


def _judge(report: Any, events: list[Event], raised: BaseException | None = None) -> None:
    faults = [it["message"] for it in events if it["event"] == "fault"]
    limits = [it["message"] for it in events if it["event"] == "limit"]
    if isinstance(raised, NotEmulated):  # from a fixture that an earlier test set up
        limits.append(str(raised))
    if faults or limits:
        vars(report).pop("wasxfail", None)
    if faults and report.failed:
        report.sections.append(("virtual MI355X", "\n".join(faults)))
    elif faults:
        report.outcome = "failed"
        report.longrepr = "\n".join([*faults, "The test caught this fault and went on."])
    elif limits:
        reason = f"the virtual MI355X: {limits[0]}"
        report.outcome, report.longrepr = "skipped", (report.fspath, 1, reason)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    raised = call.excinfo.value if call.excinfo else None
    record_if_limit(raised)
    _judge(report, [it for it in _new_events() if it["test"] == item.nodeid], raised)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Importing a file of tests may build or launch a kernel."""
    _new_events()
    report = yield
    if not report.passed:
        _judge(report, [it for it in _new_events() if it["process"] == os.getpid()])
    return report
