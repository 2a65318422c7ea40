"""The quantiser through which transformers saves and loads our layers. Importing registers it."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxfp4_mm._formats import BLOCK
from mxfp4_mm._models import (
    dequantising,
    layers,
    optional,
    packing,
    prequantised,
    saved,
    saving,
    summary,
    unquantised,
)
from mxfp4_mm._models.assembly import Assembly
from mxfp4_mm._models.checkpoint import Reader, Settings, Tensors, unsupported
from mxfp4_mm._models.compressed_tensors import CompressedTensorsReader
from mxfp4_mm._models.config import MXFP4Config
from mxfp4_mm._models.openai import OpenAIReader
from mxfp4_mm._models.quark import QuarkReader

_BYTES_PER_WEIGHT = 1 / 2 + 1 / BLOCK


@register_quantization_config(saved.METHOD)
class Config(QuantizationConfigMixin):
    """What `saved.describe` gives. While loading, `source` may hold another producer's settings."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)


@register_quantizer(saved.METHOD)
class Quantizer(HfQuantizer):
    """Loads a quantised checkpoint or, given an `MXFP4Config`, quantises a plain one."""

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **unused: Any
    ) -> None:
        if (getattr(getattr(model.config, "distributed_config", None), "dp_size", 1) or 1) > 1:
            raise ValueError("FSDP cannot shard MXFP4 layers as they load; use tp_size or ep_size")
        config: Any = self.quantization_config
        files = checkpoint_files or ()
        if self.pre_quantized:
            settings = config.to_dict()
            self._assembly = Assembly(model, Tensors(files))
            prequantised.prepare(self._assembly, reader_for(settings.get("source", settings)))
        elif isinstance(config, MXFP4Config):
            is_readable = all(file.endswith(".safetensors") for file in files)
            self._assembly = Assembly(model, Tensors(files if is_readable else ()))
            self._selection = unquantised.prepare(self._assembly, config)
        else:
            raise TypeError("to quantise while loading, quantization_config must be an MXFP4Config")
        self._assembly.start(allow_unused=not self.pre_quantized)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> Any:
        assembly = getattr(self, "_assembly", None)  # none while an adapter is loaded
        return [assembly.renaming(), *weight_conversions] if assembly else weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """So that `device_map="auto"` counts on packed sizes."""
        owner, _, last = param_name.rpartition(".")
        is_packed = "bias" not in last and hasattr(model.get_submodule(owner), "fill")
        return _BYTES_PER_WEIGHT if is_packed else param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> Any:
        self._assembly.require_complete()
        del self._assembly
        model.is_quantized = False  # or transformers would refuse `half()` and `float()`
        for config in saving.configs(model.config):
            vars(config).pop("quantization_config", None)
            vars(config).pop("_is_quantized", None)  # some models would compute in another way
        vars(model).pop("hf_quantizer")
        options: Any = self.quantization_config
        for names in () if self.pre_quantized else self._selection.chosen:
            for weight in packing.weights(model.get_submodule(names[0])):
                packing.require_values(names[0], weight)
            packing.swap(model, names, None, options.activations, options.exact)
        adopt(model)
        if not self.pre_quantized and options.verbose:
            lines = summary.grouped("Left", self._selection.left, model)
            print(summary.packed("Converted", model), *lines, sep="\n", file=sys.stderr)
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantising.dequantize(model, dtype)
        vars(model).pop("quantization_method", None)
        for part in filter(optional.is_transformers_model, model.modules()):
            if "hf_quantizer" in vars(part):
                adopt(part)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def reader_for(settings: Settings | None) -> Reader | None:
    """Read a `quantization_config`, or raise an error that names what we cannot honour in it."""
    if not settings:
        return None
    if not isinstance(settings, Mapping):
        raise ValueError(
            f"quantization_config in config.json is {settings!r}; it must be an object"
        )
    method = settings.get("quant_method")
    try:
        if method == saved.METHOD:
            return saved.SavedReader(settings)
        if method == "quark":
            return QuarkReader(settings)
        if method == "compressed-tensors":
            return CompressedTensorsReader(settings)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"the checkpoint's quantization_config is malformed: {error!r}") from error
    if method == "mxfp4":
        return OpenAIReader()
    raise unsupported(f"the quant_method {method!r}")


def adopt(model: Any) -> None:
    """Record the model's MXFP4 layers in its configuration, and take charge of saving them."""
    if saved.has_our_layers(model):
        require_no_other_method(model)
        layers.untie(model)
        model.config.quantization_config = Config(**saved.describe(model))
        model.hf_quantizer = Quantizer(model.config.quantization_config)
        return
    if _method(model) == saved.METHOD:  # as when it was built from a converted model's config
        del model.config.quantization_config
    if isinstance(vars(model).get("hf_quantizer"), Quantizer):
        del model.hf_quantizer


def require_no_other_method(model: Any) -> None:
    """Raise if another library has quantised the model, as a configuration can name only one."""
    if (method := _method(model)) not in (None, saved.METHOD):
        raise ValueError(f"the model is already quantised by {method!r}; start from plain weights")


def _method(model: Any) -> str | None:
    settings = getattr(model.config, "quantization_config", None)
    if isinstance(settings, dict):
        return settings.get("quant_method")
    return getattr(settings, "quant_method", None)


PreTrainedModel.save_pretrained = saving.wrap(PreTrainedModel.save_pretrained, adopt)  # type: ignore[method-assign]
