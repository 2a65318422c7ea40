"""A linear layer on MXFP4 weights."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from mxfp4_mm import _formats
from mxfp4_mm._formats import ACTIVATIONS, BLOCK, TILE_K, TILE_N, Activations
from mxfp4_mm._ops import gemm
from mxfp4_mm._rotation import Rotation, keeping_dtype, rotate
from mxfp4_mm._weight import DecodedWeight, Packed, TracedWeight

_BELOW_BFLOAT16 = 0xFFFF  # the bits of a float32 that bfloat16 lacks
_PACKED_DTYPES = {"b_shuffle": _formats.CODE_DTYPES, "b_scale_sh": _formats.SCALE_DTYPES}
_RECIPE, _ROTATION = "_extra_state", "input_rotation.matrix"  # keys of the state


class MXFP4Linear(nn.Linear):
    """An `nn.Linear` with frozen weights in MXFP4. Its input gets a gradient.

    A new layer is all zeros, ready for `load_state_dict`. `dtype` is that of `bias` and `weight`.
    `activations` and `exact` are as for `gemm`.
    """

    b_shuffle: Tensor
    b_scale_sh: Tensor
    was_conv1d = False  # so that dequantising gives GPT-2 its own class back
    _is_hf_initialized = True  # or transformers would fill the weight with random values
    _hf_quantized_needs_local_tp = True  # its tensor parallelism then passes plain tensors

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
        if dtype not in (None, *_formats.VALUE_DTYPES):
            raise TypeError(f"dtype is {dtype}; it must be bfloat16, float16 or float32")
        _formats.require_options(activations, exact)
        self.in_features, self.out_features = in_features, out_features
        self.activations, self.exact, self._dtype = activations, exact, dtype or torch.bfloat16
        self._parameters.update(weight=None, bias=None)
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
        # The layer's own codes, as a rotated weight would be rounded a second time.
        codes, scales = (
            linear.to_quantized()
            if isinstance(linear, MXFP4Linear)
            else _formats.quantize_padded(weight)
        )
        layer = cls.from_quantized(
            codes,
            scales,
            getattr(linear, "bias", None),
            in_features=weight.shape[1],
            dtype=dtype,
            activations=activations,
            exact=exact,
        )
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
        if torch.compiler.is_dynamo_compiling():  # it drops the decoding if nothing uses it
            values = _packed(self._sizes, self._buffers, self._modules).decode(self._dtype)
            return values.as_subclass(TracedWeight)
        weight: Any = self._parameters["weight"]
        if isinstance(weight, DecodedWeight):
            if weight.packed is None or weight.device != self._buffers["b_shuffle"].device:  # type: ignore[union-attr]
                weight = self._renew_weight()  # something has moved the buffers behind our back
            weight.bias = self._parameters["bias"]
        return weight

    def forward(self, input: Tensor) -> Tensor:
        buffers: Any = self._buffers  # nn.Module's own lookup is slow
        parameters: Any = self._parameters
        if not torch.compiler.is_compiling() and type(parameters["weight"]) is not DecodedWeight:
            raise RuntimeError("the weight of an MXFP4Linear was swapped for a plain tensor")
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

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Tools that offload or shard ask without recursion, and must find only stored tensors."""
        for name, parameter in super().named_parameters(prefix, recurse, remove_duplicate):
            if recurse or not isinstance(parameter, DecodedWeight):
                yield name, parameter

    def extra_repr(self) -> str:
        activations = "" if self.activations == "mxfp4" else f", activations={self.activations!r}"
        return super().extra_repr() + activations + ("" if self.exact else ", exact=False")

    def _hold(self, packed: Packed) -> None:
        self._sizes = packed.n, packed.k  # this rank's share, if the layer is split over several
        self._buffers.update(b_shuffle=packed.b_shuffle, b_scale_sh=packed.b_scale_sh)
        self._renew_weight()

    def _renew_weight(self, dtype: torch.dtype | None = None) -> Tensor:
        """Make the parameter anew, as its dtype and device cannot change."""
        self._dtype = dtype or getattr(self._parameters["weight"], "dtype", self._dtype)
        for name in _PACKED_DTYPES:
            _formats.mark(self.get_buffer(name), shuffled=True)
        # Not a bound method: with a cycle, deleting a model would not free its memory at once.
        packed = functools.partial(_packed, self._sizes, self._buffers, self._modules)
        weight = DecodedWeight.of(packed, self._dtype, self._parameters["bias"])
        self._parameters["weight"] = weight  # type: ignore[assignment]
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        is_replica = "_is_replica" in vars(self)  # DataParallel's, which gets plain tensors
        if name == "weight":
            if is_replica:
                self._parameters[name] = DecodedWeight(value)  # type: ignore[assignment]
            elif value is not self.weight:
                _formats.require_dtype("the new weight", value, _formats.VALUE_DTYPES)
                self.weight.data = value
        elif name == "bias" and isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self._parameters[name] = value if is_replica else nn.Parameter(value, False)  # type: ignore[assignment]
        else:
            if name in _PACKED_DTYPES:
                _formats.require_layout(name, value, shuffled=True)
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `to(dtype)`, `half()` and the like, although no buffer need have that dtype."""
        dtype = fn(self.b_shuffle.new_empty(0, dtype=self.weight.dtype)).dtype
        move = keeping_dtype(fn)  # `module.type(dtype)` would convert the codes too
        self._parameters["weight"] = None
        try:
            return super()._apply(lambda t: fn(t) if t.is_floating_point() else move(t), recurse)
        finally:
            self._renew_weight(dtype)

    def __getstate__(self) -> dict[str, Any]:
        parameters = self._parameters | {"weight": None}
        return super().__getstate__() | {"_parameters": parameters, "_dtype": self.weight.dtype}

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

    def get_extra_state(self) -> Tensor:
        """The recipe, as a tensor so that safetensors can hold it."""
        recipe = ACTIVATIONS.index(self.activations), self.exact
        return torch.tensor(recipe, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.activations, self.exact = _recipe("the recipe", state)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in (self._buffers | self._parameters).items():
            if (
                name != "weight"
                and tensor is not None
                and name not in self._non_persistent_buffers_set
            ):
                destination[prefix + name] = tensor if keep_vars else tensor.detach()
        for name in _PACKED_DTYPES:
            _formats.mark(destination[prefix + name], shuffled=True)
        destination[prefix + _RECIPE] = self.get_extra_state()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Keep the bytes of torch's 4-bit and 8-bit dtypes, whose values torch would convert.

        Also take the unshuffled `weight` and `weight_scale` that `save_pretrained` writes.
        """
        plain_keys = prefix + "weight", prefix + "weight_scale"
        n, k = self._sizes
        if all(key in state_dict for key in plain_keys):  # torch gave us a copy to change
            codes, scales = map(state_dict.pop, plain_keys)
            layer = self.from_quantized(codes, scales, in_features=k)
            if layer.out_features != n:
                raise ValueError(f"{plain_keys[0]} has {len(codes)} rows; it must have {n}")
            state_dict.update({prefix + name: layer.get_buffer(name) for name in _PACKED_DTYPES})
        if plain_keys[0] in state_dict:  # with strict=False, torch would drop it without a word
            raise ValueError(
                f"the state has {plain_keys[0]} and no scales, but that layer is an MXFP4Linear; "
                "load a plain state before converting"
            )
        for name, dtypes in _PACKED_DTYPES.items():
            if (key := prefix + name) in state_dict:
                _formats.require_dtype(key, state_dict[key], dtypes)
                _formats.require_layout(key, state_dict[key], shuffled=True)
                state_dict[key] = state_dict[key].view(torch.uint8)
        if (key := prefix + "b_shuffle") in state_dict:
            self._require_empty_padding(key, state_dict[key])
        self._prepare_recipe(state_dict, prefix)

        dtype, self._parameters["weight"] = self.weight.dtype, None
        try:
            super()._load_from_state_dict(state_dict, prefix, *rest)
        finally:
            self._renew_weight(dtype)

    def _prepare_recipe(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Take the state's rotation, or its lack of one. An older state leaves the recipe alone."""
        recipe, matrix = (state_dict.get(prefix + key) for key in (_RECIPE, _ROTATION))
        if recipe is None or recipe.is_meta:
            state_dict[prefix + _RECIPE] = self.get_extra_state()
        else:
            _recipe(prefix + _RECIPE, recipe)
        if matrix is not None:
            rotation = Rotation(matrix)  # a new one, as other layers may share ours
            if self._sizes[1] % len(matrix):
                raise ValueError(
                    f"{prefix + _ROTATION} rotates {len(matrix)} inputs at a time, but the layer "
                    f"has {self._sizes[1]}"
                )
            self.input_rotation = (
                rotation if self.b_shuffle.is_meta else rotation.to(self.b_shuffle.device)
            )
            state_dict[prefix + _ROTATION] = self.input_rotation.matrix
        elif recipe is not None and prefix + "b_shuffle" in state_dict:
            self._modules.pop("input_rotation", None)

    def _require_empty_padding(self, key: str, b_shuffle: Tensor) -> None:
        """Padding can give a larger layer's tensors our shapes, which is all that torch checks."""
        n, k = self._sizes
        whole_k = k + -k % BLOCK
        is_padded = _formats.padded_sizes(n, k) != (n, whole_k)
        if is_padded and b_shuffle.shape == self.b_shuffle.shape and not b_shuffle.is_meta:
            codes = _formats.unshuffle_weight(b_shuffle)
            if codes[n:].any() or codes[:, whole_k // 2 :].any():
                raise ValueError(f"{key} holds a larger weight than this layer's {n} x {k}")


def _packed(sizes: tuple[int, int], buffers: dict[str, Any], modules: dict[str, Any]) -> Packed:
    rotation = modules.get("input_rotation")
    matrix = None if rotation is None else rotation.matrix
    return Packed(*sizes, buffers["b_shuffle"], buffers["b_scale_sh"], matrix)


def _recipe(name: str, state: Tensor) -> tuple[Activations, bool]:
    _formats.require_dtype(name, state, (torch.uint8,))
    if state.shape != (2,) or max(values := state.tolist()) > 1:
        raise ValueError(f"{name} is {state.tolist()}; this release knows only a pair of 0 or 1")
    return ACTIVATIONS[values[0]], bool(values[1])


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
    if (
        torch._C._is_any_autocast_enabled()
        and not x.is_meta
        and torch.is_autocast_enabled(device.type)
    ):
        x = x.to(torch.get_autocast_dtype(device.type))

    if rotation is not None:
        x = rotate(x, rotation)
    is_bfloat16 = x.dtype == torch.bfloat16
    a = x if is_bfloat16 else _to_bfloat16(x, activations)
    if k % TILE_K:
        a = nn.functional.pad(a, (0, -k % TILE_K))
    if is_bfloat16 and not n % TILE_N and (bias is None or bias.dtype == torch.bfloat16):
        return gemm(a, b_shuffle, b_scale_sh, bias=bias, activations=activations, exact=exact)
    product = gemm(a, b_shuffle, b_scale_sh, activations=activations, exact=exact)
    product = product[..., :n].to(x.dtype)
    return (product if bias is None else (product + bias).to(x.dtype)).contiguous()


def _map_nested(linear: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    """Apply a layer to sequences of unequal length, as `nn.TransformerEncoder` makes them."""
    if x.layout == torch.jagged:
        return torch.nested.nested_tensor_from_jagged(linear(x.values()), x.offsets(), x.lengths())
    return torch.nested.as_nested_tensor([linear(sequence) for sequence in x.unbind()])


def _to_bfloat16(x: Tensor, activations: Activations) -> Tensor:
    """Narrow x. Before quantising, round to odd, so that it gets the codes that x itself would."""
    if activations == "bf16":
        return x.bfloat16()
    bits = x.detach().float().view(torch.int32)
    sticky = (bits & _BELOW_BFLOAT16) + _BELOW_BFLOAT16
    odd = ((bits | sticky) & ~_BELOW_BFLOAT16).view(torch.float32).bfloat16()
    # The gradient passes through a term that is zero, or NaN in a block that is NaN anyway.
    return odd + (x - x.detach()).bfloat16() if x.requires_grad else odd
