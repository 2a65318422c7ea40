"""A checkpoint's tensors, and the terms in which each producer's reader describes them."""

import abc
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from mxfp4_mm._formats import BLOCK, Activations
from mxfp4_mm._models.splitting import Share
from mxfp4_mm._rotation import Rotation

Settings = Mapping[str, Any]  # a part of config.json

BYTES, SCALES, FLOATS = ("U8",), ("U8", "F8_E8M0"), ("BF16", "F16", "F32", "F64")

_SCALES_NAMES = ("weight_scale", "weight_quantizer.scale")
_CACHE_SCALES = re.compile(r"\.([kv]_proj\.output(_|_quantizer\.)|(k|v|kv)_)(scale|zero_point)$")


@dataclasses.dataclass(frozen=True)
class LayerOptions:
    """How one quantised layer computes."""

    activations: Activations
    exact: bool = True
    dtype: torch.dtype | None = None  # if it differs from the model's


class Layer(NamedTuple):
    """One of the model's modules. transformers renames some while it loads them."""

    name: str  # in the model
    stored_name: str  # before its tensors' names in the checkpoint
    module: nn.Module
    is_reshaped: bool = False  # whether transformers splits or joins the stored weight

    @property
    def names(self) -> tuple[str, str]:
        """A configuration may use either, depending on the transformers that its producer had."""
        return self.stored_name, self.name


