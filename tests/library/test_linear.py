"""MXFP4Linear: its origins, its result, its saved state, and standing in for nn.Linear."""

import copy
import io
import weakref

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn

import mxfp4_mm
from mxfp4_mm import MXFP4Linear
from mxfp4_mm._rotation import Rotation


def rounded(tensor):
    k = tensor.shape[-1]
    padded = nn.functional.pad(tensor, (0, -k % 32))
    return mxfp4_mm.dequantize(*mxfp4_mm.quantize(padded), dtype=torch.float64)[..., :k]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def x():
    return torch.randn(2, 2, 512, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.mark.parametrize("bias", [True, False])
def test_from_linear_gives_the_quantised_product_plus_the_bias(x, device, bias):
    linear, x = nn.Linear(512, 64, bias, device), x.to(device)
    exact_x, exact_weight = (
        mxfp4_mm.dequantize(*mxfp4_mm.quantize(tensor)).double() for tensor in (x, linear.weight)
    )
    expected = (exact_x @ exact_weight.T).bfloat16() + (linear.bias.bfloat16() if bias else 0)
    assert torch.equal(MXFP4Linear.from_linear(linear, activations="mxfp4")(x), expected)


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


def test_only_from_linear_leaves_the_activations_alone_by_default():
    assert MXFP4Linear.from_linear(nn.Linear(64, 16)).activations == "bf16"
    assert MXFP4Linear(64, 16).activations == from_quantized(CODES, SCALES).activations == "mxfp4"


def rotated(layer, size=32):
    layer.input_rotation = Rotation(torch.linalg.qr(torch.randn(size, size)).Q)
    return layer


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_carries_the_recipe_and_the_rotation_or_its_lack(x, assign):
    plain = MXFP4Linear.from_linear(nn.Linear(512, 48), exact=False)
    turned = rotated(MXFP4Linear.from_linear(nn.Linear(512, 48), activations="mxfp4"))
    loaded = MXFP4Linear(512, 48)
    for saved in (plain, turned, plain):
        state = safetensors.torch.load(safetensors.torch.save(saved.state_dict()))
        loaded.load_state_dict(state, assign=assign)
        assert repr(loaded) == repr(saved)
        assert torch.equal(loaded(x), saved(x))
        assert torch.equal(loaded.weight, saved.weight.bfloat16())


def test_an_older_state_loads_strictly_and_leaves_the_recipe_alone():
    state = MXFP4Linear(64, 16).state_dict()
    layer = rotated(MXFP4Linear(64, 16, activations="bf16", exact=False))
    older = {key: state[key] for key in ("b_shuffle", "b_scale_sh", "bias")}
    layer.load_state_dict(older | {"input_rotation.matrix": torch.eye(32)})
    assert (layer.activations, layer.exact) == ("bf16", False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_extra_state": torch.tensor([2, 0], dtype=torch.uint8)}, "this release knows only"),
        ({"weight": torch.ones(16, 64)}, "load a plain state before converting"),
        ({"input_rotation.matrix": torch.eye(48)}, "rotates 48 inputs at a time"),
        ({"b_shuffle": mxfp4_mm.quantize(torch.ones(16, 64))[0]}, "b_shuffle is unshuffled"),
    ],
)
def test_a_state_that_would_give_a_wrong_layer_is_refused_even_if_not_strict(change, message):
    state, layer = MXFP4Linear.from_linear(nn.Linear(64, 16)).state_dict(), MXFP4Linear(64, 16)
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(state | change, strict=False)
    assert layer.activations == "mxfp4"
    assert not layer.b_shuffle.any()


def test_a_mix_up_of_the_two_layouts_is_refused_where_their_shapes_agree():
    w, a = torch.randn(256, 256), torch.ones(1, 256).bfloat16()
    layer = MXFP4Linear.from_linear(nn.Linear(256, 256))
    for plain in (mxfp4_mm.quantize(w), layer.to_quantized()):
        with pytest.raises(ValueError, match="shuffled"):
            mxfp4_mm.gemm(a, *plain)
        with pytest.raises(ValueError, match="b_shuffle is unshuffled"):
            layer.b_shuffle = plain[0]
        with pytest.raises(ValueError, match="b_scale_sh is unshuffled"):
            mxfp4_mm.unshuffle_scales(plain[1], 256, 256)
    copied, state = copy.deepcopy(layer).half(), layer.state_dict()
    for codes, scales in (
        mxfp4_mm.pack_weights(w),
        (copied.b_shuffle, copied.b_scale_sh),
        (state["b_shuffle"], state["b_scale_sh"]),
    ):
        for refuses in (from_quantized, mxfp4_mm.dequantize):
            with pytest.raises(ValueError, match="codes is shuffled"):
                refuses(codes, scales)
            with pytest.raises(ValueError, match="scales is shuffled"):
                refuses(codes.clone(), scales)
        with pytest.raises(ValueError, match="codes is shuffled"):
            mxfp4_mm.shuffle_weight(codes)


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
    assert torch.equal(layer.type(torch.bfloat16)(x), before)


