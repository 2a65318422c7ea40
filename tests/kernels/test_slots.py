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
