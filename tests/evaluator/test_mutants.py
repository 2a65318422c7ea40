"""A sample of `python -m bench.mutation`, each on the default case that shows it soonest."""

import re

import pytest

from bench.mutants import MUTANTS
from bench.mutation import first_failure, mutated


def test_every_mutant_still_applies_to_the_entry():
    assert len({mutated(name) for name in MUTANTS}) == len(MUTANTS) >= 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("a row too many stored", "5,208,320", "out of bounds"),
        ("scale padding used", "5,208,320", "outputs are wrong"),
        ("sums stored without sc1", "13,80,8384", "hand-over|race"),
        ("sums loaded without sc1", "13,80,8384", "hand-over|race"),
        ("no polling", "13,80,8384", "hand-over|race"),
    ],
)
def test_a_bug_in_the_hip_kernel_fails_the_entry(name, shape, cause):
    assert re.search(cause, first_failure(mutated(name), "--shape", shape) or "")
