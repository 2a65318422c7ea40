"""What the layers share: frozen parameters that stand for packed buffers, and their state."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from mxfp4_mm import _formats
from mxfp4_mm._formats import ACTIVATIONS, Activations
from mxfp4_mm._rotation import Rotation, keeping_dtype
from mxfp4_mm._weight import DecodedWeight, TracedWeight

_BELOW_BFLOAT16 = 0xFFFF  # the bits of a float32 that bfloat16 lacks
_PACKED_DTYPES = {"b_shuffle": _formats.CODE_DTYPES, "b_scale_sh": _formats.SCALE_DTYPES}
_RECIPE = "_extra_state"


def key_of(weight: str, part: str) -> str:
    """The name of a weight's "b_shuffle", "b_scale_sh", "bias" or "input_rotation"."""
    return part if weight == "weight" else f"{weight}_{part}"


class PackedLayer(nn.Module):
    """A layer with frozen weights in MXFP4, each of which has the parts that `key_of` names."""

    activations: Activations
    exact: bool
    _dtype: torch.dtype
    _weights: tuple[str, ...] = ()  # their names
    _is_hf_initialized = True  # or transformers would fill the weights with random values
    _hf_quantized_needs_local_tp = True  # its tensor parallelism then passes plain tensors

    def _source(self, weight: str) -> Callable[[], Any]:
        """What gives the packed weight as it then is.

        Not a bound method: with a cycle, deleting a model would not free its memory at once.
        """
        raise NotImplementedError

    def _shuffled(self, weight: str, key: str, codes: Tensor, scales: Tensor) -> Any:
        """Pack the unshuffled tensors that a state has under `key`, or raise if they do not fit."""
        raise NotImplementedError

    def _set_options(
        self, dtype: torch.dtype | None, activations: Activations, exact: bool
    ) -> None:
        if dtype not in (None, *_formats.VALUE_DTYPES):
            raise TypeError(f"dtype is {dtype}; it must be bfloat16, float16 or float32")
        _formats.require_options(activations, exact)
        self.activations, self.exact, self._dtype = activations, exact, dtype or torch.bfloat16
        for weight in self._weights:
            self._parameters.update({weight: None, key_of(weight, "bias"): None})

    def _decoded(self, name: str) -> Tensor:
        if name not in self._parameters:  # while torch adds or removes a parametrization
            raise AttributeError(name)
        if torch.compiler.is_dynamo_compiling():  # it drops the decoding if nothing uses it
            return self._source(name)().decode(self._dtype).as_subclass(TracedWeight)
        weight: Any = self._parameters[name]
        if isinstance(weight, DecodedWeight):
            codes: Any = self._buffers[key_of(name, "b_shuffle")]
            if weight.packed is None or weight.device != codes.device:
                self._renew_weight()  # something has moved the buffers behind our back
                weight = self._parameters[name]
            weight.bias = self._parameters[key_of(name, "bias")]
        return weight

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Tools that offload or shard ask without recursion, and must find only stored tensors."""
        for name, parameter in super().named_parameters(prefix, recurse, remove_duplicate):
            if recurse or not isinstance(parameter, DecodedWeight) or self._lists_weights():
                yield name, parameter

    def _lists_weights(self) -> bool:
        return False

    def _keys(self, *parts: str) -> list[str]:
        return [key_of(weight, part) for weight in self._weights for part in parts]

    def _weight_dtype(self) -> torch.dtype:
        return getattr(self._parameters[self._weights[0]], "dtype", self._dtype)

    def _renew_weight(self, dtype: torch.dtype | None = None) -> None:
        """Make the parameters anew, as their dtype and device cannot change."""
        self._dtype = dtype or self._weight_dtype()
        for key in self._keys(*_PACKED_DTYPES):
            _formats.mark(self.get_buffer(key), shuffled=True)
        for name in self._weights:
            bias = self._parameters[key_of(name, "bias")]
            self._parameters[name] = DecodedWeight.of(self._source(name), self._dtype, bias)  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        is_replica = "_is_replica" in vars(self)  # DataParallel's, which gets plain tensors
        if not isinstance(value, Tensor) and name not in self._weights:
            super().__setattr__(name, value)
        elif name in self._weights:
            if is_replica:
                self._parameters[name] = DecodedWeight(value)  # type: ignore[assignment]
            elif value is not self._decoded(name):
                _formats.require_dtype("the new weight", value, _formats.VALUE_DTYPES)
                self._decoded(name).data = value
        elif name in self._keys("bias") and not isinstance(value, nn.Parameter):
            self._parameters[name] = value if is_replica else nn.Parameter(value, False)
        else:
            if name in self._keys(*_PACKED_DTYPES):
                _formats.require_layout(name, value, shuffled=True)
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `to(dtype)`, `half()` and the like, although no buffer need have that dtype."""
        codes = self.get_buffer(self._keys("b_shuffle")[0])
        dtype = fn(codes.new_empty(0, dtype=self._weight_dtype())).dtype
        move = keeping_dtype(fn)  # `module.type(dtype)` would convert the codes too
        self._parameters.update(dict.fromkeys(self._weights))
        try:
            return super()._apply(lambda t: fn(t) if t.is_floating_point() else move(t), recurse)
        finally:
            self._renew_weight(dtype)

    def __getstate__(self) -> dict[str, Any]:
        parameters = self._parameters | dict.fromkeys(self._weights)
        return super().__getstate__() | {"_parameters": parameters, "_dtype": self._weight_dtype()}

    def get_extra_state(self) -> Tensor:
        """The recipe, as a tensor so that safetensors can hold it."""
        recipe = ACTIVATIONS.index(self.activations), self.exact
        return torch.tensor(recipe, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.activations, self.exact = _recipe("the recipe", state)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        unsaved = {*self._weights, *self._non_persistent_buffers_set}
        for name, tensor in (self._buffers | self._parameters).items():
            if tensor is not None and name not in unsaved:
                destination[prefix + name] = tensor if keep_vars else tensor.detach()
        for key in self._keys(*_PACKED_DTYPES):
            _formats.mark(destination[prefix + key], shuffled=True)
        destination[prefix + _RECIPE] = self.get_extra_state()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        recipe = state_dict.get(prefix + _RECIPE)
        for weight in self._weights:  # torch gave us a copy of the state to change
            self._prepare_codes(weight, state_dict, prefix)
        if recipe is None or recipe.is_meta:  # an older state leaves the recipe alone
            state_dict[prefix + _RECIPE] = self.get_extra_state()
        else:
            _recipe(prefix + _RECIPE, recipe)
        for weight in self._weights:
            self._prepare_rotation(weight, state_dict, prefix, has_recipe=recipe is not None)

        dtype = self._weight_dtype()
        self._parameters.update(dict.fromkeys(self._weights))
        try:
            super()._load_from_state_dict(state_dict, prefix, *rest)
        finally:
            self._renew_weight(dtype)

    def _prepare_codes(self, weight: str, state_dict: dict[str, Any], prefix: str) -> None:
        """Keep the bytes of torch's 4-bit and 8-bit dtypes, whose values torch would convert.

        Also take the unshuffled codes and scales that `save_pretrained` writes.
        """
        plain_keys = prefix + weight, f"{prefix}{weight}_scale"
        keys = {part: prefix + key_of(weight, part) for part in _PACKED_DTYPES}
        if all(key in state_dict for key in plain_keys):
            packed = self._shuffled(weight, plain_keys[0], *map(state_dict.pop, plain_keys))
            state_dict.update({key: getattr(packed, part) for part, key in keys.items()})
        if plain_keys[0] in state_dict:  # with strict=False, torch would drop it without a word
            raise ValueError(
                f"the state has {plain_keys[0]} and no scales, but that layer is an "
                f"{type(self).__name__}; load a plain state before converting"
            )
        for part, key in keys.items():
            if key in state_dict:
                _formats.require_dtype(key, state_dict[key], _PACKED_DTYPES[part])
                _formats.require_layout(key, state_dict[key], shuffled=True)
                state_dict[key] = state_dict[key].view(torch.uint8)
        # Padding can give a larger layer's tensors our shapes, which is all that torch checks.
        own, codes = self._source(weight)(), state_dict.get(key := keys["b_shuffle"])
        is_alike = codes is not None and codes.shape == own.b_shuffle.shape and not codes.is_meta
        if is_alike and not own._replace(b_shuffle=codes).has_empty_padding():
            raise ValueError(f"{key} holds a larger weight than this layer's {own.n} x {own.k}")

    def _prepare_rotation(
        self, weight: str, state_dict: dict[str, Any], prefix: str, *, has_recipe: bool
    ) -> None:
        """Take the state's rotation, or its lack of one."""
        name, own = key_of(weight, "input_rotation"), self._source(weight)()
        if (matrix := state_dict.get(key := f"{prefix}{name}.matrix")) is not None:
            rotation = Rotation(matrix)  # a new one, as other layers may share ours
            if own.k % len(matrix):
                raise ValueError(
                    f"{key} rotates {len(matrix)} inputs at a time, but the layer has {own.k}"
                )
            if not own.b_shuffle.is_meta:
                rotation.to(own.b_shuffle.device)
            setattr(self, name, rotation)
            state_dict[key] = rotation.matrix
        elif has_recipe and prefix + key_of(weight, "b_shuffle") in state_dict:
            self._modules.pop(name, None)


def _recipe(name: str, state: Tensor) -> tuple[Activations, bool]:
    _formats.require_dtype(name, state, (torch.uint8,))
    if state.shape != (2,) or max(values := state.tolist()) > 1:
        raise ValueError(f"{name} is {state.tolist()}; this release knows only a pair of 0 or 1")
    return ACTIVATIONS[values[0]], bool(values[1])


def autocast(x: Tensor) -> Tensor:
    """The input in the dtype that torch's autocast asks for, if it is on."""
    is_on = torch._C._is_any_autocast_enabled() and not x.is_meta
    if is_on and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def to_bfloat16(x: Tensor, activations: Activations) -> Tensor:
    """Narrow x. Before quantising, round to odd, so that it gets the codes that x itself would."""
    if activations == "bf16":
        return x.bfloat16()
    bits = x.detach().float().view(torch.int32)
    sticky = (bits & _BELOW_BFLOAT16) + _BELOW_BFLOAT16
    odd = ((bits | sticky) & ~_BELOW_BFLOAT16).view(torch.float32).bfloat16()
    # The gradient passes through a term that is zero, or NaN in a block that is NaN anyway.
    return odd + (x - x.detach()).bfloat16() if x.requires_grad else odd
