"""What goes wrong on the machine is not held against the entry."""

import resource
import subprocess
import sys

import pytest

from mxfp4_mm._evaluator import machine
from mxfp4_mm._evaluator.loading import OUR_ENTRY

EVAL = OUR_ENTRY.with_name("eval.py")


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_cap_counts_against_the_free_memory(monkeypatch, kind):
    none = resource.RLIM_INFINITY
    assert machine.free_bytes() > 0
    monkeypatch.setattr(resource, "getrlimit", lambda it: (1 << 20 if it == kind else none, none))
    assert machine.free_bytes() == 0


def test_a_containers_cap_counts_too(monkeypatch, tmp_path):
    files = {"max": "9000\n", "current": "5000\n", "stat": "anon 1\ninactive_file 300\n"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(text)
    group = (str(tmp_path), "memory.max", "memory.current")
    monkeypatch.setattr(machine, "_GROUPS", {"": group, "memory": group})
    assert machine.free_bytes() == 4300


@pytest.mark.slow
def test_a_case_too_large_for_a_cap_is_a_bad_case(write_entry):
    done = subprocess.run(
        [sys.executable, EVAL, "test", "--emulate", "--shape=1,16384,24576"]
        + ["--submission", write_entry()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 113
    assert "GiB are free" in done.stderr


def test_running_short_gives_no_verdict_and_a_crash_is_named(evaluate, write_cases, write_entry):
    entry = write_entry("""
        import ctypes, os, resource, time, psutil, torch
        def custom_kernel(data):
            m = len(data[0])
            if m == 1:
                cap = psutil.Process().memory_info().vms + (1 << 30)
                resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
                torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
            if m == 2:
                print("LLVM ERROR: out of memory")
            elif ctypes.PyDLL(None).fork() == 0:
                time.sleep(60)
            os.abort()
    """)
    run = evaluate("test", write_cases(1, 2, 3), "--submission", entry, "--emulate", service=True)
    assert "ran short (can't allocate memory)" in run.result["test.0.message"]
    assert "ran short (LLVM ERROR: out of memory)" in run.result["test.1.message"]
    assert run.result["test.2.error"] == "the entry's process was ended by signal 6 (Aborted)"


def test_more_memory_than_the_chip_has_is_the_entrys_mistake():
    error = "DefaultCPUAllocator: can't allocate memory: you tried to allocate {} bytes."
    assert machine.refusal(error.format(200 << 30))
    assert not machine.refusal(error.format(300 << 30))


def test_a_benchmark_is_estimated_on_the_same_input(evaluate, write_entry):
    entry = write_entry("""
        def custom_kernel(data):
            print("sum", data[0].float().sum().item())
            return ref_kernel(data)
    """)
    for mode, inputs in (("benchmark", 1), ("leaderboard", 2)):
        run = evaluate(mode, "--shape=1,16,64", "--submission", entry, "--emulate")
        sums = [line for line in run.err.splitlines() if "sum" in line]
        assert (run.status, len(sums), len(set(sums))) == (0, 2, inputs)
