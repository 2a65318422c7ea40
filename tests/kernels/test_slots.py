"""The slots of the one-launch split: all that outlives a call, and zero between calls."""

import torch

import submission
from mxfp4_mm.gfx950 import emulate
from tests.kernels.support import chip


def test_a_call_is_right_after_one_on_another_shape_and_leaves_only_zeros():
    submission._slots.cache_clear()
    with emulate() as emulated:
        # The shapes need from 17 to 32 slots, so they share theirs.
        for shape, splits in [((5, 560, 1856), 3), ((37, 304, 2048), 8), ((5, 560, 1856), 2)]:
            inputs = submission._trial_inputs(*shape, "cpu", spread=splits)
            emulated.launches.clear()
            c = submission.run(submission._HipSplitK(16, 8, "CACHED", 2, splits), *inputs)
            assert torch.equal(c, submission._plain_product(*inputs))
            assert len(emulated.launches) == 1
            assert not submission._slots(chip(), 32).any()
    assert submission._slots.cache_info().currsize == 1
    assert emulated.warnings == []
