import itertools
import math

import pytest

from mxfp4_mm._evaluator.timing import Stats, paired_ratio, sample


def test_stats_are_the_sample_statistics():
    assert Stats.of([1.0, 3.0, 5.0]) == Stats(3, 3.0, 2.0, 2 / math.sqrt(3), 1.0, 5.0)


@pytest.mark.parametrize(
    ("times", "keep_going", "runs"),
    [
        ([1000], True, 3),
        ([1000, 2000], True, 100),
        ([1000, 2000], False, 3),
        ([996, 1004], True, 17),
    ],
    ids=["steady", "noisy", "out-of-time", "until-a-thousandth"],
)
def test_sampling_stops_by_the_official_rule(times, keep_going, runs):
    assert sample(itertools.cycle(times).__next__, 100, lambda: keep_going).runs == runs


def test_drift_that_both_entries_share_is_not_noise():
    assert paired_ratio([10, 20, 30], [5, 10, 15]) == (0.5, 0.0)


def test_noise_of_one_entry_is_noise_of_the_ratio():
    assert paired_ratio([10, 10], [19, 21]) == pytest.approx((2.0, 0.1))
