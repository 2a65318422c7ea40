"""Which plans Hopper's back end offers, which needs no GPU."""

import itertools

import pytest
import torch

from mxfp4_mm._backends.call import Call, Gate, Mixture, Rotation
from mxfp4_mm._backends.hopper import candidates, schedule
from mxfp4_mm._backends.hopper.launches import divisor
from mxfp4_mm._backends.hopper.plans import sensible
from mxfp4_mm._backends.hopper.tiling import tiling_of
from mxfp4_mm._backends.plan import Address, Plan

SHAPES = [*itertools.product([1, 17, 128, 1000, 2**31 - 1], [16, 2880, 2**22], [64, 2880, 2**22])]


@pytest.mark.parametrize("options", [("mxfp4", True), ("mxfp4", False), ("bf16", True)], ids=str)
def test_only_inexact_calls_get_fp8_and_all_get_a_plan_that_needs_no_memory(options):
    lists = {call: candidates(call, 132) for call in (Call(*it, *options) for it in SHAPES)}
    kernels = {plan.kernel for plans in lists.values() for plan in plans}
    assert ("pipelined_fp8" in kernels) != options[1]
    for call, plans in lists.items():
        schedules = (schedule(call, plan, 132, Address("a"), Address("c")) for plan in plans)
        assert not all(it.scratch_bytes for it in schedules)


@pytest.mark.parametrize(
    ("shape", "plan"),
    [
        ((32, 4096, 512), "warp_split 16x32, 8, 2"),
        ((32, 2880, 512), "warp_split 16x48, 8, 2"),
        ((4, 4096, 4096), "warp_split 8x32, 32, 1"),
        ((16, 2112, 7168), "warpgroup 16x192, 8 splits"),
        ((64, 7168, 2048), "warpgroup 64x128, 2 splits"),
        ((256, 3072, 1536), "warpgroup 64x192, 2 splits"),
        ((384, 3072, 1024), "warpgroup 48x192"),
        ((512, 3072, 1024), "warpgroup 64x192"),
        ((4096, 1024, 4096), "predecoded 128x256"),
        ((4096, 576, 7168), "predecoded 192x192, 2 splits"),
        ((3000, 1536, 7168), "predecoded 192x192"),
        ((2560, 512, 2880), "warpgroup 80x256, 2 splits"),
        ((2048, 768, 2048), "warpgroup 96x256, 2 splits"),
        ((128, 4608, 7168), "pipelined_all 128x128, 1, 3 splits"),
        ((384, 14336, 4096), "pipelined_all 192x128, 1"),
    ],
    ids=str,
)
def test_the_default_is_the_plan_that_measured_fastest_on_an_h100(shape, plan):
    assert str(candidates(Call(*shape), 132)[0]) == plan


@pytest.mark.parametrize("activations", ["mxfp4", "bf16"])
def test_a_usual_layers_product_is_one_launch(activations):
    """A second one would cost the caller's thread 4 us more."""
    for m, n, k in itertools.product([1, 40, 300, 2000, 9000], [768, 3072, 14336], [1024, 14336]):
        call = Call(m, n, k, activations)
        plan = candidates(call, 132)[0]
        assert len(schedule(call, plan, 132, Address("a"), Address("c")).launches) == 1, call


@pytest.mark.parametrize(("m", "kernel"), [(64, "pipelined_all"), (2048, "pipelined_bf16")])
def test_many_rows_are_rotated_by_a_launch_of_their_own(m, kernel):
    """On spare warps, 2,048 rows of this layer took 1.24 times as long as without a rotation."""
    call = Call(m, 3584, 18944, rotation=Rotation(32, torch.float32))
    assert candidates(call, 132)[0].kernel == kernel


def test_no_plan_for_a_narrow_layer_takes_more_scratch_than_a_copy_of_a():
    for m, n in itertools.product([500, 1017, 2040, 9000], [512, 1024, 2048]):
        call = Call(m, n, 4096)
        for plan in sensible(call.for_choosing(), 132):
            scratch = schedule(call, plan, 132, Address("a"), Address("c")).scratch_bytes
            assert scratch <= 2 * call.m * call.k, (call, plan)


def test_a_narrow_layers_blocks_wait_for_no_rows_that_they_do_not_start_on():
    """With all 132 blocks, in strips of 8 tiles, this took 1.2 times as long on an H100."""
    tiling = tiling_of(Call(6144, 1024, 4096), Plan("pipelined_all", 192, 128, (1,)), 132)
    assert tiling.blocks == tiling.band * tiling.across == 128


def layer_of_experts(m, **options):
    down = Call(0, 2048, 768, experts=128)
    mixture = Mixture(8, Gate(), torch.int64, torch.float32, down)
    return Call(m, 1536, 2048, experts=128, mixture=mixture, **options)


@pytest.mark.parametrize("m", [4, 8, 800, 32768])
def test_a_layers_backward_pass_is_three_products_on_the_same_tiles(m):
    """No call has less than one token's 8 rows, but it builds kernels ahead from such plans."""
    call = layer_of_experts(max(m, 8), transposed=True)
    plan = candidates(call._replace(m=m), 132)[0]
    assert [part.rows for part in plan.parts] == [plan.rows] * 3
    assert len(schedule(call, plan, 132, Address("a"), Address("c")).launches) == 7


def test_a_rotated_layers_backward_pass_is_left_to_torch():
    call = layer_of_experts(64, transposed=True, rotation=Rotation(32, torch.float32))
    assert not candidates(call, 132)


def test_a_part_of_a_gpu_gets_plans_too():
    assert all(candidates(Call(*shape), 1) for shape in SHAPES)


@pytest.mark.parametrize("value", [1, 2, 3, 7, 8, 641, 2**16 + 1, 2**23 - 1, 2**30 + 1])
def test_a_reciprocal_fits_a_word_and_divides_exactly_below_2_to_the_31(value):
    """The error grows with the dividend, and shows first just below a multiple."""
    _, reciprocal = divisor(value)
    last = (2**31 - 1) // value * value
    assert reciprocal < 2**32
    for x in 0, value - 1, value, last - 1, last, 2**31 - 1:
        assert 2 * x * reciprocal >> 32 >> (value - 1).bit_length() == x // value


def test_few_rows_on_a_wide_layer_are_not_split_for_the_sake_of_fuller_rounds():
    """In two splits, Qwen2.5-7B's widest layer took 1.06 times as long."""
    assert candidates(Call(8, 37888, 3584, "bf16"), 132)[0].splits == 1
