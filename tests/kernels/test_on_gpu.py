"""What only real hardware can show."""

import time

import pytest
import torch

import reference
import submission
from tests.kernels.support import arch, chip, every_kernel, is_cpp

pytestmark = pytest.mark.gpu


def test_nothing_waits_for_the_device_after_the_first_call(device):
    data = reference.generate_input(17, 48, 192, 0, device=device)
    calls = [lambda: submission.custom_kernel(data)]
    calls += [lambda plan=plan: submission.run(plan, data[0], *data[3:]) for plan in every_kernel()]
    for call in calls:
        call()
    busy = torch.cuda.Event()
    torch.cuda._sleep(10**9)
    busy.record()
    for call in calls:
        call()
    assert not busy.query()


def test_extra_memory_is_at_most_the_partial_sums(device):
    shape = 16, 2112, 7168
    inputs = submission._trial_inputs(*shape, device)
    for plan in submission.candidates(arch(), *shape):
        partial_sums = getattr(plan, "splits", 1) * 4 * (arch() == "gfx950" or not is_cpp(plan))
        submission.run(plan, *inputs)  # makes the counters that later launches share
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        submission.run(plan, *inputs)
        requested = torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
        assert requested <= 16 * 2112 * (2 + partial_sums), plan


def test_the_tuner_is_blind_to_host_time(device, monkeypatch):
    """The fused kernel is several times slower here, but it alone is spared a delay on the host."""
    launch = submission._launch

    def delayed(chip, plan, *arguments, **options):
        until = time.perf_counter() + 100e-6 * (plan != slow)
        while time.perf_counter() < until:
            pass
        return launch(chip, plan, *arguments, **options)

    shape = 16, 2112, 2048
    fast, slow = submission.candidates(arch(), *shape)[0], submission._PLAIN
    monkeypatch.setattr(submission, "_launch", delayed)
    assert submission._tune(chip(), [slow, fast], *shape) == fast
