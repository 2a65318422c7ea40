"""The tuner, on the emulator, with times that each test sets."""

import pytest
import torch
import triton

from mxfp4_mm.gfx950 import emulate
from tests.kernels.support import ones


@pytest.fixture
def tuner(load_entry, monkeypatch):
    """An entry whose plans for (4, 64, 512) get slower down the list, but for those in `times`."""
    entry = load_entry()
    entry.plans, entry.times, entry.timed = entry.candidates("gfx950", 4, 64, 512), {}, []

    def benchmark(call, **options):
        plan = call.args[0]
        entry.timed.append(plan)
        if isinstance(time := entry.times.get(plan, 10 + len(entry.timed)), Exception):
            raise time
        return [time] * 3

    with emulate(), monkeypatch.context() as patch:
        patch.setattr(triton.runtime.driver.active, "get_benchmarker", lambda: benchmark)
        yield entry


def test_the_fastest_plan_wins_and_serves_its_bucket(tuner):
    tuner.times[tuner.plans[1]] = 1
    assert tuner.best_plan(*ones(4, 64, 512, "cpu")) == tuner.plans[1]
    assert tuner.best_plan(*ones(3, 64, 512, "cpu")) == tuner.plans[1]
    assert tuner.timed == list(tuner.plans)
    tuner.best_plan(*ones(5, 64, 512, "cpu"))
    assert len(tuner.timed) > len(tuner.plans)


def test_a_fast_but_wrong_plan_is_dropped(tuner, monkeypatch):
    launch = tuner._CppPlan._launch

    def launch_one_wrong(plan, *arguments):
        launch(plan, *arguments)
        if plan == tuner.plans[0]:
            arguments[-1][-1, -1] *= -1

    monkeypatch.setattr(tuner._CppPlan, "_launch", launch_one_wrong)
    with pytest.warns(UserWarning, match=r"dropped the plan C\+\+ split-K 16x32.*result differs"):
        assert tuner.best_plan(*ones(4, 64, 512, "cpu")) == tuner.plans[1]


def test_a_plan_that_fails_is_dropped(tuner):
    tuner.times[tuner.plans[0]] = RuntimeError("out of registers")
    with pytest.warns(UserWarning, match="dropped the plan .*out of registers"):
        assert tuner.best_plan(*ones(4, 64, 512, "cpu")) == tuner.plans[1]


def test_running_out_of_memory_decides_nothing(tuner):
    tuner.times[tuner.plans[0]] = torch.OutOfMemoryError()
    with pytest.raises(torch.OutOfMemoryError):
        tuner.best_plan(*ones(4, 64, 512, "cpu"))
    tuner.times.clear()
    assert tuner.best_plan(*ones(4, 64, 512, "cpu")) == tuner.plans[0]


def test_tuning_leaves_the_global_random_state_alone(tuner):
    before = torch.get_rng_state()
    tuner.best_plan(*ones(4, 64, 512, "cpu"))
    assert torch.equal(torch.get_rng_state(), before)
