"""Races and hand-overs in global memory. See kernels/coherence.hip."""

import re
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from mxfp4_mm.gfx950 import KernelFault

SOURCE = (Path(__file__).with_name("kernels") / "coherence.hip").read_text()
BITS = {name: int(bit) for name, bit in re.findall(r"\b([A-Z_1]+) = (\d+),", SOURCE)}
GROUPS, THREADS = 8, 128
INPUT = torch.arange(GROUPS * THREADS, dtype=torch.int32)
SUMS = INPUT.view(GROUPS, THREADS).sum(0).tolist()
RACE, UNSAFE = "global race", "unsafe hand-over"


@pytest.fixture
def run(build):
    extension = build("coherence")

    def run(kernel, n=0, groups=GROUPS, out=None, data=INPUT):
        out = torch.zeros(8192, dtype=torch.int32) if out is None else out
        assert extension.run(kernel, out, data, n, groups=groups, threads=THREADS, lds=4) == 0
        return out

    return run


def bits(names):
    return sum(BITS[name] for name in names.split())


def results(out):
    return out[:THREADS].view(torch.float32).tolist()


def fault_of(run, *arguments):
    with pytest.raises(KernelFault) as caught:
        run(*arguments)
    return caught.value


@pytest.mark.parametrize("protocol", ["", "EACH_WAVE", "FENCED", "FENCED EACH_WAVE"])
def test_both_protocols_pass_and_reset_their_counters(run, chip, protocol):
    out = run("last_to_arrive_adds", bits(protocol))
    assert results(out) == SUMS
    out[:THREADS] = 0
    assert results(run("last_to_arrive_adds", bits(protocol), out=out)) == SUMS
    assert not chip.warnings


@pytest.mark.parametrize(
    ("without", "kind", "explanation"),
    [
        *(
            (f"{who} {piece}", UNSAFE, explanation)
            for who in ("", "EACH_WAVE")
            for piece, explanation in (
                ("STORE_SC1", "it has no sc1, and no buffer_wbl2"),
                ("STORE_WAIT", "no s_waitcnt vmcnt of its wave"),
                ("LOAD_SC1", "it has no sc1, and no buffer_inv"),
                ("FENCED WRITE_BACK", "no buffer_wbl2"),
                ("FENCED WRITE_BACK_SC1", "no buffer_wbl2"),
                ("FENCED WRITE_BACK_WAIT", "no buffer_wbl2"),
                ("FENCED ATOMIC_WAIT", "no buffer_inv"),
                ("FENCED INVALIDATE", "no buffer_inv"),
                ("FENCED INVALIDATE_SC1", "no buffer_inv"),
            )
        ),
        ("FENCED STORE_WAIT", UNSAFE, "no s_waitcnt vmcnt of its wave"),
        ("FENCED VECTOR_LOAD", UNSAFE, "the scalar cache"),
        ("FIRST_BARRIER", RACE, "no chain of barriers"),
        ("FENCED FIRST_BARRIER", RACE, "no chain of barriers"),
    ],
)
def test_a_hand_over_without_any_one_piece_is_caught(run, without, kind, explanation):
    fault = fault_of(run, "last_to_arrive_adds", bits(without))
    assert fault.kind == kind, fault
    assert explanation in str(fault)


def test_a_write_back_covers_its_own_waves_stores_without_a_wait(run):
    assert results(run("last_to_arrive_adds", bits("FENCED EACH_WAVE STORE_WAIT"))) == SUMS


@pytest.mark.parametrize("kernel", ["chain_of_flags", "tagged_slots", "float_atomics"])
def test_other_sound_ways_to_add_pass(run, chip, kernel):
    assert results(run(kernel)) == SUMS
    assert not chip.warnings


def test_hips_own_fences_pass(run, chip):
    assert results(run("last_to_arrive_in_plain_hip")) == SUMS
    assert not chip.warnings


def test_a_wait_that_the_compiler_drops_is_a_warning(run, chip):
    assert results(run("last_to_arrive_in_plain_hip", 1)) == SUMS
    assert [warning.kind for warning in chip.warnings] == ["write-back not waited for"]


def test_a_flag_without_fences_is_caught(run):
    assert fault_of(run, "chain_of_flags", 1).kind == UNSAFE


def test_a_race_names_both_accesses_and_their_lines(run, chip):
    fault = fault_of(run, "float_atomics", 1)
    assert (fault.kind, fault.tensor, chip.faults) == (RACE, "argument 0", [fault])
    for part in ("global_atomic_add_f32", "global_store_dword", "*RESULT = 0;", "(0, 0, 0) writes"):
        assert part in str(fault)


