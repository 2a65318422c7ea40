"""Hopper's kernels, interpreted on the CPU, against plain torch."""

import pytest
import torch

import mxfp4_mm
import submission
from mxfp4_mm._backends import hopper, sources
from mxfp4_mm._backends.call import Call
from mxfp4_mm._backends.hopper import preparers
from mxfp4_mm._backends.plan import Address, Plan, chained
from mxfp4_mm._ops import Gate, dense, gradients, grouped, mixture
from tests.backends.support import assert_same, integers
from tests.hopper import interpreter
from tests.hopper import test_entrys_kernel as entry
from tests.library.test_experts import RECIPES, BackwardPass

pytestmark = pytest.mark.slow

UNITS = 3  # so few that a block of the pipelined kernel has several tiles
WARP_SPLIT, WARPGROUP = Plan("warp_split", 8, 32, (8, 4)), Plan("warpgroup", 16, 64, splits=3)
PIPELINED = Plan("pipelined_bf16", 16, 128, (2,))
PREDECODED = Plan("predecoded", 128, 160)
BY_EACH, BY_ALL = (Plan(kernel, 16, 128, (1,)) for kernel in ("pipelined_each", "pipelined_all"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def weights(*shape, size=1):
    """Scales differ along both axes, and their padding is NaN."""
    if len(shape) == 3:
        each = (weights(*shape[1:]) for _ in range(shape[0]))
        return [*map(torch.stack, zip(*each, strict=True))]
    n, k = shape
    powers = torch.arange(n)[:, None] % 3 + torch.arange(k) // 32 % 2
    return mxfp4_mm.pack_weights(integers(3, n, k) * size * 2.0**powers)


def rows(m, k):
    a = integers(9, m, k)
    a[1, 5] = torch.nan
    return a


def interpreted(operation, plan, tensors, options, seed=0):
    call, shape = operation.describe(*tensors, *options)
    c = torch.full(shape, 7, dtype=torch.bfloat16)
    named = zip(operation.names, (*tensors, c), strict=True)
    schedule = hopper.schedule(call, plan, UNITS, Address("a"), Address("c"))
    interpreter.run(schedule, {name: x for name, x in named if x is not None}, seed)
    return c


def check(operation, plan, tensors, options):
    c = interpreted(operation, plan, tensors, options)
    assert_same(c, operation.without_kernel(*tensors, *options), plan)


@pytest.mark.parametrize(
    ("plan", "shape", "activations", "size"),
    [
        (WARP_SPLIT, (11, 48, 832), "mxfp4", 1),
        (Plan("warp_split", 16, 48, (8, 2)), (19, 80, 512), "bf16", 2.0**20),
        (WARPGROUP, (19, 80, 1856), "mxfp4", 2.0**20),
        (Plan("warpgroup", 32, 128, splits=2), (19, 80, 448), "bf16", 1),
        (Plan("warpgroup", 48, 128), (50, 48, 704), "mxfp4", 1),
        (Plan("warpgroup", 64, 192, splits=2), (59, 48, 1472), "mxfp4", 1),
        (Plan("warpgroup", 80, 256, splits=2), (75, 48, 576), "mxfp4", 1),
        (Plan("warpgroup", 80, 256, splits=2), (75, 48, 768), "bf16", 1),  # the shortest pair
        (Plan("warpgroup", 96, 128, splits=2), (90, 48, 832), "bf16", 1),
        (Plan("warpgroup", 96, 128, splits=2), (41, 48, 960), "mxfp4", 2.0**20),  # under half full
        (Plan("warpgroup", 96, 192), (70, 48, 704), "bf16", 1),
        (Plan("warpgroup", 128, 192, splits=2), (70, 48, 320), "mxfp4", 1),  # a head start
        (Plan("warpgroup", 96, 256), (70, 48, 576), "mxfp4", 1),
        (Plan("warpgroup", 128, 192), (70, 48, 704), "bf16", 2.0**20),
        (Plan("warpgroup", 128, 256, splits=2), (109, 80, 704), "mxfp4", 2.0**20),
        (PIPELINED._replace(options=(1,)), (19, 272, 320), "mxfp4", 2.0**20),
        (Plan("pipelined_bf16", 64, 128, (1,), 3), (40, 80, 1088), "bf16", 1),
        (BY_ALL, (21, 272, 704), "bf16", 1),
        (BY_ALL, (70, 32, 64), "mxfp4", 1),  # one k-tile, which only later tiles read from scratch
        (BY_ALL._replace(splits=3), (40, 80, 832), "mxfp4", 1),
        (Plan("pipelined_all", 128, 192, (1,)), (131, 80, 832), "mxfp4", 1),
        (Plan("pipelined_all", 80, 128, (1,), 2), (19, 80, 2112), "mxfp4", 1),
        (Plan("pipelined_all", 80, 128, (1,), 5), (19, 16, 2624), "mxfp4", 1),  # a head cut short
        (Plan("pipelined_all", 80, 128, (1,)), (410, 32, 576), "bf16", 1),  # bands of 7.5 batches
        (Plan("pipelined_all", 208, 128, (1,)), (230, 144, 448), "mxfp4", 1),
        (Plan("pipelined_bf16", 256, 128, (1,), 2), (137, 48, 448), "bf16", 1),
        (Plan("pipelined_all", 32, 128, (1,)), (20, 16, 4160), "bf16", 1),  # a list of 32 chunks
        (PREDECODED._replace(columns=144), (150, 304, 576), "mxfp4", 2.0**20),  # ends within a lap
        (Plan("predecoded", 128, 224, splits=3), (9, 240, 832), "mxfp4", 1),
        (Plan("predecoded", 128, 256), (9, 272, 384), "bf16", 1),
        (PREDECODED, (400, 16, 64), "mxfp4", 1),  # one k-tile, which only later tiles copy
        (PREDECODED, (400, 16, 192), "mxfp4", 1),  # fewer k-tiles than stages
        (Plan("predecoded", 192, 128), (19, 48, 704), "mxfp4", 1),
        (BY_EACH, (19, 272, 1216), "mxfp4", 2.0**20),
        (Plan("pipelined_each", 64, 192, (1,), 2), (43, 80, 832), "bf16", 1),
    ],
    ids=str,
)
def test_a_product_with_a_bias(plan, shape, activations, size):
    m, n, k = shape
    tensors = rows(m, k), *weights(n, k, size=size), integers(9, n), None
    check(dense.OPERATION, plan, tensors, (activations, True))


def test_spare_warps_prepare_later_bands_though_no_other_block_is_running():
    """The interpreter runs one block at a time. The last tile starts in the band before its own."""
    m, n, k = 133, 16, 576
    chunks = preparers._chunks(Call(m, n, k, "bf16"), BY_ALL, UNITS)
    assert 0 < chunks.whole_places < chunks.places
    check(dense.OPERATION, BY_ALL, (rows(m, k), *weights(n, k), None, None), ("bf16", True))


def test_a_wide_rotation_of_more_rows_than_its_launch_has_lanes_for():
    tensors = rows(41, 2560), *weights(16, 2560), None, integers(3, 64, 64)
    check(dense.OPERATION, PIPELINED, tensors, ("mxfp4", True))


@pytest.mark.parametrize(
    ("plan", "m", "n"), [(BY_EACH, 24, 48), (PREDECODED, 144, 16), (PREDECODED, 8, 224)], ids=str
)
def test_what_two_split_tiles_share_does_not_depend_on_which_ends_last(plan, m, n):
    """The three splits' sums are 2^30, 1 and -2^30, so the order of adding them shows."""
    a = torch.zeros(m, 384, dtype=torch.bfloat16)
    a[:, ::128] = torch.tensor([2.0**30, 1, -(2.0**30)])
    tensors = a, *mxfp4_mm.pack_weights(torch.ones(n, 384)), None, None
    plan, options = plan._replace(splits=3), ("bf16", True)
    first, *others = (interpreted(dense.OPERATION, plan, tensors, options, it) for it in range(3))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("plan", "matrix"),
    [
        (WARP_SPLIT, lambda: torch.randn(32, 32).sign() * 1025 / 4096),
        (WARP_SPLIT, lambda: torch.ones(32, 32).put_(torch.tensor(1023), torch.tensor(601.0))),
        (WARPGROUP, lambda: torch.randint(-600, 600, (32, 32)).float()),
        (WARPGROUP, lambda: integers(3, 32, 32)),
        (BY_ALL, lambda: integers(3, 32, 32)),
        (BY_EACH, lambda: torch.randint(-600, 600, (32, 32)).float()),
        (PIPELINED, lambda: torch.randint(-600, 600, (128, 128)).float()),
        (WARPGROUP, lambda: torch.randn(128, 128).sign() * 1025 / 4096),
        (WARPGROUP, lambda: torch.ones(128, 128).put_(torch.tensor(16383), torch.tensor(601.0))),
    ],
    ids=[
        *("signs", "nearly signs", "float32", "bfloat16", "by all", "by each"),
        *("wide", "wide signs", "wide and nearly signs"),
    ],
)
def test_a_rotation(plan, matrix):
    tensors = rows(5, 640), *weights(32, 640), None, matrix()
    check(dense.OPERATION, plan, tensors, ("mxfp4", True))


@pytest.mark.parametrize(("shape", "splits"), [((17, 48, 192), 1), ((11, 80, 1856), 2)], ids=str)
def test_the_entrys_hip_kernel_built_for_hopper(shape, splits):
    a, b, scales = submission._trial_inputs(*shape, "cpu")
    c = torch.full(shape[:2], torch.nan, dtype=torch.bfloat16)
    plan = entry.plan_of(2, splits)
    schedule = entry.schedule(Call(*shape), plan, UNITS, Address("a"), Address("c"))
    interpreter.run(schedule, {"a": a, "b": b, "scales": scales, "c": c})
    assert torch.equal(c, submission._plain_product(a, b, scales))


OFFSETS = torch.tensor([0, 3, 41, 40, 50], dtype=torch.int32)


def test_a_grouped_product():
    tensors = rows(53, 192), *weights(5, 80, 192), OFFSETS, integers(9, 5, 80), None
    check(grouped.OPERATION, Plan("pipelined_bf16", 32, 128, (1,)), tensors, ("mxfp4",))


@pytest.mark.parametrize(
    ("experts", "height", "splits", "k"), [((), 64, 2, 64), ((5,), 64, 1, 64), ((), 208, 1, 448)]
)
def test_the_inputs_gradient(experts, height, splits, k):
    tensors = rows(53, 272), *weights(*experts, 272, k), OFFSETS if experts else None
    check(gradients.OPERATION, Plan("pipelined_transposed", height, 128, (1,), splits), tensors, ())


@pytest.mark.parametrize(
    ("plan", "tokens", "interleaved", "is_rotated"),
    [
        (Plan("warp_split_experts", 8, 64, (4, 6)), 3, False, False),
        (PIPELINED, 20, True, False),
        (PIPELINED, 4, False, True),
    ],
    ids=str,
)
def test_a_layer_of_experts(plan, tokens, interleaved, is_rotated):
    """It has skipped choices, one that names no expert, and an expert twice in a token."""
    index = torch.randint(4, (tokens, 2))
    index[::2], index[1, 0], index[-1, -1] = 2, 3, -1
    matrix, sizes = integers(1, 64, 64) if is_rotated else None, ((128, 192), (48, 64))
    up, down = ((*weights(3, n, k), integers(9, 3, n), matrix) for n, k in sizes)
    tensors = integers(1, tokens, 192), index, integers(3, tokens, 2), *up, *down
    gate = Gate("relu", interleaved, 1.0, 12.0, 1.0)  # whole numbers stay whole
    check(mixture.OPERATION, plan._replace(then=plan), tensors, ("bf16", *gate))


@pytest.mark.parametrize(
    ("recipe", "inner"), [*((it, 64) for it in RECIPES), (RECIPES[2], 1088)], ids=str
)
def test_the_backward_pass_of_a_layer_of_experts(recipe, inner):
    case = BackwardPass(5, "cpu", *recipe, inner=inner)
    plan = chained(PIPELINED, *[Plan("pipelined_transposed", 16, 64, (4,))] * 2)
    case.check(interpreted(mixture.BACKWARD, plan, case.tensors, case.options))


@pytest.mark.parametrize(
    ("plan", "line", "planted", "finding"),
    [
        (WARP_SPLIT, "+ lane_row(lane), p.m - 1)", "+ lane_row(lane), p.m)", "outside"),
        (PIPELINED, "      await_filled();", "", "a race"),
        (WARPGROUP, '"griddepcontrol.wait;"', '""', "before the wait"),
        (PIPELINED, "filled.expect(1 +", "filled.expect(2 +", "deadlock"),
        (BY_ALL, "kept(earlier) == blocks() - 1", "kept(earlier) == blocks()", "counters"),
        (WARPGROUP, "{ await_copies<0>(); }", "{}", "a block ended before its copies"),
        (WARPGROUP._replace(rows=48, columns=128), "if (next == 1) pass_on();", "", "deadlock"),
        (BY_EACH, "        __syncwarp();\n        if (in.lane", "if (in.lane", "a race"),
        (PIPELINED, "publish_shared(), in.sync_own_group();", "publish_shared();", "a race"),
        (BY_EACH._replace(splits=2), "delivered.wait_for_cluster();", "", "a race"),
    ],
    ids=[
        *("stray row", "early read of a stage", "early read of an input", "deadlock", "count"),
        *("no wait for a copy", "no first turn"),
        *("one lane signals for all", "early store of a tile", "early read of another's sums"),
    ],
)
def test_the_interpreter_finds_a_planted_bug(monkeypatch, plan, line, planted, finding):
    headers_of = sources.headers_of

    def with_the_bug(file):
        return {name: text.replace(line, planted) for name, text in headers_of(file).items()}

    monkeypatch.setattr(sources, "headers_of", with_the_bug)
    with pytest.raises(AssertionError, match=finding):
        check(dense.OPERATION, plan, (rows(5, 320), *weights(16, 320), None, None), ("bf16", True))
