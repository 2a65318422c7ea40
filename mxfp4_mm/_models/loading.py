"""`load_pretrained`: any producer's checkpoint, sent through our quantiser."""

import copy
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from mxfp4_mm._models import notice, quantizer, saved, saving, summary

# The options of `from_pretrained` that say where the files are.
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_MODEL_OPTIONS = ("distributed_config", "dtype", "torch_dtype")
_REFUSED_OPTIONS = (
    "ignore_mismatched_sizes",
    "key_mapping",
    "output_loading_info",
    "quantization_config",
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def load(source: str | os.PathLike[str], verbose: bool, options: dict[str, Any]) -> nn.Module:
    folder_or_name = _located(source, options)
    for option in _REFUSED_OPTIONS:
        if option in options:
            raise TypeError(f"load_pretrained takes no {option}: it follows the checkpoint")
    if "config" in options:
        config = copy.deepcopy(options.pop("config"))
    else:
        # Options that the configuration does not take go on to the model, as do these.
        for_model = {name: options.pop(name) for name in _MODEL_OPTIONS if name in options}
        for_both = {name: options[name] for name in _HUB_OPTIONS if name in options}
        stored, _ = transformers.PreTrainedConfig.get_config_dict(folder_or_name, **for_both)
        quantizer.reader_for(stored.get("quantization_config"))  # AutoConfig takes it for a dict
        config, unused = transformers.AutoConfig.from_pretrained(
            folder_or_name, return_unused_kwargs=True, **options
        )
        options = unused | for_both | for_model

    # Or on a GPU transformers would fetch code from its hub, even for a local folder.
    options.setdefault("use_kernels", options.get("kernel_config") is not None)
    notice.remove(config)
    settings = _take_quantization_config(config)
    reader = quantizer.reader_for(settings)  # refuses before any weights are downloaded
    # transformers keeps the other producers' names for their own libraries.
    config.quantization_config = {"quant_method": saved.METHOD, "source": settings}
    model, report = _model_class(config).from_pretrained(
        folder_or_name, config=config, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):  # of which transformers only warns
        more = f" and {len(missing) - 1} more tensors" if missing[1:] else ""
        raise ValueError(f"the checkpoint lacks {missing[0]}{more}")
    if verbose:
        print(summary.packed("Loaded", model), file=sys.stderr)
        if reader and reader.has_fp8_cache:
            kept = str(model.dtype).removeprefix("torch.").replace("bfloat16", "bf16")
            print(
                f"Kept the KV cache in {kept}, which is more exact than its FP8.", file=sys.stderr
            )
    return model


def _located(source: str | os.PathLike[str], options: dict[str, Any]) -> str:
    """Name a wrong path here, as transformers would take it for a name on the hub."""
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        config = os.path.join(path, options.get("subfolder") or "", transformers.CONFIG_NAME)
        if "config" not in options and not os.path.isfile(config):
            raise FileNotFoundError(f"there is no {config}, which a checkpoint needs")
        for index in Path(config).parent.glob("*.safetensors.index*.json"):
            _require_index(index)
    elif os.path.exists(path):
        raise NotADirectoryError(f"{path} is a file; give the checkpoint's folder")
    elif not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
        raise FileNotFoundError(f"there is no folder {path}")
    return path


def _require_index(file: Path) -> None:
    try:
        index = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is damaged or incomplete: {error}") from error
    for key in ("metadata", "weight_map"):
        if not isinstance(index, dict) or not isinstance(index.get(key), dict):
            raise ValueError(f"{file} is no index of shards: it lacks the object {key!r}")
    if not index["weight_map"] or not all(isinstance(x, str) for x in index["weight_map"].values()):
        raise ValueError(f"{file} is no index of shards: its weight_map must name files")


def _take_quantization_config(config: Any) -> Any:
    """Remove the settings from the configuration and its parts, and return the first."""
    found = [vars(part).pop("quantization_config", None) for part in saving.configs(config)]
    settings = next(filter(None, found), None)
    return settings.to_dict() if hasattr(settings, "to_dict") else settings  # type: ignore[union-attr]


def _model_class(config: Any) -> Any:
    if not config.architectures:
        raise ValueError("the checkpoint's config.json names no model class in `architectures`")
    name = config.architectures[0]
    for auto_class, reference in getattr(config, "auto_map", {}).items():
        if str(reference).endswith(f".{name}"):  # the checkpoint brings its own code
            return getattr(transformers, auto_class)
    if not hasattr(transformers, name):
        raise ValueError(f"transformers {transformers.__version__} has no model class {name}")
    return getattr(transformers, name)