def test_a_barrier_orders_a_workgroups_own_accesses(run):
    assert "no barrier orders the two" in str(fault_of(run, "read_back", 0, 1))
    assert run("read_back", 1, 1)[256:384].tolist() == list(range(127, -1, -1))


def test_a_tensor_that_is_read_first_is_checked_and_updated_once(run):
    assert run("overwrite_what_others_read")[:1024].tolist() == [1] * 1024
    assert " reads at `global_load" in str(fault_of(run, "overwrite_what_others_read", 1))


def test_waves_may_write_one_place_only_with_one_value(run):
    assert run("write_one_place")[0] == 7
    assert "different values at once" in str(fault_of(run, "write_one_place", 1))


def test_races_are_told_byte_by_byte(run):
    out = run("write_neighbouring_bytes").view(torch.uint8)
    assert out[:1024].tolist() == list(range(GROUPS)) * THREADS
    assert "offset 3 of" in str(fault_of(run, "write_neighbouring_bytes", 1))


def test_a_second_order_shows_a_kernel_that_counts_on_the_first(run, chip):
    places = run("count_on_the_order")[:GROUPS].tolist()
    assert places != sorted(places) == list(range(GROUPS))
    assert run("count_on_the_order")[:GROUPS].tolist() == places
    assert [warning.kind for warning in chip.warnings] == ["order-dependent result"]
    assert "in a shuffled order" in str(fault_of(run, "count_on_the_order", 1))


@pytest.mark.parametrize("leaves_slots_full", [0, 1])
def test_early_starters_end_last_so_a_stale_slot_shows(run, leaves_slots_full):
    out = run("last_to_start_adds", leaves_slots_full, data=2 * INPUT)
    assert results(out) == [2 * it for it in SUMS]
    run("last_to_start_adds", leaves_slots_full, out=out)
    assert (results(out) != SUMS) == leaves_slots_full


def test_a_poll_that_nobody_will_answer_is_endless_at_once(run):
    fault = fault_of(run, "last_to_start_adds", 2)
    assert (fault.kind, fault.workgroup) == ("endless kernel", (GROUPS - 1, 0, 0))
    assert "no wave that is running will make one" in str(fault)


def test_a_loop_that_changes_only_memory_is_not_endless(run):
    assert run("count_in_memory", 40, groups=1)[0] == 40


@triton.jit
def last_adds(partials, counter, out, SEMANTICS: tl.constexpr, BARRIER: tl.constexpr):
    i = tl.arange(0, 256)
    tl.store(partials + tl.program_id(0) * 256 + i, tl.program_id(0))
    if BARRIER:
        tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem=SEMANTICS) == tl.num_programs(0) - 1:
        total = tl.zeros((256,), tl.float32)
        for group in range(tl.num_programs(0)):
            total += tl.load(partials + group * 256 + i)
        tl.store(out + i, total)
        tl.store(counter, 0)


def run_last_adds(semantics, barrier, groups=GROUPS):
    out = torch.zeros(256)
    counter = torch.zeros(1, dtype=torch.int32)
    last_adds[(groups,)](torch.empty(groups, 256), counter, out, semantics, barrier)
    return out


def test_tritons_acquire_and_release_pass_even_in_a_grid_larger_than_the_chip(chip):
    assert run_last_adds("acq_rel", True, 2100).eq(sum(range(2100))).all()
    assert not chip.warnings


@pytest.mark.parametrize(
    ("semantics", "barrier", "kind"),
    [("relaxed", True, UNSAFE), ("release", True, UNSAFE), ("acq_rel", False, RACE)],
)
def test_triton_needs_both_halves_and_a_barrier(chip, semantics, barrier, kind):
    assert fault_of(run_last_adds, semantics, barrier).kind == kind


@triton.jit
def add_under_a_lock(lock, out):
    i = tl.arange(0, 256)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(out + i, tl.load(out + i) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_a_triton_lock_passes(chip):
    out = torch.zeros(256)
    add_under_a_lock[(16,)](torch.zeros(1, dtype=torch.int32), out)
    assert out.eq(16).all()
    assert not chip.warnings


@triton.jit
def shift(source, target):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(target + i, tl.load(source + i))


def test_two_views_of_one_tensor_race(chip):
    whole = torch.arange(192.0)
    with pytest.raises(KernelFault, match=RACE):
        shift[(2,)](whole[:128], whole[64:], num_warps=1)
