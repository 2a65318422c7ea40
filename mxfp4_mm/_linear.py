"""A linear layer on MXFP4 weights."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from mxfp4_mm import _formats
from mxfp4_mm._formats import BLOCK, TILE_K, TILE_N, Activations
from mxfp4_mm._layer import PackedLayer, autocast, to_bfloat16
from mxfp4_mm._ops import gemm
from mxfp4_mm._rotation import Rotation, rotate
from mxfp4_mm._weight import DecodedWeight, Packed


class MXFP4Linear(PackedLayer, nn.Linear):
    """An `nn.Linear` with frozen weights in MXFP4. Its input gets a gradient.

    A new layer is all zeros, ready for `load_state_dict`. `dtype` is that of `bias` and `weight`.
    `activations` and `exact` are as for `gemm`.
    """

    b_shuffle: Tensor
    b_scale_sh: Tensor
    was_conv1d = False  # so that dequantising gives GPT-2 its own class back
    _weights = ("weight",)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activations: Activations = "mxfp4",
        exact: bool = True,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a whole weight
        if in_features <= 0 or out_features <= 0:
            raise ValueError(
                f"the weight's n x k is {out_features} x {in_features}; both must be positive"
            )
        self._set_options(dtype, activations, exact)
        self.in_features, self.out_features = in_features, out_features
        if bias:
            self.bias = torch.zeros(out_features, dtype=self._dtype, device=device)  # type: ignore[assignment]
        n, k = _formats.padded_sizes(out_features, in_features)
        # uint8, because `module.to(dtype)` would convert torch's 4-bit and 8-bit float dtypes.
        codes, scales = (
            torch.zeros(shape, dtype=torch.uint8, device=device)
            for shape in ((n, k // 2), _formats.shuffled_scales_shape(n, k))
        )
        self._hold(Packed(out_features, in_features, codes, scales))

    @classmethod
    def from_linear(
        cls,
        linear: nn.Module,
        *,
        dtype: torch.dtype | None = None,
        activations: Activations = "bf16",
        exact: bool = True,
    ) -> Self:
        """Quantise an `nn.Linear` or a transformers `Conv1D`, which is left as it is."""
        weight = linear_weight(linear)
        rotation = getattr(linear, "input_rotation", None)
        n, k = weight.shape
        layer = cls(k, n, False, "meta", dtype, activations=activations, exact=exact)
        if (bias := getattr(linear, "bias", None)) is not None:
            layer.bias = bias.detach().to(weight.device, layer._dtype, copy=True)
        if isinstance(linear, MXFP4Linear):  # a rotated weight would be rounded a second time
            layer._hold(Packed.from_quantized(*linear.to_quantized(), k))
        else:
            layer._hold(Packed.from_values(weight))
        if isinstance(rotation, Rotation):
            layer.input_rotation = rotation
        layer.was_conv1d = is_conv1d(linear) or getattr(linear, "was_conv1d", False)
        layer._renew_weight(dtype or weight.dtype)
        return layer

    @classmethod
    def from_quantized(
        cls,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None = None,
        *,
        in_features: int | None = None,
        dtype: torch.dtype | None = None,
        activations: Activations = "mxfp4",
        exact: bool = True,
    ) -> Self:
        """Take a checkpoint's unshuffled scales [n, k/32] and codes, [n, k/2] or [n, k/32, 16].

        `in_features` is needed only if the last block of a row is not full.
        """
        codes = _formats.matching_codes(codes, scales)
        if codes.ndim != 2:
            raise ValueError(f"scales has shape {list(scales.shape)}; it must be [n, k/32]")
        n, k = len(codes), scales.shape[1] * BLOCK
        if in_features is not None and not k - BLOCK < in_features <= k:
            raise ValueError(
                f"in_features is {in_features}; for these codes it must be {k - BLOCK + 1} to {k}"
            )
        if bias is not None:
            _formats.require_dtype("bias", bias, (*_formats.VALUE_DTYPES, torch.float64))
            if bias.shape != (n,):
                raise ValueError(f"bias has shape {list(bias.shape)}; it must be [{n}]")
        layer = cls(in_features or k, n, False, "meta", dtype, activations=activations, exact=exact)
        if bias is not None:
            layer.bias = bias.detach().to(codes.device, layer._dtype, copy=True)  # type: ignore[assignment]
        layer._hold(Packed.from_quantized(codes, scales, layer.in_features))
        return layer

    def to_quantized(self) -> tuple[Tensor, Tensor]:
        """Return a copy of the unshuffled codes [n, k/2] and scales [n, k/32], k rounded up."""
        return _packed(self._sizes, self._buffers, self._modules).to_quantized()

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The weight [n, k], as a frozen parameter. It is decoded only to compute with it."""
        return self._decoded("weight")

    def forward(self, input: Tensor) -> Tensor:
        buffers: Any = self._buffers  # nn.Module's own lookup is slow
        parameters: Any = self._parameters
        if "weight" not in parameters or (
            not torch.compiler.is_compiling() and type(parameters["weight"]) is not DecodedWeight
        ):
            raise RuntimeError(
                "the weight of an MXFP4Linear was parametrized, or swapped for a plain tensor"
            )
        rotation = self._modules.get("input_rotation")
        return _linear(
            input,
            buffers["b_shuffle"],
            buffers["b_scale_sh"],
            parameters["bias"],
            None if rotation is None else rotation._buffers["matrix"],
            *self._sizes,
            self.activations,
            self.exact,
        )

    def extra_repr(self) -> str:
        activations = "" if self.activations == "mxfp4" else f", activations={self.activations!r}"
        return super().extra_repr() + activations + ("" if self.exact else ", exact=False")

    def _hold(self, packed: Packed) -> None:
        self._sizes = packed.n, packed.k  # this rank's share, if the layer is split over several
        self._buffers.update(b_shuffle=packed.b_shuffle, b_scale_sh=packed.b_scale_sh)
        self._renew_weight()

    def _source(self, weight: str) -> Callable[[], Packed]:
        return functools.partial(_packed, self._sizes, self._buffers, self._modules)

    def _shuffled(self, weight: str, key: str, codes: Tensor, scales: Tensor) -> Packed:
        n, k = self._sizes
        layer = self.from_quantized(codes, scales, in_features=k)
        if layer.out_features != n:
            raise ValueError(f"{key} has {len(codes)} rows; it must have {n}")
        return layer._source(weight)()

    def __setstate__(self, state: dict[str, Any]) -> None:
        first_format = {"activations": "mxfp4", "exact": True, "_dtype": torch.bfloat16}
        sizes = {"_sizes": (state["out_features"], state["in_features"])}
        super().__setstate__(first_format | sizes | state)
        if "bias" in self._buffers:  # in formats 1 and 2, where a hook also applied the rotation
            self._parameters.update(weight=None, bias=None)
            self.bias = self._buffers.pop("bias")  # type: ignore[assignment]
            for key, hook in list(self._forward_pre_hooks.items()):
                if getattr(hook, "__name__", None) == "_rotate_input":
                    del self._forward_pre_hooks[key]
        self._renew_weight()


