"""Telling whether a model is wrong without a stored tensor for which it has no place."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from mxfp4_mm._models import optional
from mxfp4_mm._models.checkpoint import unsupported

_OF_QUANTISATION = re.compile(r"(_scale|_scales|_zero_point|_blocks|_packed)$|rotation|transform$")


def require_harmless(model: Any, unused: Iterable[str]) -> None:
    """Raise unless each belongs to a whole part that the model lacks, such as a second head."""
    is_whole_model = type(model).__name__ in (model.config.architectures or ())
    prefix = f"{model.base_model_prefix}."
    for key in sorted(unused):
        spellings = key, key.removeprefix(prefix), prefix + key
        owners = (_owner(model, name) for name in (spellings[:2] if is_whole_model else spellings))
        owner, rest = min(owners, key=lambda found: len(found[1]))
        if isinstance(owner, nn.Linear):
            raise unsupported(f"the tensor {key}")
        # Another class, such as one tower of the model, may leave out what it likes.
        if not is_whole_model or rest[0] in owner._non_persistent_buffers_set:
            continue
        holds_parts = optional.is_transformers_model(owner) or isinstance(owner, nn.ModuleList)
        if not holds_parts or len(rest) == 1 or _OF_QUANTISATION.search(rest[0]):
            raise unsupported(f"the tensor {key}")


def _owner(module: Any, key: str) -> tuple[nn.Module, list[str]]:
    """The innermost module that the key names, and the parts of the key that are left."""
    rest = key.split(".")
    while len(rest) > 1 and module._modules.get(rest[0]) is not None:
        module = module._modules[rest.pop(0)]
    return module, rest
