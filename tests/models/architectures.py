"""A tiny model of any of transformers' architectures, and its way through convert, save and load.

`python -m tests.models.architectures` tries every architecture, which takes some minutes.
"""

import copy
import functools
import inspect
import logging
import sys
import tempfile
import warnings

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

import mxfp4_mm
from mxfp4_mm._experts import plain_weights
from mxfp4_mm._linear import is_conv1d
from mxfp4_mm._models import layers
from tests.models.support import quantised

_SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim projection_dim "
    "kv_lora_rank "
    "q_lora_rank moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "word_embed_proj_dim attention_hidden_size lru_width pooler_hidden_size expert_ffn_hidden_size "
    "decoder_hidden_size mm_hidden_size out_hidden_size input_embedding_size output_embedding_size",
    96: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner hidden_dim d_inner "
    "ffn_hidden_size dff intermediate_size_mlp dense_intermediate_size mlp_dim",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers num_experts_per_tok moe_topk moe_k",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads num_key_value_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_key_heads",
    16: "head_dim d_kv kv_channels d_head v_head_dim linear_key_head_dim linear_value_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size mamba_n_heads "
    "chunk_size mamba_chunk_size patch_size",
    32: "image_size",
    128: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    1: "n_group topk_group first_k_dense_replace n_groups bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_MOST_PARAMETERS = 20_000_000
_CLASSES = (
    modeling_auto.MODEL_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
)


def small_settings(config):
    """What to change in a default configuration to make its model tiny."""
    takes = inspect.signature(type(config)).parameters
    defaults = {name: vars(config)[name] for name in takes if name in vars(config)}
    settings = {
        name: _SMALL[name] for name, x in defaults.items() if name in _SMALL and type(x) is int
    }
    for name, value in defaults.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {"model_type": value.model_type} | small_settings(value)
        elif name == "eos_token_id" and value is not None:
            settings[name] = 2
        elif name in ("head_dim", "num_experts_per_tok") and value is None:
            settings[name] = _SMALL[name]
        elif name == "use_cache":
            settings[name] = False
        elif name == "depths":
            settings[name] = [1] * len(value)
            settings |= {
                key: defaults[key] for key in ("image_size", "patch_size") if key in defaults
            }
            settings.pop("embed_dim", None)
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    if "mamba_d_head" in defaults:
        settings["mamba_d_head"] = 16
    return settings


def build(model_type):
    name = _CLASSES[model_type]
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])
    config = model_class.config_class(**small_settings(model_class.config_class()))
    with torch.device("meta"):
        if (count := model_class(copy.deepcopy(config)).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"{count} parameters are too many")
    torch.manual_seed(0)
    return model_class(config).eval()


def inputs(model):
    takes, config = inspect.signature(model.forward).parameters, model.config
    generator, ids = torch.Generator().manual_seed(0), torch.arange(5, 21)[None]
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", 64)
    size = (size, size) if isinstance(size, int) else size
    mels = getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", 16)
    shapes = {
        "pixel_values": (1, 3, *size),
        "input_values": (1, 2000),
        "input_features": (1, *mels),
    }
    main = model.main_input_name
    given = {main: torch.randn(shapes[main], generator=generator) if main in shapes else ids}
    if "return_loss" in takes and "pixel_values" in takes:  # two towers
        given |= {
            "input_ids": ids,
            "pixel_values": torch.randn(shapes["pixel_values"], generator=generator),
        }
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        given["decoder_input_ids"] = ids
    return given


@torch.no_grad()
def output(model):
    """The model's first output. On a copy, as some models change themselves in their first run."""
    torch.manual_seed(0)
    results = tree_leaves(copy.deepcopy(model)(**inputs(model)))
    return next(x for x in results if torch.is_tensor(x) and x.is_floating_point())


def _round_product(linear, _, y):
    bias = 0 if linear.bias is None else linear.bias
    return (y - bias).bfloat16().to(y.dtype) + bias


def _compare(packed, _, inputs, expected):
    """The model goes on with the packed result, or its rounding could sway a later router."""
    got = packed(*inputs)
    assert (got - expected).norm() <= 2**-6 * expected.norm()
    return got


def check(plain):
    """The converted model computes what one with rounded weights does, and so does its folder."""
    model = mxfp4_mm.convert(copy.deepcopy(plain), verbose=False)
    assert model.num_parameters() == plain.num_parameters()
    for name, layer in quantised(model).items():
        linear = plain.get_submodule(name)
        weight = mxfp4_mm.dequantize(*layer.to_quantized(), dtype=layer.weight.dtype)
        weight = weight[:, : layer.in_features]
        linear.weight.data = weight.T if is_conv1d(linear) else weight
        linear.register_forward_pre_hook(lambda _, x: x[0].bfloat16().to(x[0].dtype))
        linear.register_forward_hook(_round_product)
    assert not layers.experts(model)
    for name, experts in layers.experts(plain).items():
        packed = model.get_submodule(name).to_quantized()
        for weight, *own in zip(
            plain_weights(experts).values(), packed[::2], packed[1::2], strict=True
        ):
            weight.copy_(mxfp4_mm.dequantize(*own)[..., : weight.shape[-1]])
        experts.register_forward_hook(functools.partial(_compare, model.get_submodule(name)))
    expected, got = output(plain), output(model)
    assert (got - expected).norm() <= 0.02 * expected.norm()
    if quantised(model):
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            assert output(mxfp4_mm.load_pretrained(folder, verbose=False)).equal(got)
    return len(quantised(model))


def main(model_types):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    failures = 0
    for model_type in model_types:
        try:
            plain = build(model_type)
            assert output(plain).isfinite().all()
        except Exception as error:
            print(f"untried {model_type}: no tiny plain model runs ({error!r:.100})", flush=True)
            continue
        try:
            print(f"ok      {model_type}: {check(plain)} layers", flush=True)
        except Exception as error:
            failures += 1
            line = error.__traceback__.tb_next.tb_lineno
            print(f"FAILED  {model_type}: line {line}, {error!r:.300}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:] or _CLASSES)))
