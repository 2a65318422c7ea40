"""The tuner, on the emulator, with times that each test sets."""

from dataclasses import dataclass

import pytest
import torch
import triton

import mxfp4_mm
import reference
import submission
from mxfp4_mm.gfx950 import emulate
from tests.kernels.support import chip, ones

SHAPE = 4, 64, 512
PLANS = submission.candidates("gfx950", *SHAPE)
RIGHT = submission._HipSplitK(16, 4, "CACHED", pairs=1)
SLOW = submission._TritonPlan(16, 32, 256)


class Stopwatch:
    """A plan takes longer than those timed before it, unless `times` has a time or an error."""

    def __init__(self):
        self.times, self.timed = {}, []

    def __call__(self, call, *, grad_to_none, **options):
        list(grad_to_none)  # as Triton's benchmarker does before each run
        plan = call.args[1]
        self.timed.append(plan)
        if isinstance(time := self.times.get(plan, 10 + len(self.timed)), Exception):
            raise time
        return [time] * 3


@dataclass(frozen=True)
class Spoilt:
    """A right plan, with something done to its scales before it runs, or to C afterwards."""

    before: object = torch.clone
    after: object = torch.clone

    def launch(self, chip, a, b, scales, c):
        RIGHT.launch(chip, a, b, self.before(scales), c)
        self.after(c)


@pytest.fixture
def stopwatch(monkeypatch):
    stopwatch = Stopwatch()
    with emulate(), monkeypatch.context() as patch:
        patch.setattr(submission, "_FILL_VALUES", 1000)
        patch.setattr(triton.runtime.driver.active, "get_benchmarker", lambda: stopwatch)
        yield stopwatch


def test_the_fastest_plan_wins_and_serves_its_bucket(stopwatch):
    stopwatch.times[SLOW] = 1
    assert submission.best_plan(*ones(4, 64, 512, "cpu")) == SLOW
    assert submission.best_plan(*ones(3, 64, 512, "cpu")) == SLOW
    assert stopwatch.timed == list(PLANS)
    submission.best_plan(*ones(5, 64, 512, "cpu"))
    assert len(stopwatch.timed) > len(PLANS)


@pytest.mark.parametrize(
    "wrong",
    [
        Spoilt(after=lambda c: c[-1, -1].neg_()),
        Spoilt(before=lambda scales: scales.clamp(125, 127)),
        Spoilt(before=lambda scales: scales.clamp(40, 220)),
    ],
    ids=["one output", "scales near 1 only", "all but extreme scales"],
)
def test_a_fast_but_wrong_plan_is_dropped(stopwatch, wrong):
    with pytest.warns(UserWarning, match="dropped the plan Spoilt.*result differs"):
        assert submission._tune(chip(), [wrong, RIGHT], *SHAPE) == RIGHT


def test_a_plan_that_adds_an_earlier_calls_sums_is_dropped(stopwatch):
    first = []
    stale = Spoilt(after=lambda c: c.copy_(first[0]) if first else first.append(c.clone()))
    with pytest.warns(UserWarning, match="dropped the plan Spoilt.*result differs"):
        assert submission._tune(chip(), [stale, RIGHT], *SHAPE) == RIGHT


def test_the_library_wins_if_it_is_right_however_slow_its_first_calls(stopwatch):
    right = submission._Library(mxfp4_mm.gemm)
    wrong = submission._Library(lambda *tensors, out: out.zero_())
    stopwatch.times[RIGHT] = 1
    assert submission._tune(chip(), [right, RIGHT], *SHAPE) == right
    with pytest.warns(UserWarning, match="dropped the plan mxfp4_mm.gemm"):
        assert submission._tune(chip(), [wrong, RIGHT], *SHAPE) == RIGHT


def test_no_kernel_is_the_judge_of_the_others(stopwatch, monkeypatch):
    monkeypatch.setattr(submission._TritonPlan, "launch", lambda *_, **__: 1 / 0)
    stopwatch.times[RIGHT] = 1
    assert submission.best_plan(*ones(*SHAPE, "cpu")) == RIGHT


def test_with_no_right_plan_the_caller_is_told(stopwatch):
    with pytest.warns(UserWarning, match="dropped"), pytest.raises(RuntimeError, match="no plan"):
        submission._tune(chip(), [Spoilt(after=torch.Tensor.zero_)], *SHAPE)


@pytest.mark.parametrize("shape", [(17, 48, 192), (3, 272, 1856)])
def test_the_tuners_expected_result_is_the_references(shape):
    a, b, scales = submission._trial_inputs(*shape, "cpu", spread=62)
    expected = reference.ref_kernel((a, None, None, b, scales))
    assert expected.isfinite().all()
    assert torch.equal(submission._plain_product(a, b, scales), expected)


def test_a_plan_that_fails_is_dropped(stopwatch):
    stopwatch.times[submission._PLAIN] = RuntimeError("out of registers")
    with pytest.warns(UserWarning, match="dropped the plan Triton fused.*out of registers"):
        assert submission._tune(chip(), [submission._PLAIN, RIGHT], *SHAPE) == RIGHT


def test_running_out_of_memory_decides_nothing(stopwatch):
    stopwatch.times[RIGHT] = torch.OutOfMemoryError()
    with pytest.raises(torch.OutOfMemoryError):
        submission.best_plan(*ones(*SHAPE, "cpu"))
    stopwatch.times[RIGHT] = 1
    assert submission.best_plan(*ones(*SHAPE, "cpu")) == RIGHT


def test_tuning_leaves_the_global_random_state_alone(stopwatch):
    before = torch.get_rng_state()
    submission.best_plan(*ones(*SHAPE, "cpu"))
    assert stopwatch.timed
    assert torch.equal(torch.get_rng_state(), before)
