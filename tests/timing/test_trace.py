"""What the recorder keeps of a launch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from mxfp4_mm.gfx950 import Estimate, _executor
from mxfp4_mm.gfx950._timing.patterns import Patterns


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([1, 4, 16]), st.sampled_from([64, 4096, 2**40]))
def test_a_pattern_holds_the_lines_that_its_lanes_touch(seed, size, spread):
    random = np.random.default_rng(seed)
    addresses = 2**41 + random.integers(spread, size=(5, 64))
    lengths = (size * (random.random((5, 64)) < [[0], [0.1], [0.5], [1], [1]])).astype(np.int8)
    addresses[4] = addresses[3] + 128 * 7
    recorded = Patterns()
    lines, numbers = recorded.split(addresses, lengths)
    used, numbers = np.unique(numbers[1:], return_inverse=True)
    patterns, parts = recorded.tables(used)
    assert lines[0] == 0 and numbers[-2] == numbers[-1]
    for wave, pattern in enumerate(patterns[numbers], 1):
        own = parts[pattern["first"] :][: pattern["lines"]]
        touched = (addresses[wave][lengths[wave] > 0][:, None] + np.arange(size)).ravel()
        assert set(lines[wave] + own["offset"]) == set(touched // 128)
        assert own["bytes"].sum() == 32 * len(set(touched // 32))


@triton.jit
def one_works(first, second, worker):
    """One workgroup reads two tensors in each load. The others end at once."""
    if tl.program_id(0) == worker:
        lanes = tl.arange(0, 64)
        addresses = tl.where(lanes < 32, first.to(tl.int64), second.to(tl.int64))
        pointers, at = addresses.to(tl.pointer_type(tl.int32)) + lanes, 0
        for _ in range(20):
            at += 64 + tl.max(tl.load(pointers + at))
        tl.store(first, at)


def estimate_with(chip, groups, worker):
    chip.launches.clear()
    first, second = (torch.zeros(2048, dtype=torch.int32) for _ in range(2))
    one_works[(groups,)](first, second, worker, num_warps=1)
    assert first[0] == 20 * 64
    return chip.estimate()


def test_the_die_with_the_most_work_is_the_one_replayed(chip):
    on_first, on_other = (estimate_with(chip, 16, worker) for worker in (8, 5))
    assert on_first.kernel_microseconds > 20 * 0.5
    assert abs(on_other.microseconds - on_first.microseconds) < 0.05


def test_work_late_in_a_large_launch_is_not_missed(chip):
    assert estimate_with(chip, 2100, 2053).kernel_microseconds > 20 * 0.5


@triton.jit
def all_work(x):
    tl.store(x + tl.program_id(0), tl.load(x + tl.program_id(0)) + 1)


def test_a_last_batch_that_misses_the_replayed_die_adds_no_workgroup_to_it(chip, monkeypatch):
    times = []
    for workgroups in 256, 255:  # in a batch
        monkeypatch.setattr(_executor, "_BATCH_WAVES", workgroups * 16)
        chip.launches.clear()
        all_work[(256,)](torch.zeros(256), num_warps=16)
        times.append(chip.estimate().microseconds)
    assert times[0] == times[1]


@triton.jit
def copy_through(table, ROWS: tl.constexpr):
    """Each row of the table has a source and a target. One load reads all of a program's rows."""
    rows = table + 2 * (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes = tl.arange(0, 64 // ROWS)[None, :]
    source = tl.load(rows).to(tl.pointer_type(tl.int32))
    tl.store(tl.load(rows + 1).to(tl.pointer_type(tl.int32)) + lanes, tl.load(source + lanes))


@pytest.mark.parametrize("rows", [1, 4])
def test_tensors_that_are_reached_through_a_table_are_estimated_wherever_they_lie(chip, rows):
    times = []
    for padding in (0, 1000, 1 << 20):  # which moves them on the host
        tensors = [torch.full((64 + padding,), i, dtype=torch.int32)[:64] for i in range(32)]
        table = torch.tensor([tensor.data_ptr() for tensor in tensors])
        chip.launches.clear()
        copy_through[(16 // rows,)](table, rows, num_warps=1)
        assert [int(tensor[0]) for tensor in tensors[1::2]] == [*range(0, 32, 2)]
        times.append(chip.estimate().kernel_microseconds)
    assert 1 < min(times) == max(times) < 3  # two trips to memory


@pytest.mark.parametrize(
    ("array", "field", "change", "message"),
    [
        ("accesses", "line", lambda lines: lines << 8, "in none of the launch's tensors"),
        ("code", "addressed", np.ones_like, "not those of its instructions"),
        ("code", "kind", np.zeros_like, "does not end"),
    ],
)
def test_a_damaged_trace_is_refused_and_not_replayed(chip, array, field, change, message):
    estimate_with(chip, 1, 0)
    (trace,) = chip._history.work()
    damaged = trace.arrays[array].copy()
    damaged[field] = change(damaged[field])
    with pytest.raises(RuntimeError, match=message):
        Estimate([replace(trace, arrays={**trace.arrays, array: damaged})])