class Tensors:
    """The headers of a checkpoint's safetensors files. Values are read only on request."""

    def __init__(self, files: Sequence[str]) -> None:
        self.dtypes: dict[str, str] = {}  # in safetensors' spelling, such as "U8"
        self.shapes: dict[str, list[int]] = {}
        self.claimed: set[str] = set()  # those that transformers must leave to us
        self._rotations: dict[tuple[str, float | None], Rotation] = {}
        self._files: dict[str, str] = {}
        for file in files:
            if not file.endswith(".safetensors"):
                raise ValueError(f"{file} is no safetensors file, which an MXFP4 checkpoint needs")
            try:
                opened = safe_open(file, "pt")
            except SafetensorError as error:
                raise ValueError(f"{file} is damaged or incomplete: {error}") from error
            with opened:
                for name in opened.keys():  # noqa: SIM118  (it cannot be iterated)
                    if name in self._files:
                        raise ValueError(f"{name} is in both {self._files[name]} and {file}")
                    header, self._files[name] = opened.get_slice(name), file
                    self.dtypes[name], self.shapes[name] = header.get_dtype(), header.get_shape()

    def is_float(self, name: str) -> bool:
        return self.dtypes.get(name) in ("BF16", "F16", "F32")

    def scales_of(self, layer_name: str) -> str | None:
        """The name of the scales of this layer's weight, if it has any."""
        names = (f"{layer_name}.{last}" for last in _SCALES_NAMES)
        return next(filter(self.dtypes.__contains__, names), None)

    def claim(self, name: str, shape: Sequence[int], dtypes: Collection[str]) -> str:
        """Check a tensor that we will read later, and return its name."""
        if name not in self.dtypes:
            raise lacking(name)
        if self.dtypes[name] not in dtypes:
            raise unsupported(f"{name} stored as {self.dtypes[name]}")
        if self.shapes[name] != list(shape):
            raise ValueError(
                f"the checkpoint's {name} has shape {self.shapes[name]}, "
                f"but its configuration calls for {list(shape)}"
            )
        self.claimed.add(name)
        return name

    def claim_packed(self, layer_name: str, codes_name: str, n: int, k: int) -> tuple[str, str]:
        """Claim the codes and scales of a linear layer's weight [n, k]."""
        blocks, scales = -(-k // BLOCK), self.scales_of(layer_name) or f"{layer_name}.weight_scale"
        codes = self.claim(f"{layer_name}.{codes_name}", [n, blocks * BLOCK // 2], BYTES)
        return codes, self.claim(scales, [n, blocks], SCALES)

    def drop_cache_scales(self) -> None:
        """Leave out the scales of an FP8 cache of keys and values, as ours is not rounded."""
        self.claimed.update(filter(_CACHE_SCALES.search, self.dtypes))

    def view(self, name: str, share: Share | None = None) -> Tensor:
        """The tensor, or a share of it, as a view of the file. Its pages go when it does."""
        if name not in self._files:
            raise lacking(name)
        with torch.device("cpu"), safe_open(self._files[name], "pt") as opened:
            return opened.get_tensor(name) if share is None else share.take(opened.get_slice(name))

    def views(self, names: Sequence[str]) -> Iterator[Tensor]:
        """`view` of each claimed tensor. A file of many is slow to open, so they share that."""
        for file, own in itertools.groupby(names, self._files.__getitem__):
            with torch.device("cpu"), safe_open(file, "pt") as opened:
                views = [opened.get_tensor(name) for name in own]
            yield from views

    def read(
        self, name: str, share: Share | None = None, device: torch.device | str = "cpu"
    ) -> Tensor:
        self.claimed.add(name)
        return self.view(name, share).to(device, copy=True, memory_format=torch.contiguous_format)

    def rotation(self, name: str, divisor: float | None = None) -> Rotation:
        """Read a rotation. Booleans stand for the signs of a Hadamard matrix."""
        if (name, divisor) not in self._rotations:
            matrix = self.read(name)
            if matrix.dtype == torch.bool:
                matrix = matrix.to(torch.int8) * 2 - 1
            elif not matrix.is_floating_point() and not (matrix.abs() == 1).all():
                raise unsupported(f"{name} stored as {self.dtypes[name]}, and not as signs")
            try:
                new = Rotation(matrix, divisor)
            except ValueError as error:
                raise ValueError(f"{name} cannot be used: {error}") from error
            # Some checkpoints store a copy of one large matrix for every layer.
            same = (x for x in self._rotations.values() if x.matrix.equal(new.matrix))
            self._rotations[name, divisor] = next(same, new)
        return self._rotations[name, divisor]


class Reader(abc.ABC):
    """One producer's `quantization_config`. Making one refuses what we cannot honour."""

    codes_name = "weight"  # of layer X's codes, after "X."
    stacked_names = "", "_scale"  # of stacked experts' codes and scales, after the weight's name
    has_fp8_cache = False

    def prepare(self, layers: Sequence[Layer], tensors: Tensors) -> None:
        """Check the configuration against the tensors, and claim those that nothing will need."""
        if self.has_fp8_cache:
            tensors.drop_cache_scales()

    @abc.abstractmethod
    def options(self, layer: Layer) -> LayerOptions | None:
        """How this linear layer computes, or None if it is not quantised."""

    @abc.abstractmethod
    def rotations(self, layers: Sequence[Layer], tensors: Tensors) -> dict[str, Rotation]:
        """The rotation of each layer's input that has one, by the layer's name in the model."""


def expressions(patterns: Sequence[str]) -> list[re.Pattern[str]]:
    """Those of a configuration's patterns that are regular expressions."""
    return [re.compile(text.removeprefix("re:")) for text in patterns if text.startswith("re:")]


def lacking(name: str) -> ValueError:
    return ValueError(f"the checkpoint lacks {name}, which its configuration calls for")


def unsupported(what: str) -> ValueError:
    """The error for a feature that, if ignored, would give a wrong model."""
    return ValueError(f"the checkpoint has {what}, which mxfp4_mm cannot run")


def require_settings(what: str, settings: Settings, wanted: Settings) -> None:
    """Refuse settings that differ from the wanted ones, and name each difference."""
    if wrong := [key for key, value in wanted.items() if settings.get(key) != value]:
        differences = (f"{key} is {settings.get(key)!r}, not {wanted[key]!r}" for key in wrong)
        raise unsupported(f"{what} ({'; '.join(differences)})")