def test_the_layer_compiles_to_one_graph(x):
    layer = MXFP4Linear.from_linear(nn.Linear(512, 48))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x), layer(x))


@pytest.mark.parametrize("activations", ["mxfp4", "bf16"])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (10, 64), (16, 96), (257, 3420)])
def test_any_sizes_work_and_give_back_their_codes(n, k, activations):
    linear, x = nn.Linear(k, n, dtype=torch.bfloat16), torch.randn(2, 3, k).bfloat16()
    layer = MXFP4Linear.from_linear(linear, activations=activations, exact=False)
    a = rounded(x) if activations == "mxfp4" else x.double()
    assert torch.equal(layer(x), (a @ rounded(linear.weight).T).bfloat16() + linear.bias)
    assert layer(x).is_contiguous()
    assert torch.equal(layer.weight, rounded(linear.weight).bfloat16())

    codes, scales = layer.to_quantized()
    expected = mxfp4_mm.quantize(nn.functional.pad(linear.weight, (0, -k % 32)))
    torch.testing.assert_close((codes, scales), expected, rtol=0, atol=0)
    again = from_quantized(codes, scales, linear.bias, in_features=k, activations=activations)
    empty = MXFP4Linear(k, n)
    empty.load_state_dict(again.state_dict())
    codes.zero_()
    assert torch.equal(empty(x), layer(x))


def test_a_padded_layer_runs_on_the_kernels(device):
    layer = MXFP4Linear.from_linear(nn.Linear(500, 50), activations="mxfp4")
    x = torch.randn(4, 500).bfloat16()
    expected = (rounded(x) @ layer.weight.double().T).bfloat16() + layer.bias
    assert torch.equal(layer.to(device)(x.to(device)).cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_float_inputs_are_rounded_once_and_keep_their_dtype(dtype):
    linear, x = nn.Linear(512, 64, dtype=dtype), torch.randn(8, 512).to(dtype)
    x[0, 0], x[1, 0] = torch.nan, -torch.inf
    assert not torch.equal(rounded(x[2:]), rounded(x[2:].bfloat16()))
    expected = (rounded(x) @ rounded(linear.weight).T).bfloat16().to(dtype) + linear.bias
    y = MXFP4Linear.from_linear(linear, dtype=dtype, activations="mxfp4")(x)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_the_input_as_for_nn_linear(dtype):
    layer, x = MXFP4Linear.from_linear(nn.Linear(64, 16)), torch.randn(4, 64)
    with torch.autocast("cpu", dtype):
        y = layer(x)
    assert y.dtype == dtype
    assert torch.equal(y, layer(x.to(dtype)))


def test_the_weight_follows_the_layer():
    layer = MXFP4Linear(100, 10, bias=False, dtype=torch.float16)
    assert (layer.weight.shape, layer.weight.dtype) == ((10, 100), torch.float16)
    assert layer.float().weight.dtype == torch.float32
    assert layer.weight.tolist() == [[0] * 100] * 10
    assert repr(layer.weight) == repr(torch.zeros(10, 100))
    for read in (copy.deepcopy, numpy.asarray):
        assert read(layer.weight).tolist() == [[0] * 100] * 10
    assert layer.to("meta").weight.is_meta
    assert layer(torch.empty(3, 100, device="meta")).shape == (3, 10)


@pytest.mark.parametrize(
    "write",
    [
        nn.init.normal_,
        lambda w: w.data.add_(0.01),
        lambda w: w.data[2:4].mul_(1.1),
        lambda w: w.T[3].fill_(0.0123),
        lambda w: w.view(-1).split(7)[1].copy_(torch.rand(7)),
        lambda w: torch.sin(w, out=w),
        lambda w: torch._foreach_mul_([w], 0.9),
        lambda w: w.__setitem__((0, 0), 1000.0),
        lambda w: setattr(w, "data", torch.randn(10, 100)),
        lambda w: setattr(w, "data", torch.ones(100, 10)),
        lambda w: w.t_(),
        lambda w: w.numpy().fill(0),
    ],
)
def test_a_write_that_would_be_rounded_or_lost_is_refused(write):
    layer = MXFP4Linear.from_linear(nn.Linear(100, 10))
    before = layer.weight.clone()
    with pytest.raises((RuntimeError, ValueError), match="read-only"):
        write(layer.weight)
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.div_(4),
        lambda layer: layer.weight.data[:8].zero_(),
        lambda layer: layer.weight.T[5:40].mul_(0),
        lambda layer: layer.weight.chunk(2)[1].neg_(),
        lambda layer: layer.weight.__setitem__(torch.tensor([1, 3]), 1.5),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.flip(0).bfloat16()),
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight * 2, False)),
    ],
)
def test_a_write_that_mxfp4_holds_exactly_takes_effect(write):
    layer, plain = MXFP4Linear.from_linear(nn.Linear(100, 10, False)), nn.Linear(100, 10, False)
    plain.weight = nn.Parameter(layer.weight.clone(), False)
    write(layer), write(plain)
    assert layer.weight.dtype == plain.weight.dtype
    assert torch.equal(layer(torch.eye(100)), plain.weight.T.float())


