import signal
import subprocess
import sys
import time

import psutil
import pytest

from mxfp4_mm._evaluator.cases import parse_shape
from mxfp4_mm._evaluator.chips import ChipKind
from mxfp4_mm._evaluator.loading import OUR_ENTRY
from mxfp4_mm._evaluator.outcome import Status
from mxfp4_mm._evaluator.session import Options, Session
from mxfp4_mm._evaluator.worker import EntryFailure, Worker

EVAL = OUR_ENTRY.with_name("eval.py")


@pytest.mark.slow
def test_each_way_to_fail_costs_one_case_and_the_run_goes_on(evaluate, write_cases, write_entry):
    entry = write_entry("""
        import ctypes, os, time
        def custom_kernel(data):
            m = len(data[0])
            if m == 1: raise KeyError("no such tile")
            if m == 2: ctypes.string_at(0)
            if m == 3: os._exit(0)
            if m == 4: time.sleep(600)
            return ref_kernel(data) + (m == 5) * 100
    """)
    cases = write_cases(1, 2, 3, 4, 5, 6)
    run = evaluate("test", cases, "--submission", entry, "--timeout", 5, "--emulate", service=True)
    assert (run.status, run.result["check"]) == (112, "fail")
    assert [run.result[f"test.{i}.status"] for i in range(6)] == ["fail"] * 5 + ["pass"]
    errors = [run.result[f"test.{i}.error"] for i in range(5)]
    assert errors[0].startswith(rf"""KeyError: 'no such tile'\n  File "{entry}", line 9""")
    assert "signal 11 (Segmentation fault)" in errors[1]
    assert "exited with status 0" in errors[2]
    assert "no result after 5 s" in errors[3]
    assert "320 of 320 outputs are wrong" in errors[4]
    assert "line 10 in custom_kernel" in run.err
    assert "line 12 in custom_kernel" in run.err


def test_a_kernel_that_is_only_slow_to_emulate_gets_no_verdict(write_entry):
    entry = write_entry("""
        import torch, triton, triton.language as tl

        @triton.jit
        def spin(x, rounds):
            value = 0.0
            for _ in range(rounds):
                value = tl.exp(-value)
            tl.store(x, value)

        x = torch.zeros(1, device="cuda")
        spin[(1,)](x, 2)

        def custom_kernel(data):
            spin[(1 << 16,)](x, 10_001)
    """)
    case = parse_shape("1,16,64")
    with Worker(entry, Options(ChipKind.EMULATOR), timeout=180) as worker:
        worker.run(Session.refusal, [case])  # imports the entry, with time to compile
        worker.timeout = 1
        with pytest.raises(EntryFailure, match="still at work after 1 s") as caught:
            worker.run(Session.prepare, case)
    assert caught.value.status is Status.NOT_EMULATED


def test_an_entry_that_cannot_be_imported_is_tried_once(evaluate, write_cases, write_entry):
    run = evaluate("test", write_cases(1, 2), "--submission", write_entry("print('imported')"))
    assert run.status == 112
    assert run.err.count("imported") == 1
    assert run.out.count("entry.py defines no function custom_kernel(data)") == 2
    assert "FAILED: 2 of 2 cases" in run.out


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_leaves_no_process_behind(write_cases, write_entry, stop, status):
    entry = write_entry("""
        import ctypes, subprocess
        def custom_kernel(data):
            subprocess.Popen(["sleep", "600"], process_group=0)
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            print("started")
            ctypes.PyDLL(None).sleep(600)  # holds the GIL
    """)
    with subprocess.Popen(
        [sys.executable, EVAL, "test", write_cases(4), "--submission", entry, "--emulate"],
        stderr=subprocess.PIPE,
        text=True,
        # A background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as evaluator:
        assert evaluator.stderr.readline() == "| started\n"
        descendants = psutil.Process(evaluator.pid).children(recursive=True)
        evaluator.send_signal(stop)
        assert evaluator.wait(30) == status
        assert "Traceback" not in evaluator.stderr.read()
    deadline = time.monotonic() + 10
    while any(map(is_running, descendants)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert [is_running(process) for process in descendants] == [False] * 4


def test_an_interrupt_while_torch_is_imported_ends_quietly():
    command = [sys.executable, "-X", "importtime", EVAL, "test"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as evaluator:
        assert any("torch" in line for line in evaluator.stderr)
        evaluator.send_signal(signal.SIGINT)
        assert "Traceback" not in evaluator.stderr.read()
    assert evaluator.returncode == 130


def test_a_cache_that_cannot_be_written_is_not_the_entrys_fault(evaluate, monkeypatch):
    monkeypatch.setenv(variable := "TRITON_CACHE_DIR", folder := f"{__file__}/cache")
    run = evaluate("check")
    assert run.status == 2
    assert f"{folder} cannot be written" in run.err
    assert variable in run.err
    assert "mend" not in run.out
