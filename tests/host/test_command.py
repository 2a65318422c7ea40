"""`python -m mxfp4_mm.gfx950`."""

import json
import subprocess
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from mxfp4_mm.gfx950._command import report
from mxfp4_mm.gfx950._command.cli import main
from mxfp4_mm.gfx950._host.hip import tools

HERE = Path(__file__).parent
HIP_PROGRAM = HERE / "kernels" / "program.hip"
HIP_OUTPUT = "host\ndevice\n120 0 7 0\n632 2 7 35\n1912 7 0 125\ncaught\ndestroyed\n"
KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def fill(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1.0)

def run(block):
    fill[(1,)](torch.zeros(64, device="cuda"), block)
"""


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main(["--json", "run.json", *map(str, words)])
        out, err = capfd.readouterr()
        record = json.loads(Path("run.json").read_text())
        assert record["status"] == status
        return SimpleNamespace(out=out, err=err, **record)

    return run


def write(name, text):
    Path(name).write_text(KERNEL + textwrap.dedent(text))
    return name


def test_a_fault_counts_in_any_configuration_and_though_it_is_caught(command):
    script = """
        import os, sys
        configs = [triton.Config({"BLOCK": block}) for block in (64, 128)]
        tuned = triton.autotune(configs, key=[], cache_results=True)(fill)
        torch.compile(run)(32)
        try:
            tuned[(1,)](torch.zeros(64, device="cuda"))
        except Exception:
            print(__name__, sys.argv[1:], flush=True)
        os._exit(0)
    """
    run = command("--estimate", write("tune.py", script), "--", "--json", "-m")
    assert (run.status, run.program_status) == (112, 0)
    assert run.out == "__main__ ['--', '--json', '-m']\n"
    (fault,), (kernel,) = run.faults, run.kernels
    assert (fault["kind"], fault["kernel"], fault["tensor"]) == ("out of bounds", "fill", "x")
    assert (kernel["launches"], kernel["timed_launches"]) == (2, 1)
    assert 0 < kernel["estimated_us"][0] < 5
    assert "virtual MI355X: 2 launches, 1 fault, 0 warnings" in run.err
    assert "not measurements" in run.err
    assert "torch.compile ran uncompiled" in run.err


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_under_pytest_a_fault_fails_its_test_and_a_limit_skips_it(command, workers):
    tests = """
        import contextlib, pytest

        def test_right():
            run(64)

        def test_raised():
            run(128)

        @pytest.mark.xfail
        def test_caught():
            with contextlib.suppress(Exception):
                run(128)

        def test_fallback():
            with contextlib.suppress(Exception):
                torch.cuda.make_graphed_callables()

        def test_torch_for_rocm():
            torch.cuda.FloatTensor(1)

        def test_right_again():
            run(64)
    """
    files = write("test_it.py", tests), write("test_lack.py", "torch.cuda.make_graphed_callables()")
    run = command("-m", "pytest", f"-n{workers}", "-rfs", *files)
    assert (run.status, run.program_status) == (112, 1)
    assert "2 failed, 2 passed, 3 skipped" in run.out
    assert "the virtual MI355X: the emulator lacks this part of torch.cuda" in run.out
    assert [it["test"] for it in run.faults] == [
        f"test_it.py::test_{it}" for it in ("raised", "caught")
    ]


@pytest.mark.slow
def test_what_torch_refuses_for_want_of_a_gpu_is_a_limit(command):
    run = command(write("old.py", "torch.cuda.FloatTensor(1)"))
    assert (run.status, run.program_status) == (2, 1)
    assert "limit: this needs a torch that was built for ROCm" in run.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "status", "words"),
    [
        ("overrun", 112, "fault: out of bounds in"),
        ("grid", 2, "cooperative_groups_grid_sync"),
    ],
)
def test_a_hip_file_runs_until_a_fault_or_a_limit(command, how, status, words):
    run = command(HIP_PROGRAM, how)
    assert run.status == status
    assert words in run.err
    assert "Traceback" not in run.err


@pytest.mark.slow
def test_what_hipcc_builds_runs_by_itself(command):
    assert command("sh", "-c", f"hipcc -c {HIP_PROGRAM}").status == 0
    tools.hipcc(["program.o", "-lm"], Path.cwd())
    done = subprocess.run(["./a.out", "exit"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, HIP_OUTPUT)
    assert "1 launch, 0 faults, 0 warnings\n  groups: " in done.stderr


def test_the_report_names_a_crash_and_says_that_no_kernel_ran(command):
    run = command("sh", "-c", "kill -ABRT $$")
    assert run.status == 134
    assert "signal 6 (Aborted)" in run.err
    assert "No kernel ran" in run.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a program"),
        (["-m"], "name a program"),
        (["absent.hip"], "absent.hip: No such file"),
        (["--json", "absent/run.json", "true"], "cannot be written"),
        (["--estimat", "true"], "unrecognized"),
    ],
)
def test_wrong_usage(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kinds", "test", "program_status", "status"),
    [
        (["warning"], None, 0, 0),
        (["limit"], None, 1, 2),
        (["limit"], "a test", 0, 2),
        (["limit"], "a test", 1, 1),
        (["limit", "fault"], None, 0, 112),
    ],
)
def test_the_exit_status(kinds, test, program_status, status):
    events = [{"event": kind, "test": test, "message": "\x1b[2J"} for kind in kinds]
    run = report.record(events, program_status)
    assert run["status"] == status
    assert r"\x1b[2J" in report.text(run)
