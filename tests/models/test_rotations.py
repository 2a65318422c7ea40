"""Checkpoints that rotate each layer's input, made here by rotating the stored weights."""

import pytest
import torch

from mxfp4_mm import dequantize, gemm, load_pretrained, pack_weights, quantize
from tests.models.support import QUARK, W4A4, changed, logits

LAYERS = [f"model.layers.{index}.mlp.down_proj" for index in range(2)]
SIZE = 16


def signs():
    """A Hadamard matrix that is not symmetric, so that a transposed one fails."""
    matrix = torch.ones(1, 1)
    while len(matrix) < SIZE:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.roll(3, 0)


def rotate(x, matrix):
    return x.double() @ torch.block_diag(*[matrix.double()] * (x.shape[-1] // SIZE))


def quark(stored):
    def change(config, tensors):
        config["algo_config"] = [{"name": "rotation", "r4": True}, {"name": "gptq"}]
        tensors |= {f"{name}.input_rotation": stored.clone() for name in LAYERS}

    return QUARK, "weight", change


def quark_shared(**algorithm):
    def change(config, tensors):
        config["algo_config"] = [{"rotation_size": SIZE} | algorithm]
        tensors[f"shared_input_rotation_{SIZE}"] = signs().to(torch.int8)

    return QUARK, "weight", change


def compressed_tensors(kind, stored, order=None, inverse=False):
    def change(config, tensors):
        uses = [
            {"targets": ["re:.*down_proj"], "location": location, "inverse": inverse != in_weight}
            for location, in_weight in (("input", False), ("weight_input", True))
        ]
        scheme = {"type": kind, "head_dim": SIZE, "randomize": order is not None, "apply": uses}
        config["transform_config"] = {"config_groups": {"v": scheme}}
        tensors[f"{LAYERS[1]}.v_input.weight"] = stored  # tied, so stored for one layer only
        if order is not None:
            tensors[f"{LAYERS[1]}.v_input.perm"] = order

    return W4A4, "weight_packed", change


ORDER = torch.arange(SIZE) * 5 % SIZE
TEMPLATES = {
    part: [{"next_modules": ["model.layers.layer_id.mlp.down_proj"]}]
    for part in ("first_layer", "middle_layers")
}
CASES = {
    "quark hadamard": (quark(signs().to(torch.int8)), signs() / 4),
    "quark booleans": (quark(signs() > 0), signs() / 4),
    "quarot, shared": (quark_shared(name="quarot"), signs() / 4),
    "quark online r1": (
        quark_shared(name="rotation", r1=True, online_r1_rotation=True, scaling_layers=TEMPLATES),
        signs() / 4,
    ),
    "quark trained": (quark(signs().double() / 4), signs() / 4),
    "hadamard": (compressed_tensors("hadamard", signs()), signs() / 4),
    "permuted inverse": (
        compressed_tensors("random-hadamard", signs(), ORDER, inverse=True),
        signs()[ORDER][:, ORDER].T / 4,
    ),
    "matrix": (compressed_tensors("random-matrix", signs() / 4), signs() / 4),
}


@pytest.mark.parametrize("case", CASES)
def test_the_input_is_rotated_before_it_is_quantised_also_after_saving(case, tmp_path):
    (source, codes_name, add_rotation), matrix = CASES[case]
    weights = {}

    def change(config, tensors):
        add_rotation(config, tensors)
        for name in LAYERS:
            keys = f"{name}.{codes_name}", f"{name}.weight_scale"
            weights[name] = dequantize(*map(tensors.get, keys))
            tensors.update(zip(keys, quantize(rotate(weights[name], matrix).float()), strict=True))

    model = load_pretrained(changed(source, tmp_path / "rotated", change))
    x = torch.randn(4, 192).bfloat16()
    for name in LAYERS:
        y, rotated_weight = model.get_submodule(name)(x), rotate(weights[name], matrix).float()
        assert torch.equal(y, gemm(rotate(x, matrix).bfloat16(), *pack_weights(rotated_weight)))
        unrotated = x @ weights[name].T
        assert (y - unrotated).norm() < 0.25 * unrotated.norm()

    model.save_pretrained(tmp_path / "saved")
    (stored,) = model.config.quantization_config.rotations
    assert stored["layers"] == LAYERS
    assert torch.equal(logits(load_pretrained(tmp_path / "saved")), logits(model))


def test_a_change_of_the_models_dtype_does_not_round_a_trained_rotation(tmp_path):
    source, _, change = quark(torch.linalg.qr(torch.randn(SIZE, SIZE)).Q.contiguous())
    layer = load_pretrained(changed(source, tmp_path, change)).get_submodule(LAYERS[0])
    x = torch.randn(64, 192).bfloat16()
    assert torch.equal(layer(x), layer.to("cpu", torch.bfloat16)(x))
