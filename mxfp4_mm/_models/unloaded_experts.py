"""The stand-in for quantised experts while transformers loads the rest of the model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from mxfp4_mm._experts import MXFP4Experts
from mxfp4_mm._formats import BLOCK
from mxfp4_mm._models.checkpoint import LayerOptions, unsupported
from mxfp4_mm._models.splitting import Share
from mxfp4_mm._stacked import Quantized

# Given some experts' indices, it gives the whole codes [n, k/2] and scales of each in turn.
Read = Callable[[Sequence[int], torch.device], Iterable[Quantized]]


class UnloadedExperts(MXFP4Experts):
    """As `UnloadedLinear`: transformers places and splits plain weights that stay on meta."""

    _name: str
    _reads: Mapping[str, Read]  # by the name of the weight
    _biases: Mapping[str, Callable[[], Tensor]]  # those that transformers cannot put together

    @classmethod
    def of(
        cls,
        name: str,
        experts: Any,
        options: LayerOptions,
        reads: Mapping[str, Read],
        biases: Mapping[str, Callable[[], Tensor]],
    ) -> Self:
        layer = cls._in_place_of(experts, options.activations)
        layer._name, layer._reads, layer._biases = name, reads, biases
        layer._dtype = options.dtype or layer._dtype
        for key in layer._keys("b_shuffle", "b_scale_sh"):
            del layer._buffers[key]
        for key in (*layer._weights, *layer._keys("bias")):
            if (plain := experts._parameters.get(key)) is not None:
                values = plain.detach().to(layer._dtype)
                layer._parameters[key] = nn.Parameter(values, key not in layer._weights)
        return layer

    def fill(self, device: torch.device) -> None:
        """Read this rank's share, and become an `MXFP4Experts` on the device."""
        shares = {name: self._checked_share(name) for name in self._weights}
        up, (count, hidden, inner) = (share.shape for share in shares.values())
        if up != (count, inner * (1 + self.has_gate), hidden):
            raise unsupported(f"{self._name} split over ranks in a way that parts its products")
        if hasattr(self.down_proj, "placements"):
            self._shares = shares
        for key, read in self._biases.items():
            bias = Share.of(self._parameters[key]).take(read())
            self._parameters[key] = nn.Parameter(bias.to(device, self._dtype))
        reads = self._reads
        del self._name, self._reads, self._biases
        self.__class__ = MXFP4Experts  # type: ignore[assignment]
        self._resize(count, hidden, inner, "meta")
        for name, share in shares.items():
            indices = [index for run in share.axes[0] for index in range(run.start, run.stop)]
            own = Share(share.axes[1:])
            parts = (
                (own.packed(BLOCK // 2).take(codes), own.packed(1).take(scales))
                for codes, scales in reads[name](indices, device)
            )
            self._hold(name, parts, device)
        self._renew_weight()

    def _checked_share(self, name: str) -> Share:
        """Of the weight as [experts, n, k]."""
        experts, *others = Share.of(self._parameters[name]).axes
        share = Share((experts, *(others[::-1] if self.is_transposed else others)))
        share.require_whole_blocks(f"{self._name}.{name}", self._sizes[name][1])
        return share

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        unsaved = {*self._weights, *self._biases, *self._non_persistent_buffers_set}
        for name, tensor in (self._buffers | self._parameters).items():
            if tensor is not None and name not in unsaved:
                destination[prefix + name] = tensor if keep_vars else tensor.detach()
