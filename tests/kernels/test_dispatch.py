"""The lists of plans, which need no device."""

import itertools

import pytest

from submission import _TritonPlan, candidates
from tests.kernels.support import is_cpp

SIZES = [0, 1, 4, 16, 17, 32, 33, 64, 256, 5000], [16, 2112, 65536], [64, 512, 1024, 2880, 7168]


def names(*shape, **options):
    return [str(plan) for plan in candidates("gfx950", *shape, **options)]


@pytest.mark.parametrize("arch", ["gfx950", "sm90"])
def test_lists_are_short_distinct_and_have_both_languages(arch):
    for shape in itertools.product(*SIZES):
        plans = candidates(arch, *shape)
        assert len(set(plans)) == len(set(map(str, plans))) == len(plans) <= 12
        assert set(map(is_cpp, plans)) == {True, False}
        assert plans == candidates(arch, *shape)


@pytest.mark.parametrize(
    ("shape", "plan"),
    [
        ((4, 2880, 512), "Triton fused 8x128x256, 4 warps"),
        ((16, 2112, 7168), "Triton split-K 16x128x512, 4 warps, 14 splits"),
        ((32, 4096, 512), "Triton fused 16x32x256, 4 warps"),
        ((32, 2880, 512), "Triton fused 8x128x256, 4 warps"),
        ((64, 7168, 2048), "Triton fused 16x128x256, 4 warps"),
        ((256, 3072, 1536), "Triton fused 16x256x512, 8 warps"),
    ],
)
def test_tiles_that_did_well_on_the_chip_are_offered(shape, plan):
    assert plan in names(*shape)


def test_a_wider_tile_that_leaves_compute_units_idle_is_offered_too():
    assert {"C++ split-K 32x96x512", "C++ split-K 32x128x512"} <= {*names(256, 3072, 1536)}


def test_splits_fill_the_compute_units_without_exceeding_them():
    plans = candidates("gfx950", 16, 2112, 7168, compute_units=128)
    assert _TritonPlan(16, 128, 512, splits=7) in plans  # 17 tiles each


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="arch is 'gfx942'"):
        candidates("gfx942", 4, 64, 512)
    with pytest.raises(ValueError, match="m = -1"):
        candidates("sm90", -1, 64, 512)