@pytest.mark.parametrize("made_in", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read_in", [torch.enable_grad, torch.inference_mode])
def test_views_and_copies_of_the_weight_have_its_values_in_any_mode(made_in, read_in):
    with made_in():
        weight = MXFP4Linear.from_linear(nn.Linear(100, 10)).weight
    values = weight.clone()
    for read in (
        lambda w: w.T.contiguous(),
        lambda w: w.t().reshape(-1),
        lambda w: w.data[2:, 3::2].flatten(),
        lambda w: w.chunk(2)[1].to("cpu", torch.float64),
        lambda w: w[None].expand(2, -1, -1).unbind()[1],
        lambda w: nn.functional.linear(torch.ones(100), w),
    ):
        with read_in():
            assert torch.equal(read(weight), read(values))


def test_the_weight_of_a_rotated_layer_is_what_a_plain_layer_would_need():
    layer, x = rotated(MXFP4Linear.from_linear(nn.Linear(96, 10, False))), torch.randn(5, 96)
    before = layer(x)
    assert (before - x @ layer.weight.T).norm() < 0.01 * before.norm()
    layer.weight.mul_(2)
    assert torch.equal(layer(x), 2 * before)
    assert torch.equal(MXFP4Linear.from_linear(layer)(x), layer(x))


def test_it_has_the_parameters_of_an_nn_linear_and_the_memory_of_its_buffers():
    linear = nn.Linear(256, 256, dtype=torch.bfloat16)
    model = nn.Sequential(MXFP4Linear.from_linear(linear)).half().requires_grad_()
    assert isinstance(model[0], nn.Linear)
    found = [(name, p.shape, p.dtype, p.requires_grad) for name, p in model.named_parameters()]
    assert found == [
        ("0.weight", (256, 256), torch.float16, False),
        ("0.bias", (256,), torch.float16, True),
    ]
    assert model.get_parameter("0.weight") is next(model.parameters())
    tensors = *model.parameters(), *model.buffers()
    assert sum(x.numel() * x.element_size() for x in tensors) == 256 * (128 + 8 + 2)
    codes = weakref.ref(model[0].b_shuffle)
    del model, tensors
    assert codes() is None


def test_a_functional_call_takes_the_layers_own_weight_and_refuses_another():
    layer, x = MXFP4Linear.from_linear(nn.Linear(64, 16)), torch.randn(3, 64)
    own = {name: p.detach() for name, p in layer.named_parameters()}
    assert torch.equal(torch.func.functional_call(layer, own, x), layer(x))
    with pytest.raises(RuntimeError, match="swapped for a plain tensor"):
        torch.func.functional_call(layer, {"weight": torch.ones(16, 64)}, x)


def test_a_parent_that_asks_for_its_first_parameter_compiles():
    class Parent(nn.Sequential):
        def forward(self, x):
            return self[0](x.to(next(self.parameters()).dtype))

    model, x = Parent(MXFP4Linear(64, 16, False, dtype=torch.float16)), torch.ones(2, 64)
    assert torch.compile(model, fullgraph=True, backend="aot_eager")(x).dtype == torch.float16


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_torchs_encoder_layer_calls_it_in_eval_mode_too(compiled):
    encoder = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True).eval()
    encoder.linear1, x = MXFP4Linear.from_linear(encoder.linear1), torch.randn(2, 3, 64)
    hidden = encoder.norm1(x + encoder.self_attn(x, x, x, need_weights=False)[0])
    expected = encoder.norm2(hidden + encoder.linear2(encoder.linear1(hidden).relu()))
    run = torch.compile(encoder, backend="aot_eager") if compiled else encoder
    torch.testing.assert_close(run(x), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_a_parent_that_reads_the_weight_can_be_exported(strict):
    encoder = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    encoder.linear1, x = MXFP4Linear.from_linear(encoder.linear1), torch.randn(2, 3, 64)
    exported = torch.export.export(encoder, (x,), strict=strict).module()
    torch.testing.assert_close(exported(x), encoder(x))


def test_a_parent_can_compute_with_the_weight_and_the_bias_of_a_float32_layer():
    layer, x = MXFP4Linear.from_linear(nn.Linear(100, 10)), torch.randn(3, 100)
    expected = x @ layer.weight.T + layer.bias.float()
    torch.testing.assert_close(nn.functional.linear(x, layer.weight, layer.bias), expected)
    torch.testing.assert_close(nn.functional.linear(x, layer.weight, bias=layer.bias), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_sequences_are_multiplied_one_by_one(layout):
    layer = MXFP4Linear.from_linear(nn.Linear(100, 100))
    sequences = [torch.randn(3, 100), torch.randn(2, 100)]
    x = torch.nested.nested_tensor(sequences, layout=layout)
    for y, sequence in zip((x + layer(x)).unbind(), sequences, strict=True):
        assert torch.equal(y, sequence + layer(sequence))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("n", "k"), [(16, 64), (10, 100)])
def test_empty_and_strided_inputs_and_a_bias_that_is_a_parameter(n, k, dtype):
    layer, x = MXFP4Linear.from_linear(nn.Linear(k, n)), torch.randn(k, 3, dtype=dtype).T
    layer.bias = nn.Parameter(layer.bias)
    assert torch.equal(layer(x), layer(x.contiguous()))
    assert torch.equal(layer(x[1]), layer(x)[1])
    assert layer(x.new_empty(2, 0, k)).shape == (2, 0, n)
    layer(x).sum().backward()
    assert layer.bias.grad.eq(3).all()


@pytest.mark.parametrize(("n", "k"), [(16, 96), (10, 128)])
def test_the_state_of_a_larger_layer_is_refused_although_padding_makes_it_fit(n, k):
    state = MXFP4Linear.from_linear(nn.Linear(k, n, bias=False)).state_dict()
    with pytest.raises(ValueError, match="larger weight than this layer's 10 x 96"):
        MXFP4Linear(96, 10, bias=False).load_state_dict(state)


def test_a_padded_layer_on_the_meta_device_takes_a_state_by_assignment():
    saved, x = MXFP4Linear.from_linear(nn.Linear(90, 10)), torch.randn(3, 90)
    loaded = MXFP4Linear(90, 10, device="meta")
    loaded.load_state_dict(loaded.state_dict())
    loaded.load_state_dict(saved.state_dict(), assign=True)
    assert torch.equal(loaded(x), saved(x))


@torch.no_grad()
def test_torchs_attention_computes_with_the_decoded_weight():
    attention, x = nn.MultiheadAttention(64, 4, batch_first=True).eval(), torch.randn(2, 3, 64)
    attention.out_proj.weight.copy_(rounded(attention.out_proj.weight))
    attention.out_proj.bias.fill_(0.5)
    expected = attention(x, x, x)[0]
    attention.out_proj = MXFP4Linear.from_linear(attention.out_proj)
    torch.testing.assert_close(attention(x, x, x)[0], expected)


@pytest.mark.parametrize(
    ("k", "dtype", "activations", "how"),
    [
        (64, torch.bfloat16, "bf16", "eager"),
        (64, torch.bfloat16, "mxfp4", "compiled"),
        (100, torch.float32, "mxfp4", "eager"),
        (100, torch.float32, "mxfp4", "compiled"),
        (100, torch.float16, "bf16", "eager"),
        (96, torch.bfloat16, "mxfp4", "rotated"),
    ],
)
def test_the_input_gets_its_gradient_straight_through_the_rounding(k, dtype, activations, how):
    layer = MXFP4Linear.from_linear(nn.Linear(k, k), dtype=dtype, activations=activations)
    layer = rotated(layer) if how == "rotated" else layer
    x, dy = torch.randn(2, 3, k, dtype=dtype, requires_grad=True), torch.randn(2, 3, k).to(dtype)

    def block(x):
        return x + layer(x)

    run = torch.compile(block, fullgraph=True, backend="aot_eager") if how == "compiled" else block
    y = run(x)
    y.backward(dy)
    assert torch.equal(y, block(x.detach()))
    expected = dy.float() + dy.float() @ layer.weight.float()
    assert (x.grad - expected).norm() < 0.01 * expected.norm()


def test_training_only_what_comes_after_the_layer_is_fine():
    model = nn.Sequential(MXFP4Linear(64, 16), nn.Linear(16, 1))
    model(torch.randn(4, 64)).sum().backward()
    assert model[1].bias.grad == 4


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_in_torchs_native_dtypes_keeps_its_bytes(x, assign):
    saved, loaded = MXFP4Linear.from_linear(nn.Linear(512, 48)), MXFP4Linear(512, 48)
    state = saved.state_dict()
    state["b_shuffle"] = state["b_shuffle"].view(torch.float4_e2m1fn_x2)
    state["b_scale_sh"] = state["b_scale_sh"].view(torch.float8_e8m0fnu)
    loaded.load_state_dict(state, assign=assign)
    assert torch.equal(loaded.float()(x), saved(x))
    assert state["b_scale_sh"].dtype == torch.float8_e8m0fnu


@pytest.mark.parametrize("key", ["b_shuffle", "b_scale_sh"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.float8_e4m3fn])
def test_a_state_dict_in_any_other_dtype_is_refused_whole(key, dtype):
    state, layer = MXFP4Linear.from_linear(nn.Linear(64, 16)).state_dict(), MXFP4Linear(64, 16)
    with pytest.raises(TypeError, match=f"{key} has dtype {dtype}"):
        layer.load_state_dict(state | {key: state[key].to(dtype)})
    assert not any(tensor.any() for tensor in layer.buffers())


@pytest.mark.parametrize(("n", "k"), [(16, 64), (10, 100)])
def test_an_unbounded_m_compiles_and_exports(n, k):
    layer, x = MXFP4Linear.from_linear(nn.Linear(k, n)), torch.randn(5, k).bfloat16()
    stored = io.BytesIO()
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("m")}])
    torch.export.save(program, stored)
    assert torch.equal(torch.export.load(stored).module()(x[:3]), layer(x[:3]))

    torch.compiler.reset()
    torch._dynamo.decorators.mark_unbacked(x, 0)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_the_layer_can_be_traced_symbolically(x):
    model = nn.Sequential(MXFP4Linear.from_linear(nn.Linear(512, 48)))
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


