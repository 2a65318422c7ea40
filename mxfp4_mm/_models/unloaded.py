"""The stand-in for a quantised layer while transformers loads the rest of the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mxfp4_mm._linear import MXFP4Linear, is_conv1d, linear_weight
from mxfp4_mm._models.checkpoint import LayerOptions, lacking
from mxfp4_mm._models.splitting import Share
from mxfp4_mm._weight import Packed

Read = Callable[[Share, torch.device], Packed]


class UnloadedLinear(MXFP4Linear):
    """An `MXFP4Linear` to be. transformers places and splits its weight as a plain layer's.

    That weight stays on the meta device, and out of the state, as `read` gives the packed tensors.
    Without `read`, transformers loads a plain weight, which is quantised as it arrives. The layer
    then changes its class in place, because tensor parallelism has wrapped this very object.
    """

    def __init__(self, name: str, linear: Any, options: LayerOptions, read: Read | None) -> None:
        weight = linear_weight(linear)
        (n, k), dtype = weight.shape, options.dtype or weight.dtype
        super().__init__(
            k, n, False, "meta", dtype, activations=options.activations, exact=options.exact
        )
        self._name, self._read, self.was_conv1d = name, read, is_conv1d(linear)
        self._buffers.clear()
        plain = weight if read else linear.weight
        self._parameters["weight"] = nn.Parameter(plain.detach().to(dtype), False)
        if linear.bias is not None:
            self.bias = nn.Parameter(linear.bias.detach().to(dtype))

    def fill(self, device: torch.device) -> None:
        """Read this rank's share, and become an `MXFP4Linear` on the device."""
        if self._read is None:
            raise lacking(f"{self._name}.weight (or device_map sends it to the disk)")
        share = self._checked_share()
        self._become(share, self._read(share, device))

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            return super().__setattr__(name, value)
        values = value.to_local() if hasattr(value, "placements") else value
        values = values.T if self.was_conv1d else values
        self._become(self._checked_share(), Packed.from_values(values))

    def _checked_share(self) -> Share:
        share = Share.of(self.weight.T if self.was_conv1d and not self._read else self.weight)
        share.require_whole_blocks(self._name, self.in_features)
        return share

    def _become(self, share: Share, packed: Packed) -> None:
        del self._name, self._read
        if hasattr(self.weight, "placements"):
            self._share = share
        self.__class__ = MXFP4Linear  # type: ignore[assignment]
        self._hold(packed)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            if name == "bias" or not self._read:
                destination[prefix + name] = parameter if keep_vars else parameter.detach()
