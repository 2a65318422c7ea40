"""What a released version stored still opens, and gives the same bits."""

import pickle
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from mxfp4_mm import MXFP4Linear
from mxfp4_mm.gfx950 import KernelFault, Launch, Traffic

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1"


def assert_gives_the_stored_result(model):
    result = torch.load(FORMAT_1 / "result.pt")
    assert torch.equal(model(result["x"]), result["y"])


def test_a_format_1_state_dict_loads():
    model = nn.Sequential(MXFP4Linear(192, 64), nn.ReLU(), MXFP4Linear(64, 48, bias=False))
    model.load_state_dict(torch.load(FORMAT_1 / "state_dict.pt"))
    assert_gives_the_stored_result(model)


def test_a_format_1_pickled_model_runs():
    model = torch.load(FORMAT_1 / "model.pt", weights_only=False)
    assert_gives_the_stored_result(model)
    assert "in_features=192, out_features=64" in repr(model)


def test_a_rotated_layer_from_the_time_of_format_2_opens_as_a_pickle_and_as_a_state():
    folder = FORMAT_1.with_name("format-2-layer")
    result, pickled = (
        torch.load(folder / "result.pt"),
        torch.load(folder / "layer.pt", weights_only=False),
    )
    sizes = pickled.in_features, pickled.out_features, pickled.bias is not None
    loaded = MXFP4Linear(*sizes, activations=pickled.activations)
    loaded.load_state_dict(torch.load(folder / "state_dict.pt"))
    for layer in (pickled, loaded):
        assert torch.equal(layer(result["x"]), result["y"])


def test_a_format_3_state_brings_its_recipes():
    folder = FORMAT_1.with_name("format-3-state")
    model = nn.Sequential(MXFP4Linear(96, 64), MXFP4Linear(64, 10, bias=False))
    model.load_state_dict(load_file(folder / "state.safetensors"))
    result = load_file(folder / "result.safetensors")
    assert [(x.activations, x.exact) for x in model] == [("mxfp4", True), ("bf16", False)]
    assert torch.equal(model(result["x"]), result["y"])


def test_a_pickled_launch_and_fault_open():
    stored = pickle.loads((FORMAT_1 / "emulator.pickle").read_bytes())
    launch, fault = stored["launch"], stored["fault"]
    assert type(launch) is Launch
    assert type(launch.tensors["A"]) is Traffic
    assert (launch.workgroups, launch.tensors["A"].size) == (2, 4096)
    assert "busiest_cu_instructions" in repr(launch)
    assert type(fault) is KernelFault
    assert (fault.kind, fault.tensor) == ("write to an input", "C")
