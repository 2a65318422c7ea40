"""How far each job raises the peak of resident memory, measured in a new process."""

import json

import pytest
import torch

from tests.models.support import run_python, tiny

MEASURING = """
import json, re, sys, torch, mxfp4_mm
from torch import nn

def status(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def extra(work):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before
"""
LOADING = """
from transformers import LlamaForCausalLM

def load(folder):
    global model
    model = LlamaForCausalLM.from_pretrained(folder, quantization_config=mxfp4_mm.MXFP4Config())

load(sys.argv[1])  # loads the code that it needs
print(extra(lambda: load(sys.argv[2])) - model.get_memory_footprint())
"""
QUANTISING = """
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
    return json.loads(run_python("-c", MEASURING + QUANTISING))


@pytest.mark.parametrize("job", ["quantize", "from_linear", "convert"])
def test_quantising_needs_at_most_twice_the_largest_weight(peaks, job):
    assert peaks[job] <= 2


@pytest.mark.slow
def test_quantising_while_loading_needs_the_packed_model_and_two_weights(tmp_path):
    tiny("llama", hidden_size=512, intermediate_size=512).save_pretrained(tmp_path / "small")
    with torch.device("meta"):
        model = tiny("llama", hidden_size=1024, intermediate_size=4096, num_hidden_layers=8)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(0.01)
    model.save_pretrained(tmp_path / "large")
    extra = int(run_python("-c", MEASURING + LOADING, tmp_path / "small", tmp_path / "large"))
    assert extra <= 2 * model.model.layers[0].mlp.up_proj.weight.nbytes
