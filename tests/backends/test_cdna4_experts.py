"""gfx950's kernels for experts, forced, on the virtual MI355X, against plain torch."""

import pytest
import torch

import mxfp4_mm
from mxfp4_mm._backends import cdna4
from mxfp4_mm._backends.call import Call, Mixture
from mxfp4_mm._backends.cdna4 import mixtures
from mxfp4_mm._backends.plan import Address
from mxfp4_mm._ops import Gate, Projection
from mxfp4_mm._ops.grouped import OPERATION as GROUPED
from mxfp4_mm._ops.mixture import OPERATION as EXPERTS
from mxfp4_mm.gfx950 import emulate
from tests.backends.support import assert_same, forced, integers

slow = pytest.mark.slow


def projection(count, n, k, *, bias=True, rotation=None):
    """Of whole numbers, so that sums are exact in any order. The scales' padding is NaN."""
    packed = zip(*(mxfp4_mm.pack_weights(integers(1, n, k)) for _ in range(count)), strict=True)
    matrix = None if rotation is None else integers(1, rotation, rotation).float()
    return Projection(*map(torch.stack, packed), integers(9, count, n) if bias else None, matrix)


def on_the_chip(operation, kind, tensors, options):
    call, _ = operation.describe(*tensors, *options)
    plan = next(it for it in cdna4.variants(call) if kind in str(it))
    with emulate() as chip:
        chip.protect(**{str(i): x for i, x in enumerate(tensors) if x is not None})
        result = forced(plan, *tensors, operation=operation, options=options)
    assert not chip.warnings
    assert not any(launch.spills for launch in chip.launches)
    assert_same(result, operation.without_kernel(*tensors, *options), plan)
    return chip.launches


def layer(tokens, count, choices, hidden, inner, **options):
    """It has skipped choices, one that names no expert, an expert with many rows, and a NaN."""
    torch.manual_seed(0)
    index = torch.randint(count + 1, (tokens, choices))
    index[::2, :2], index[1, 0], index[-1, -1] = count - 1, count, -1
    rows = integers(1, tokens, hidden + 8)[:, :hidden]
    rows[2, 3] = torch.nan
    up, down = (
        projection(count, 2 * inner, hidden, **options),
        projection(count, 48, inner, **options),
    )
    return rows, index, integers(3, tokens, choices), *up, *down


def relu(interleaved):
    return Gate("relu", interleaved, 1.0, 12.0, 1.0)  # whole numbers stay whole


@pytest.mark.parametrize(
    ("kind", "activations", "interleaved", "options"),
    [
        ("1x16, ONCE", "bf16", False, {}),
        pytest.param("1x16, CACHED", "mxfp4", True, {"rotation": 32, "bias": False}, marks=slow),
    ],
)
def test_a_few_tokens_take_two_launches(kind, activations, interleaved, options):
    tensors = layer(4, 3, 3, 8256, 64, **options)  # a k that takes splits, and stages too
    assert len(on_the_chip(EXPERTS, kind, tensors, (activations, *relu(interleaved)))) == 2


@pytest.mark.parametrize(
    ("kind", "tokens", "launches", "activations", "interleaved", "options"),
    [
        ("32x128, CACHED, sorted", 70, 4, "mxfp4", False, {}),
        pytest.param("16x128, ONCE;", 42, 3, "bf16", False, {"bias": False}, marks=slow),
        pytest.param("32x128, CACHED, sorted", 70, 4, "bf16", True, {"rotation": 64}, marks=slow),
    ],
)
@pytest.mark.slow
def test_more_tokens_meet_their_experts_in_tiles(
    kind, tokens, launches, activations, interleaved, options
):
    tensors = layer(tokens, 67, 3, 576, 128, **options)  # more experts than a wave has lanes
    assert len(on_the_chip(EXPERTS, kind, tensors, (activations, *relu(interleaved)))) == launches


@slow
def test_two_workgroups_with_bf16_operands_share_a_cu():
    """With one, a layer's estimate for 16 tokens is up to a fifth higher."""
    tensors = layer(5, 3, 3, 576, 128)
    launches = on_the_chip(EXPERTS, "16x128, ONCE;", tensors, ("bf16", *relu(False)))
    assert min(launch.resident_workgroups for launch in launches) >= 2 * 256


def test_tokens_that_one_buffer_cannot_reach_take_a_second_round(monkeypatch):
    monkeypatch.setattr(mixtures, "_BUFFER_BYTES", 20 * 2 * (576 + 8))
    tensors = layer(21, 67, 3, 576, 128)
    assert len(on_the_chip(EXPERTS, "32x128", tensors, ("mxfp4", *relu(False)))) == 2 * 4


@slow
def test_offsets_of_many_experts_give_each_its_rows():
    torch.manual_seed(0)
    offsets = torch.randint(-1, 3, (128,)).cumsum(0).int()  # some go back
    offsets[70:] += 40
    b_shuffle, b_scale_sh, bias, _ = projection(128, 144, 64)
    tensors = integers(2, 170, 64), b_shuffle, b_scale_sh, offsets, bias, None
    assert len(on_the_chip(GROUPED, "32x128", tensors, ("bf16",))) == 1


@slow
def test_large_tiles_of_experts_add_each_ones_bias_and_none_to_the_rest():
    offsets = torch.tensor([70, 70, 75], dtype=torch.int32)
    b_shuffle, b_scale_sh, bias, _ = projection(3, 144, 320)
    tensors = integers(2, 80, 320), b_shuffle, b_scale_sh, offsets, bias, None
    on_the_chip(GROUPED, "tiled 64x128", tensors, ("bf16",))


@pytest.mark.parametrize(("count", "choices"), [(8, 2), (128, 8), (512, 20), (1, 1)])
@pytest.mark.parametrize("tokens", [1, 4, 16, 300, 10**5])
def test_a_layers_memory_goes_with_its_rows_and_every_grid_fits(count, choices, tokens):
    down = Call(0, 2048, 768, experts=count)
    mixture = Mixture(choices, Gate(), torch.int64, torch.float32, down)
    call = Call(tokens * choices, 1536, 2048, experts=count, mixture=mixture)
    default, *_ = cdna4.candidates(call, 256)
    launches, scratch_bytes, _ = cdna4.schedule(call, default, 256, Address("a"), Address("c"))
    assert scratch_bytes <= call.m * (2 * (768 + 2048) + 4) + 4096
    assert all(max(it.grid[1:]) < 2**16 and it.threads <= 1024 for it in launches)
    assert len(launches) == 2 or tokens > 1 or choices > 16
