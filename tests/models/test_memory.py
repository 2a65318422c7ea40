"""How far each job raises the peak of resident memory, measured in a new process."""

import json

import pytest

from tests.models.support import run_python

PROGRAM = """
import json, re, torch, mxfp4_mm
from torch import nn

def status(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def extra(work):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before

def linear(k, n):
    layer = nn.Linear(k, n, device="meta")
    layer.weight = nn.Parameter(torch.ones(n, k, dtype=torch.bfloat16))
    layer.bias = None
    return layer

mxfp4_mm.convert(nn.Sequential(linear(1000, 1000)), verbose=False)  # loads the code that it needs
odd, model = linear(4001, 4001), nn.Sequential(*(linear(2048, 2048) for _ in range(16)))
w = torch.ones(2, 4096, 2048, dtype=torch.bfloat16).mT
print(json.dumps({
    "quantize": extra(lambda: mxfp4_mm.quantize(w)) / w.nbytes,
    "from_linear": extra(lambda: mxfp4_mm.MXFP4Linear.from_linear(odd)) / odd.weight.nbytes,
    "convert": extra(lambda: mxfp4_mm.convert(model, verbose=False)) / (2 * 2048 * 2048),
}))
"""


@pytest.fixture(scope="module")
def peaks():
    return json.loads(run_python("-c", PROGRAM))


@pytest.mark.parametrize("job", ["quantize", "from_linear", "convert"])
def test_quantising_needs_at_most_twice_the_largest_weight(peaks, job):
    assert peaks[job] <= 2
