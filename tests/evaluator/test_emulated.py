import base64
import json
import re

import pytest

from mxfp4_mm._evaluator.outcome import Estimated
from mxfp4_mm.gfx950._timing.costs import ROUGH_ERROR

# A right answer from torch, which a Triton kernel then copies `launches` times.
COPYING_ENTRY = """
    import torch, triton, triton.language as tl

    @triton.jit
    def copy(source, target):
        tl.store(target + tl.arange(0, 256), tl.load(source + tl.arange(0, 256)))

    def custom_kernel(data: input_t) -> output_t:
        right = ref_kernel(data)
        c = torch.empty_like(right)
        for _ in range({launches}):
            copy[(1,)](right, {target})
        return c
"""


def copying(launches=1, target="c"):
    return COPYING_ENTRY.format(launches=launches, target=target)


def test_our_entry_gets_an_estimate_that_is_called_one(evaluate, tmp_path):
    path = tmp_path / "results.json"
    run = evaluate("benchmark", "--shape", "4,64,512", "--emulate", "--json", path)
    assert (run.status, run.err) == (0, "")
    chip, _, line, counts, geomean, verdict = run.out.splitlines()
    assert "emulated on the CPU" in chip
    pattern = r"estimated (\S+) us \+- \d\.\d%, range (\S+) to (\S+)  C\+\+ split-K"
    estimate, low, high = re.search(pattern, line).groups()
    assert float(low) < float(estimate) < float(high)
    assert f"range {low} to {high} " in geomean
    assert re.search(r"instr/CU +launches 1", counts)
    assert geomean.startswith(f"geomean: estimated {estimate} us +- ")
    assert verdict == "passed: 1 of 1 cases, emulated"
    [case] = json.loads(path.read_text())["cases"]
    assert case["estimated_us"] == pytest.approx(float(estimate), abs=0.005)
    assert [case[key] for key in ("m", "n", "k", "status")] == [4, 64, 512, "pass"]
    assert (case["measured_us"], case["warnings"], len(case["launches"])) == (None, [], 1)
    assert case["rough"] == []
    assert case["estimated_range_us"] == pytest.approx([float(low), float(high)], abs=0.005)


def test_the_range_of_a_geomean_takes_one_set_of_constants_at_a_time():
    cases = Estimated(4, 0.04, (), (2, 9)), Estimated(4, 0.2, (), (8, 4))
    geomean = Estimated.geomean(cases)
    assert (*geomean.range, geomean.error) == pytest.approx((4, 6, 0.2))


def test_profile_explains_one_call_and_writes_its_timeline(evaluate, write_entry, tmp_path):
    arguments = "--shape", "4,64,128", "--submission", write_entry(copying()), "--emulate"
    run = evaluate("profile", *arguments, "--timelines", tmp_path, "--json", tmp_path / "a.json")
    assert run.status == 0
    assert run.out.count("\n    copy\n") == 1
    assert "512 bytes; 0 read, 512 written" in run.out
    assert "bound by" in run.out
    assert "estimated only roughly" in run.out
    assert set(re.findall(r"(?:\+-|error is) (\S+%)", run.out)) == {f"{ROUGH_ERROR:.1%}"}
    assert json.loads((tmp_path / "a.json").read_text())["cases"][0]["rough"]
    assert json.loads((tmp_path / "timeline-4x64x128.json").read_text())["traceEvents"]

    run = evaluate("profile", *arguments, "--timelines", tmp_path, service=True)
    report = base64.b64decode(run.result["benchmark.0.report"], b"+*").decode()
    assert "512 written" in report
    assert not re.search(r"estimate|\bus\b", report)


def test_a_kernel_that_writes_an_input_fails(evaluate, write_cases, write_entry):
    entry = write_entry(copying(target="data[0]"))
    run = evaluate("test", write_cases(4), "--submission", entry, "--emulate")
    assert run.status == 112
    assert "    KernelFault: write to an input" in run.out
    assert re.search(r"\bA\b", run.out)


def test_leaderboard_checks_a_new_input(evaluate, write_cases, write_entry):
    entry = write_entry("""
        saved = []
        def custom_kernel(data):
            saved.append(ref_kernel(data))
            return saved[0]
    """)
    run = evaluate("leaderboard", write_cases(4), "--submission", entry, "--emulate")
    assert run.status == 112
    assert "outputs are wrong" in run.out


@pytest.mark.slow
def test_compare_names_no_winner_on_a_rough_estimate(evaluate, write_cases, write_entry):
    a = write_entry(copying(), name="a.py")
    b = write_entry(copying("{1: 0, 2: 1, 4: 100}[len(c)]"), name="b.py")
    run = evaluate("compare", a, b, write_cases(4, n=64), "--shape", "2,128,128", "--emulate")
    assert run.status == 0
    assert re.search(r"m=4 .* no winner: A's estimate is rough", run.out)
    assert re.search(r"m=2 .* B/A 1.000 .* within the model's error", run.out)
    run = evaluate("compare", a, b, "--shape", "1,256,128", "--emulate")
    assert run.status == 112
    assert re.search(rf"m=1 .* FAIL  {b}\n +256 of 256 outputs are wrong", run.out)
