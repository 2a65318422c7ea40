"""The timed modes. The entries are plain torch, so that nothing is built."""

import base64
import re
import time

import pytest
import torch

from mxfp4_mm._evaluator.timing import cold_time_ns

pytestmark = pytest.mark.gpu


def test_the_timer_measures_the_call_and_neither_the_fill_nor_the_host():
    small, large = torch.zeros(1, device="cuda"), torch.zeros(1 << 27, device="cuda")

    def slow_host():
        until = time.perf_counter() + 100e-6
        while time.perf_counter() < until:
            pass
        small.add_(1)

    assert 0 < min(cold_time_ns(slow_host) for _ in range(10)) < 50e3
    assert cold_time_ns(lambda: large.add_(1)) > 2**30 / 10e3  # 1 GiB at 10 TB/s


def test_benchmark_gives_the_service_its_statistics(evaluate, write_cases, write_entry):
    run = evaluate("benchmark", write_cases(4), "--submission", write_entry(), service=True)
    assert (run.status, run.result["benchmark-count"], run.result["check"]) == (0, "1", "pass")
    runs, mean, std, err, best, worst = (
        float(run.result[f"benchmark.0.{name}"])
        for name in ("runs", "mean", "std", "err", "best", "worst")
    )
    assert 3 <= runs <= 1000
    assert 1e3 < best <= mean <= worst
    assert err == pytest.approx(std / runs**0.5)


def test_leaderboard_fails_a_replayed_output_and_times_the_rest(evaluate, write_cases, write_entry):
    entry = write_entry("""
        saved = []
        def custom_kernel(data):
            saved.append(ref_kernel(data))
            return saved[0 if len(data[0]) == 1 else -1]
    """)
    run = evaluate("leaderboard", write_cases(1, 2), "--submission", entry)
    assert run.status == 112
    assert re.search(r"m=1 .* FAIL\n +\d+ of 64 outputs are wrong", run.out)
    assert re.search(r"m=2 .* \d+\.\d\d us .* GB/s", run.out)
    assert "geomean" not in run.out


def test_profile_gives_the_service_a_table_of_kernels(evaluate, write_cases, write_entry):
    run = evaluate("profile", write_cases(4), "--submission", write_entry(), service=True)
    assert run.status == 0
    assert b"Self CUDA" in base64.b64decode(run.result["benchmark.0.report"], b"+*")


def test_compare_finds_the_slower_entry(evaluate, write_cases, write_entry):
    slower = write_entry(
        """
        def custom_kernel(data):
            data[0].new_zeros(1 << 30).add_(1).add_(1).add_(1)
            return ref_kernel(data)
        """,
        name="slower.py",
    )
    run = evaluate("compare", write_entry(), slower, write_cases(4))
    assert run.status == 0
    assert re.search(r"geomean: B/A [\d.]+ \+- [\d.]+  A is faster", run.out)
