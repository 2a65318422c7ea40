"""What `save_pretrained` does for a model that has our layers."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mxfp4_mm._models import folders, saved


def wrap(save_pretrained: Callable[..., Any], adopt: Callable[[Any], None]) -> Callable[..., Any]:
    """Wrap transformers' method, which changes nothing for a model that has none of our layers.

    A quantiser's own hook would not do. It is not asked about layers that were swapped by hand, it
    never sees a `state_dict` argument, and it cannot undo a save that fails halfway.
    """
    signature = inspect.signature(save_pretrained)

    @functools.wraps(save_pretrained)
    def save(model: Any, *arguments: Any, **options: Any) -> Any:
        adopt(model)
        if not saved.has_our_layers(model):
            return save_pretrained(model, *arguments, **options)
        call = signature.bind(model, *arguments, **options)
        given = call.arguments
        if given.get("distributed_checkpoint"):
            raise ValueError("an MXFP4 model is saved whole; leave out distributed_checkpoint")
        settings = model.config.quantization_config.to_dict()
        if not getattr(model, "_hf_peft_config_loaded", False):  # or only the adapter is saved
            given["state_dict"], settings = saved.stored_form(model, given.get("state_dict"))
        # The original format may join layers, of which we may have quantised only some.
        given["save_original_format"] = False
        with written_whole(
            model, given["save_directory"], given.get("is_main_process", True)
        ) as folder:
            given["save_directory"] = folder
            with described_as(model, settings):
                return save_pretrained(*call.args, **call.kwargs)

    return save


@contextlib.contextmanager
def written_whole(model: Any, folder: Any, is_main_process: bool = True) -> Iterator[Any]:
    """Give the folder to write to. Of several ranks one writes, and the others wait for it."""
    if is_main_process and is_first_rank():
        with folders.staged(folder) as staging:
            yield staging
    else:
        yield folder
    if _is_one_of_many() and getattr(model.config, "distributed_config", None):
        torch.distributed.barrier()


def is_first_rank() -> bool:
    return not (_is_one_of_many() and torch.distributed.get_rank())


def _is_one_of_many() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@contextlib.contextmanager
def described_as(model: Any, settings: dict[str, Any], *, in_parts: bool = True) -> Iterator[None]:
    """Make transformers write these settings and the state that it is given.

    Each part of the configuration gets them too, so that one tower of the model can be opened.
    """
    parts = list(configs(model.config))[1:] if in_parts else []
    kept = model.hf_quantizer, model.config.quantization_config
    kept_in_parts = [vars(part).get("quantization_config") for part in parts]
    model.hf_quantizer = None
    for config in (model.config, *parts):
        config.quantization_config = settings
    try:
        yield
    finally:
        model.hf_quantizer, model.config.quantization_config = kept
        for part, own in zip(parts, kept_in_parts, strict=True):
            vars(part).pop("quantization_config", None)
            if own is not None:
                part.quantization_config = own


def configs(config: Any) -> Iterator[Any]:
    """The configuration, and then those of the model's parts."""
    yield config
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            yield from configs(part)
