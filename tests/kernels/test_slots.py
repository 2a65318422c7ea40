"""The slots of the one-launch split: all that outlives a call, and zero between calls."""

import torch

import submission
from mxfp4_mm.gfx950 import emulate
from tests.kernels.support import chip

SPLIT = submission._HipKernel(16, 8, reduction="Polled")


def test_a_call_is_right_after_one_on_another_shape_and_leaves_only_zeros():
    with emulate() as emulated:
        for shape, splits in [((5, 80, 1856), 3), ((37, 304, 2048), 8), ((5, 80, 1856), 2)]:
            inputs = submission._trial_inputs(*shape, "cpu", spread=splits)
            emulated.launches.clear()
            c = submission.run(submission._HipSplitK(SPLIT, 2, splits), *inputs)
            assert torch.equal(c, submission._plain_product(*inputs))
            assert len(emulated.launches) == 1
            assert not chip().slots.any()
    assert emulated.warnings == []


def test_the_last_ticket_waits_for_the_splits_that_end_after_it():
    """On the emulator the last to start also ends last, unless the counter is set ahead."""
    plan = submission._HipSplitK(SPLIT, pairs=1, splits=7)
    a, *weights = submission._trial_inputs(5, 32, 1792, "cpu")
    with emulate(keep_going=True):  # a false ticket clears the counter too soon, which is a race
        submission.run(plan, -a, *weights)
        chip().slots[0] = plan.splits - 1
        c = submission.run(plan, a, *weights)
    assert torch.equal(c, submission._plain_product(a, *weights))
