"""Which plans Hopper's back end offers, which needs no GPU."""

import itertools

import pytest

from mxfp4_mm._hopper import candidates, families
from mxfp4_mm._hopper.plans import Pipelined, SplitK, Warpgroup

SHAPES = [*itertools.product([1, 17, 128, 1000, 2**31 - 1], [16, 2880, 2**22], [64, 2880, 2**22])]


def offered(shape, *options, units=132):
    return candidates(*shape, units, families(*options))


@pytest.mark.parametrize(
    ("options", "modes"),
    [
        (("mxfp4", True), {"ROUNDED"}),
        (("mxfp4", False), {"ROUNDED", "NARROWED"}),
        (("bf16", True), {"UNROUNDED"}),
        (("bf16", False), {"UNROUNDED"}),
    ],
)
def test_options_get_only_their_own_kernels_and_one_that_needs_no_memory(options, modes):
    lists = {shape: offered(shape, *options) for shape in SHAPES}
    assert {plan.mode for plans in lists.values() for plan in plans} == modes
    for shape, plans in lists.items():
        assert not all(plan.scratch_bytes(*shape) for plan in plans)


def test_the_entry_is_never_offered_fp8():
    assert {plan.mode for shape in SHAPES for plan in candidates(*shape, 132)} == {"ROUNDED"}


@pytest.mark.parametrize(
    ("shape", "plan"),
    [
        ((32, 4096, 512), SplitK(16, 32, 8)),
        ((4, 4096, 4096), SplitK(8, 32, 32)),
        ((16, 2112, 7168), Warpgroup(16, 192, 8)),
        ((64, 7168, 2048), Warpgroup(64, 128, 2)),
        ((256, 3072, 1536), Warpgroup(64, 192, 2)),
        ((3, 3584, 18944), Pipelined(16, 128, 4)),
        ((128, 4608, 7168), Pipelined(128, 128, 3)),
        ((384, 14336, 4096), Pipelined(192, 128)),
    ],
    ids=str,
)
def test_the_default_is_the_plan_that_measured_fastest_on_an_h100(shape, plan):
    assert offered(shape)[0] == plan


def test_a_part_of_a_gpu_gets_plans_too():
    assert all(offered(shape, units=1) for shape in SHAPES)


def test_a_family_that_is_left_out_is_not_offered():
    others = tuple(family for family in families() if family.name != "pipelined")
    assert type(candidates(4096, 4096, 4096, 132, others)[0]) is Warpgroup
    assert candidates(4096, 4096, 4096, 132, ()) == []