CODES, SCALES = mxfp4_mm.quantize(torch.ones(16, 64))
LAYER, from_quantized = MXFP4Linear(64, 16), MXFP4Linear.from_quantized


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MXFP4Linear(64, 0), ValueError, "n x k is 0 x 64"),
        (lambda: MXFP4Linear(64, 16, dtype=torch.int8), TypeError, "dtype is torch.int8"),
        (lambda: MXFP4Linear(64, 16, activations="fp16"), ValueError, "activations is 'fp16'"),
        (lambda: MXFP4Linear.from_linear(nn.Conv1d(4, 4, 1)), TypeError, "linear is a Conv1d"),
        (lambda: MXFP4Linear.from_linear(nn.LazyLinear(4)), ValueError, "lazy"),
        (lambda: from_quantized(CODES, mxfp4_mm.shuffle_scales(SCALES)), ValueError, "unshuffled"),
        (lambda: from_quantized(CODES[None], SCALES[None]), ValueError, r"must be \[n, k/32\]"),
        (lambda: from_quantized(CODES, SCALES, torch.ones(1)), ValueError, r"bias has shape \[1"),
        (lambda: from_quantized(CODES, SCALES, in_features=32), ValueError, "must be 33 to 64"),
        (lambda: LAYER(torch.ones(2, 128)), ValueError, r"input has shape \[2, 128\].* is 64"),
        (lambda: LAYER(torch.ones(64).numpy()), TypeError, "input is a ndarray"),
        (lambda: LAYER(torch.ones(64).long()), TypeError, "input has dtype torch.int64"),
        (lambda: LAYER(torch.ones(64, device="meta")), ValueError, "input is on meta"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
