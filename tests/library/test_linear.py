"""MXFP4Linear: its three origins, its result and its saved state."""

import pytest
import safetensors.torch
import torch
from torch import nn

import mxfp4_mm
from mxfp4_mm import MXFP4Linear


@pytest.fixture
def x():
    return torch.randn(2, 2, 512, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.mark.parametrize("bias", [True, False])
def test_from_linear_gives_the_quantised_product_plus_the_bias(x, device, bias):
    torch.manual_seed(0)
    linear, x = nn.Linear(512, 64, bias, device), x.to(device)
    exact_x, exact_weight = (
        mxfp4_mm.dequantize(*mxfp4_mm.quantize(tensor)).double() for tensor in (x, linear.weight)
    )
    expected = (exact_x @ exact_weight.T).bfloat16() + (linear.bias.bfloat16() if bias else 0)
    assert torch.equal(MXFP4Linear.from_linear(linear)(x), expected)


@pytest.mark.parametrize("codes_shape", [(48, 96), (48, 6, 16)])
@pytest.mark.parametrize("native", [False, True])
def test_from_quantized_takes_a_checkpoints_codes_and_scales(vectors, codes_shape, native):
    case = vectors("gemm", "m17_n48_k192_")
    codes, scales = case["B_q"].view(codes_shape), case["B_scale"]
    if native:
        codes, scales = codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    layer = MXFP4Linear.from_quantized(codes, scales)
    assert repr(layer) == "MXFP4Linear(in_features=192, out_features=48, bias=False)"
    assert torch.equal(layer.b_shuffle, case["B_shuffle"])
    assert torch.equal(layer.b_scale_sh, case["B_scale_sh"])


@pytest.mark.parametrize("bias", [True, False])
def test_state_round_trips_through_safetensors(x, tmp_path, bias):
    saved, loaded = MXFP4Linear.from_linear(nn.Linear(512, 48, bias)), MXFP4Linear(512, 48, bias)
    assert not loaded(x).any()
    safetensors.torch.save_file(saved.state_dict(), tmp_path / "layer.safetensors")
    loaded.load_state_dict(safetensors.torch.load_file(tmp_path / "layer.safetensors"))
    assert loaded(x).any()
    assert torch.equal(loaded(x), saved(x))


def test_the_layer_owns_its_state_and_survives_a_change_of_dtype(x):
    linear = nn.Linear(512, 48, dtype=torch.bfloat16)
    layer = MXFP4Linear.from_linear(linear)
    before = layer(x)
    nn.init.zeros_(linear.bias)
    assert torch.equal(layer.float()(x), before)


def test_the_layer_compiles_to_one_graph(x):
    layer = MXFP4Linear.from_linear(nn.Linear(512, 48))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x), layer(x))


def test_what_the_formats_forbid_is_refused():
    codes, scales = mxfp4_mm.quantize(torch.ones(16, 64))
    with pytest.raises(ValueError, match="n x k is 10 x 64"):
        MXFP4Linear(64, 10)
    with pytest.raises(ValueError, match="n x k is 16 x 100"):
        MXFP4Linear.from_linear(nn.Linear(100, 16))
    with pytest.raises(ValueError, match="both unshuffled"):
        MXFP4Linear.from_quantized(codes, mxfp4_mm.shuffle_scales(scales))
    with pytest.raises(ValueError, match=r"bias has shape \[1\]; it must be \[16\]"):
        MXFP4Linear.from_quantized(codes, scales, torch.ones(1))
