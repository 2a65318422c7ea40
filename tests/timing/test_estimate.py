"""`chip.estimate()`, and the timers that a program sees under `emulate(estimate=True)`."""

import pickle

import pytest
import torch
import triton
import triton.language as tl
from pytest import approx

from mxfp4_mm.gfx950 import Estimate, emulate, visible_gpu
from mxfp4_mm.gfx950._timing import History, Operation, Stopwatch
from mxfp4_mm.gfx950._timing.costs import DEFAULT as COST
from mxfp4_mm.gfx950._timing.costs import plausible_sets


@triton.jit
def total(values, out, size, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, size, BLOCK):
        sums += tl.load(values + start + tl.arange(0, BLOCK))
    tl.store(out, tl.sum(sums))


def test_an_empty_call_and_the_floor(chip, estimate):
    assert chip.estimate().microseconds == 5.8
    short, longer = estimate("adds", 1), estimate("adds", 5)
    assert 6.04 < short.microseconds < longer.microseconds < 6.05


def test_a_long_kernel_reads_its_time_and_the_offset(estimate):
    result = estimate("adds", 100)
    assert isinstance(result, Estimate)
    assert result.microseconds == approx(result.kernel_microseconds + COST["timer_offset"])
    assert result.ranked_microseconds == approx(1.045 * result.microseconds)
    assert str(result).startswith(f"estimated {result.microseconds:.2f} us")


def test_launches_add_up_with_a_gap(chip, launch):
    launch("adds", 100)
    one = chip.estimate()
    launch("adds", 100)
    added = chip.estimate().microseconds - one.microseconds
    assert added == approx(COST["launch_gap"] + one.kernel_microseconds)


def test_the_timers_floor_holds_for_a_first_launch_but_not_for_a_later_one(chip, launch):
    def call(*turns):
        chip.launches.clear()
        for each in turns:
            launch("adds", each)
        return chip.estimate().microseconds

    assert call(5, 100) == approx(call(1, 100), abs=0.01)
    assert call(100, 5) > call(100, 1) + 0.4
    alone = call(100) - COST["timer_offset"]
    assert call(1, 100) == approx(COST["timer_floor"] + COST["launch_gap"] + alone, abs=0.01)


@pytest.mark.parametrize(
    "forget",
    [
        lambda chip: chip.launches.clear(),
        lambda chip: chip.launches.pop(),
        lambda chip: chip.launches.__delitem__(slice(None)),
        lambda chip: setattr(chip, "launches", []),
    ],
)
def test_launches_that_are_taken_out_do_not_count(chip, launch, forget):
    launch("copy_struct")
    alone = chip.estimate().kernel_microseconds
    forget(chip)
    launch("copy_struct")  # on other tensors, which must not matter
    assert chip.estimate().kernel_microseconds == alone


def test_launches_still_pickle_as_a_plain_list(chip, launch):
    launch("adds")
    stored = pickle.dumps(chip.launches)
    assert b"_timing" not in stored
    assert pickle.loads(stored) == chip.launches


def test_other_work_gets_a_rough_cost_and_says_so():
    history = History()
    history.add(Operation("aten.add", 64 << 20, 32 << 20), None)
    history.add(Operation("aten.fill_", 0, 4), None)
    result = Estimate(history.work())
    assert history == []
    assert result.rough == ("aten.add", "aten.fill_")
    assert result.rough_microseconds == approx(result.kernel_microseconds)
    assert 96 / 8 < result.kernel_microseconds - COST["launch_gap"] < 96 / 5  # MB over TB/s
    assert "rough" in str(result) and "aten.add (rough" in result.profile()
    history.clear()
    assert history.work() == []


def test_a_small_rough_copy_costs_about_what_a_replayed_one_does(estimate):
    copy, fill = (Estimate([Operation("aten", read, 256)]).kernel_microseconds for read in (256, 0))
    assert fill < copy == approx(estimate("copy_struct").kernel_microseconds, rel=0.2)


def test_torchs_own_operations_count_as_rough(chip):
    with visible_gpu():
        values = torch.ones(1024, device="cuda")
        chip.launches.clear()
        (values + 1).view(32, 32)
    assert len(chip.estimate().rough) == 1


def test_constants_can_be_scaled(estimate):
    result = estimate("chase_hits", 100)
    slower = result.scaled(l1_latency=2)
    added = (slower.microseconds - result.microseconds) * COST["clock"]
    assert added == approx(99 * COST["l1_latency"], rel=0.01)
    sensitivity = result.sensitivity()
    assert sensitivity["l1_latency"][0] < result.microseconds < sensitivity["l1_latency"][1]
    assert sensitivity["scaled_convert"] == (result.microseconds,) * 2


def test_the_range_is_wide_where_the_published_times_say_little(estimate):
    def width(result):
        low, high = result.range
        assert low <= result.microseconds <= high
        assert len(result.alternatives) == len(plausible_sets())
        return high / low

    # Every published time has many trips to memory, and no fitted one has a fence.
    known = width(estimate("chase_misses", 20))
    assert 1 < known < width(estimate("fold_fences", 32, groups=256, threads=256, lds=4))


def test_alternatives_keep_a_scaled_constant(estimate):
    result = estimate("chase_hits", 100)
    assert result.scaled(l1_latency=4).range[0] > result.range[1]


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"l3": 2}, "no constant 'l3'"),
        *(({"issue": it}, "must be positive") for it in (0, -1, float("nan"), float("inf"))),
    ],
)
def test_a_bad_scale_is_refused(chip, factors, message):
    with pytest.raises(ValueError, match=message):
        chip.estimate().scaled(**factors)


def test_kernels_that_are_only_built_have_no_estimate():
    with emulate(execute=False) as chip, pytest.raises(ValueError, match="execute=False"):
        chip.estimate()
    with pytest.raises(ValueError, match="execute=False"), emulate(execute=False, estimate=True):
        pass


def test_a_benchmark_reads_the_estimate_and_leaves_no_launches(chip, launch):
    milliseconds = triton.testing.do_bench(lambda: launch("adds", 100))
    assert chip.launches == []
    launch("adds", 100)
    assert milliseconds == approx(chip.estimate().microseconds / 1000)


def test_a_benchmark_leaves_out_what_only_the_first_call_does():
    watch, set_up = Stopwatch(), [Operation("aten.zeros", 0, 1 << 20)]
    assert watch.benchmark(lambda: set_up and watch.add(set_up.pop())).rough == ()


@pytest.mark.parametrize(("estimates", "winner"), [(True, 2048), (False, 256)])
def test_autotune_chooses_by_estimated_time(estimates, winner):
    configs = [triton.Config({"BLOCK": block}) for block in (256, 2048, 512)]
    tuned, values, out = (
        triton.autotune(configs, key=["size"])(total),
        torch.ones(8192),
        torch.ones(1),
    )
    with emulate(estimate=estimates) as chip:
        tuned[(1,)](values, out, len(values))
    assert tuned.best_config.kwargs == {"BLOCK": winner}
    assert (out.item(), len(chip.launches)) == (8192, 1)
    assert chip.estimate().microseconds > 6.04
