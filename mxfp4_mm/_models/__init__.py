"""Converting, loading and saving whole models.

transformers is optional and takes seconds to import, so nothing imports it until it is needed.
"""

import os
from typing import Any

from torch import nn

from mxfp4_mm._models import optional, registration
from mxfp4_mm._models.config import MXFP4Config
from mxfp4_mm._models.conversion import convert

__all__ = ["MXFP4Config", "convert", "export", "load_pretrained"]


def load_pretrained(
    folder_or_name: str | os.PathLike[str], *, verbose: bool = True, **options: Any
) -> nn.Module:
    """Open a checkpoint of OpenAI, Quark, compressed-tensors or ours as a transformers model.

    The options are those of transformers' `from_pretrained`, but `use_kernels` is off by default.
    Nothing is quantised again. `verbose` prints a summary.
    """
    optional.require_transformers()
    from mxfp4_mm._models import loading

    return loading.load(folder_or_name, verbose, options)


def export(
    model: nn.Module, folder: str | os.PathLike[str], *, max_shard_size: int | str = "50GB"
) -> None:
    """Write a converted or loaded transformers model as a compressed-tensors checkpoint.

    What that format cannot express is an error, after which the folder is as it was.
    """
    optional.require_transformers()
    from mxfp4_mm._models import exporting

    exporting.export(model, folder, max_shard_size)


registration.register_with_transformers()
