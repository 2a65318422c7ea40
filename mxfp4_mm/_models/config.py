"""`MXFP4Config`, which can be imported without transformers."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from mxfp4_mm import _formats
from mxfp4_mm._formats import Activations
from mxfp4_mm._models.selection import Patterns

METHOD = "mxfp4_mm"  # our name among transformers' quantisers


@dataclasses.dataclass(kw_only=True)
class MXFP4Config:
    """`convert`'s options, as the `quantization_config` of transformers' `from_pretrained`.

    Each weight is then quantised as it is read, so the model never exists in bfloat16. For the same
    reason there is no calibration, which must run the plain model.
    """

    activations: Activations = "bf16"
    exact: bool = True
    skip: Patterns = ()
    include: Patterns = ()
    verbose: bool = True

    quant_method = METHOD

    def __post_init__(self) -> None:
        _formats.require_options(self.activations, self.exact)
        for name in ("skip", "include"):  # transformers copies the configuration, and prints it
            patterns = getattr(self, name)
            if isinstance(patterns, Iterable) and not isinstance(patterns, str):
                setattr(self, name, tuple(patterns))

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method} | dataclasses.asdict(self)
