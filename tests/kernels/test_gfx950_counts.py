"""What the gfx950 code is made of, and how it runs. These are counts and estimates."""

import re

import pytest

import submission
import task
from mxfp4_mm.gfx950 import emulate
from tests.kernels.support import OFFICIAL

BENCHMARKS = [(case["m"], case["n"], case["k"]) for case in task.BENCHMARKS]


def launches(plan, shape, *, execute=True):
    a, b_shuffle, b_scale_sh = submission._trial_inputs(*shape, "cpu")
    with emulate(execute=execute) as chip:
        chip.protect(A=a, B_shuffle=b_shuffle, B_scale_sh=b_scale_sh)
        submission.run(plan, a, b_shuffle, b_scale_sh)
    return chip.launches


@pytest.mark.parametrize("shape", OFFICIAL, ids=str)
def test_every_plan_uses_the_fp4_instructions_and_spills_nothing(shape):
    for plan in submission.candidates("gfx950", *shape):
        product, *merge = launches(plan, shape, execute=False)
        assert "v_cvt_scalef32_pk_fp4_bf16" in product.assembly, plan
        assert re.search("v_mfma_scale_f32_16x16x128_f8f6f4.*cbsz:4 blgp:4", product.assembly), plan
        assert not any(launch.spills or launch.scratch_bytes for launch in [product, *merge]), plan


@pytest.mark.parametrize("shape", BENCHMARKS, ids=str)
def test_the_default_plan_is_one_launch_that_wastes_no_load(shape):
    default, *_ = submission.candidates("gfx950", *shape)
    [launch] = launches(default, shape)
    assert launch.workgroups <= launch.resident_workgroups
    assert launch.loop_lds_bank_conflicts == 0
    assert "kernarg_preload_length 14" in launch.assembly
    # Two loads of A, one after the other, share each line.
    assert [launch.tensors[name].worst_line_use for name in ("A", "B_shuffle")] == [0.5, 1]
    codes, scales = (launch.tensors[name].bytes_read for name in ("B_shuffle", "B_scale_sh"))
    assert scales * 16 == codes  # so each scale word is loaded once


@pytest.mark.parametrize(
    ("shape", "plan", "budget"),
    [
        (BENCHMARKS[1], submission._TritonPlan(16, 128, 512, splits=14), 2920),
        (BENCHMARKS[4], submission._TritonPlan(16, 128, 512, gluon=True), 5920),
        (BENCHMARKS[5], submission._TritonPlan(16, 256, 512, warps=8), 7048),
    ],
)
def test_triton_plans_take_no_more_than_the_starting_entry(shape, plan, budget):
    assert plan in submission.candidates("gfx950", *shape)
    assert sum(launch.busiest_cu_instructions for launch in launches(plan, shape)) <= budget


def test_the_triton_split_has_all_its_loads_in_flight_at_once():
    plan = submission._TritonPlan(16, 128, 512, splits=14)
    assert [launch.round_trips for launch in launches(plan, BENCHMARKS[1])] == [1, 1]


@pytest.mark.parametrize(
    ("shape", "budget"),
    [(BENCHMARKS[1], 8.1), (BENCHMARKS[4], 8.1), (BENCHMARKS[5], 7.8)],
    ids=str,
)
def test_the_default_plan_keeps_its_estimated_time(shape, budget):
    inputs = submission._trial_inputs(*shape, "cpu")
    default, *_ = submission.candidates("gfx950", *shape)
    with emulate() as chip:
        submission.run(default, *inputs)
    assert chip.estimate().ranked_microseconds <= budget