def _packed(sizes: tuple[int, int], buffers: dict[str, Any], modules: dict[str, Any]) -> Packed:
    rotation = modules.get("input_rotation")
    matrix = None if rotation is None else rotation.matrix
    return Packed(*sizes, buffers["b_shuffle"], buffers["b_scale_sh"], matrix)


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer. By name, as transformers need not be installed."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__) and hasattr(module, "nf")


def linear_weight(linear: nn.Module) -> Tensor:
    """The weight of a linear layer, as [n, k]."""
    weight = getattr(linear, "weight", None)
    if isinstance(weight, Tensor) and nn.parameter.is_lazy(weight):
        raise ValueError("the layer is lazy and has no weight yet; call it once first")
    if not isinstance(weight, Tensor) or weight.ndim != 2 or isinstance(linear, nn.Embedding):
        raise TypeError(f"linear is a {type(linear).__name__}; it must be an nn.Linear or a Conv1D")
    _formats.require_dtype("the layer's weight", weight, _formats.VALUE_DTYPES)
    return weight.detach().T if is_conv1d(linear) else weight.detach()


@torch.fx.wrap  # a symbolic trace cannot follow the branches on x
def _linear(
    x: Tensor,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    bias: Tensor | None,
    rotation: Tensor | None,
    n: int,
    k: int,
    activations: Activations,
    exact: bool,
) -> Tensor:
    _formats.require_dtype("the layer's input", x, _formats.VALUE_DTYPES)
    if x.is_nested:
        settings = b_shuffle, b_scale_sh, bias, rotation, n, k, activations, exact
        return _map_nested(lambda rows: _linear(rows, *settings), x)
    if not (shape := x.shape) or shape[-1] != k:
        raise ValueError(
            f"the layer's input has shape {list(shape)}; it must be [..., {k}], "
            f"as in_features is {k}"
        )
    if (device := x.device) != b_shuffle.device:
        raise ValueError(f"the layer's input is on {device}; the layer is on {b_shuffle.device}")
    x = autocast(x)

    is_bfloat16 = x.dtype == torch.bfloat16
    if rotation is not None and not (is_bfloat16 and not -k % TILE_K % len(rotation)):
        x, rotation = rotate(x, rotation), None  # `gemm` would round first, or mix in the padding
    a = x if is_bfloat16 else to_bfloat16(x, activations)
    if k % TILE_K:
        a = nn.functional.pad(a, (0, -k % TILE_K))
    adds_bias = is_bfloat16 and not n % TILE_N and (bias is None or bias.dtype == torch.bfloat16)
    product = gemm(
        a,
        b_shuffle,
        b_scale_sh,
        bias=bias if adds_bias else None,
        rotation=rotation,
        activations=activations,
        exact=exact,
    )
    if adds_bias:
        return product
    product = product[..., :n].to(x.dtype)
    return (product if bias is None else (product + bias).to(x.dtype)).contiguous()


def _map_nested(linear: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    """Apply a layer to sequences of unequal length, as `nn.TransformerEncoder` makes them."""
    if x.layout == torch.jagged:
        return torch.nested.nested_tensor_from_jagged(linear(x.values()), x.offsets(), x.lengths())
    return torch.nested.as_nested_tensor([linear(sequence) for sequence in x.unbind()])
