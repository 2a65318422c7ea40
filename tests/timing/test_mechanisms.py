"""Each mechanism costs what its source says, on a kernel that does little else."""

import re

import pytest
import torch
from pytest import approx

from mxfp4_mm.gfx950._timing.costs import DEFAULT as COST

MIB = 1 << 20
LOOP = COST["branch"] + 3 * COST["issue"]  # count, compare and branch
WHOLE_CHIP = {"groups": 256, "threads": 256}
FOLD = {**WHOLE_CHIP, "lds": 4}


@pytest.fixture
def cycles(estimate):
    return lambda *args, **kwargs: estimate(*args, **kwargs).kernel_microseconds * COST["clock"]


@pytest.fixture
def turn(cycles):
    """The cycles that one more turn of a kernel's loop takes."""
    return lambda kernel, **launch: (
        (cycles(kernel, 20, **launch) - cycles(kernel, 10, **launch)) / 10
    )


@pytest.mark.parametrize(("kernel", "each"), [("adds", 4), ("exponentials", 8)])
def test_a_wave_issues_in_order(turn, kernel, each):
    assert turn(kernel) == approx(64 * each + LOOP)


def test_the_fp4_matrix_instruction_takes_16_cycles(turn):
    assert turn("products") == approx(64 * 16, abs=LOOP)


def test_four_simds_work_side_by_side_and_a_fifth_wave_shares_one(turn):
    assert turn("adds", threads=256) == approx(turn("adds"))
    assert turn("adds", threads=320) == approx(2 * 64 * 4, abs=LOOP)


def test_every_fourth_misaligned_instruction_costs_four_cycles(turn):
    assert abs(turn("long_adds") - turn("long_adds_shifted")) == approx(16 * 4)


def test_a_barrier_waits_for_the_slowest_wave(estimate):
    profile = estimate("straggler", 100, threads=256).profile()
    assert re.search(r" 7[2-5]\.\d%  barrier ", profile)  # three waves of four only wait


@pytest.mark.parametrize("ways", [2, 8])
def test_bank_conflicts_multiply_the_time_of_the_lds(cycles, ways):
    launch = {"threads": 256, "lds": 8192}
    extra = cycles("lds_writes", ways, **launch) - cycles("lds_writes", 1, **launch)
    assert extra == approx(4 * 256 * 2 * (ways - 1), rel=0.05)


@pytest.mark.parametrize(
    ("kernel", "latency"),
    [
        ("chase_hits", "l1_latency"),
        ("chase_past_l1", "l2_latency"),
        ("chase_misses", "memory_latency"),
    ],
)
def test_a_dependent_load_takes_the_latency_of_its_level(turn, kernel, latency):
    assert COST[latency] < turn(kernel) < COST[latency] + 70


def test_scattered_lanes_hold_the_l1_longer(cycles):
    assert cycles("gather", 1) == approx(256 * 16 + COST["memory_latency"], rel=0.2)
    assert cycles("gather", 8) == approx(256 * 64 * COST["tag_lookup"], rel=0.15)


@pytest.mark.parametrize("threads", [256, 512])
def test_more_waves_cannot_widen_the_window_of_loads(estimate, threads):
    result = estimate("read_own", 2048 // threads, threads=threads)
    trips = MIB / (32 << 10)
    assert result.kernel_microseconds == approx(trips * COST["memory_latency"] / 2400, rel=0.1)
    assert "bound by   the window of loads in flight" in result.profile()


def test_the_whole_chip_is_bound_by_memory(estimate):
    plain, past_caches = (estimate(it, mib=32, **WHOLE_CHIP) for it in ("read_own", "read_own_nt"))
    assert "bound by   memory bandwidth" in plain.profile()
    start = plain.kernel_microseconds - 32 * MIB / 5.8e6  # at the 5.8 TB/s that AKLR measured
    assert 0.5 < start < 1.2
    assert 1.04 < plain.kernel_microseconds / past_caches.kernel_microseconds < 1.09


def test_a_die_shares_its_l2_and_the_dies_share_the_last_level(estimate):
    within, across, across_nt = (
        estimate(kernel, mib=4, **WHOLE_CHIP)
        for kernel in ("read_with_die", "read_across_dies", "read_across_dies_nt")
    )
    assert "of which 3% miss" in within.profile()
    assert "of which 100% miss" in across.profile()
    assert within.microseconds < across.microseconds < across_nt.microseconds / 1.04


def test_a_second_launch_finds_its_input_in_the_last_level(chip, launch):
    data = torch.zeros(MIB // 4, dtype=torch.int32)
    launch("chase_misses", 20, data=data)
    first = chip.estimate().kernel_microseconds
    launch("chase_misses", 20, data=data)
    second = chip.estimate().kernel_microseconds - first - COST["launch_gap"]
    assert second / first == approx(COST["last_level_latency"] / COST["memory_latency"], rel=0.1)


def test_preloaded_arguments_save_what_was_measured(estimate):
    loaded, preloaded = estimate("copy_struct"), estimate("copy_preloaded")
    assert 0.2 <= loaded.kernel_microseconds - preloaded.kernel_microseconds <= 0.3


def test_one_workgroup_too_many_takes_another_round(cycles):
    whole_lds = {"lds": 160 << 10}
    full, over = (cycles("adds", 50, groups=groups, **whole_lds) for groups in (256, 257))
    assert over == approx(2 * full, rel=0.05)
    assert cycles("adds", 50, groups=257) == approx(full, rel=0.05)


def test_hand_overs_cost_what_was_measured(estimate):
    """The ranges are AKLR's, on its own kernels."""
    parts, counted, crowded, fenced = (
        estimate(kernel, spacing, **FOLD).kernel_microseconds
        for kernel, spacing in (
            ("parts_only", 32),
            ("fold_write_through", 32),
            ("fold_write_through", 1),
            ("fold_fences", 32),
        )
    )
    assert counted - parts == approx(10.29 - 8.05, rel=0.1)  # wait_free_fold.md, E14
    assert 1.1 <= crowded - counted <= 2.5
    assert 1.4 <= fenced - counted <= 6.5


def test_a_poll_cannot_succeed_before_the_store_that_it_waits_for(cycles):
    work = 40 * (64 * 4 + LOOP)
    assert 2 * work < cycles("relay", 40, groups=9) < 2 * work + 3 * COST["memory_latency"]
