"""Reading the configuration of a checkpoint in OpenAI's format, as gpt-oss is published."""

from collections.abc import Sequence

from mxfp4_mm._experts import is_plain_experts
from mxfp4_mm._models.checkpoint import Layer, LayerOptions, Reader, Tensors
from mxfp4_mm._rotation import Rotation


class OpenAIReader(Reader):
    """Only experts are quantised, and which of them are shows in their tensors' names."""

    stacked_names = "_blocks", "_scales"

    def prepare(self, layers: Sequence[Layer], tensors: Tensors) -> None:
        self._stored = set(tensors.dtypes)
        if not any(map(self.options, layers)):
            raise ValueError("the checkpoint's quant_method is 'mxfp4', but it has no such experts")

    def options(self, layer: Layer) -> LayerOptions | None:
        is_plain = f"{layer.stored_name}.down_proj" in self._stored
        return LayerOptions("bf16") if is_plain_experts(layer.module) and not is_plain else None

    def rotations(self, layers: Sequence[Layer], tensors: Tensors) -> dict[str, Rotation]:
        return {}
