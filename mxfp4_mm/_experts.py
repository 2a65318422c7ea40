"""A mixture's experts on MXFP4 weights."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from mxfp4_mm import _formats, _gates, _ops, _parametrized
from mxfp4_mm._backends import plain
from mxfp4_mm._backends.call import MOST_EXPERTS
from mxfp4_mm._formats import BLOCK, TILE_K, Activations
from mxfp4_mm._layer import PackedLayer, autocast, key_of, to_bfloat16
from mxfp4_mm._rotation import rotate
from mxfp4_mm._stacked import Quantized, Stacked

_GATED, _UNGATED = ("gate_up_proj", "down_proj"), ("up_proj", "down_proj")
_OF_EVERY_MODULE = {*vars(nn.Module()), "forward", "_hf_hook", "_old_forward"}


def _weight(name: str) -> Any:
    def decoded(self: "MXFP4Experts") -> Tensor:
        if name not in self._weights:
            raise AttributeError(name)
        return self._decoded(name)

    return property(decoded, doc="A frozen parameter. It is decoded only to compute with it.")


class MXFP4Experts(PackedLayer):
    """A mixture's experts with frozen weights in MXFP4, called as transformers calls its own.

    `gate` is the activation between the two products: "silu", "gelu", "gelu_tanh", "relu",
    "gpt-oss" or an `MXFP4Experts.Gate`, which the kernels compute, or any function of the first
    product's rows. These are twice `intermediate_size` long, unless `has_gate` is False.
    A new layer is all zeros, ready for `load_state_dict`. `activations` is as for `gemm`.
    """

    Gate = _ops.Gate
    gate_up_proj, up_proj, down_proj = map(_weight, ("gate_up_proj", "up_proj", "down_proj"))
    gate: _ops.Gate | _gates.Activation | None  # None for the plain class's own function
    plain_class: Any = None  # of the transformers module that this one stands for
    is_transposed = has_post_expert_norm = False

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        gate: str | _ops.Gate | _gates.Activation = "silu",
        has_gate: bool = True,
        activations: Activations = "mxfp4",
    ) -> None:
        super().__init__()
        sizes = num_experts, hidden_size, intermediate_size
        if min(sizes) <= 0 or num_experts > MOST_EXPERTS:
            raise ValueError(
                f"num_experts, hidden_size and intermediate_size are {sizes}; all must be "
                f"positive, and the first at most {MOST_EXPERTS}"
            )
        self.gate = _gates.checked(gate)
        if isinstance(self.gate, _ops.Gate) and not has_gate:
            raise ValueError(f"gate is {gate!r}; for experts that have none it must be a function")
        self.has_gate, self.has_bias = has_gate, bias
        self._weights = _GATED if has_gate else _UNGATED
        self._set_options(dtype, activations, exact=True)
        self._resize(*sizes, device)
        for name in self._weights if bias else ():
            shape = num_experts, self._sizes[name][0]
            setattr(
                self, key_of(name, "bias"), torch.zeros(shape, dtype=self._dtype, device=device)
            )

    @classmethod
    def from_weights(
        cls,
        gate_up_proj: Tensor,
        down_proj: Tensor,
        gate_up_proj_bias: Tensor | None = None,
        down_proj_bias: Tensor | None = None,
        *,
        gate: str | _ops.Gate | _gates.Activation = "silu",
        dtype: torch.dtype | None = None,
        activations: Activations = "bf16",
    ) -> Self:
        """Quantise weights [experts, 2 * intermediate, hidden] and [experts, hidden, intermediate].

        Without the factor of 2, the experts have no gate, and `gate` must be a function.
        """
        weights = gate_up_proj, down_proj
        for name, weight in zip(_GATED, weights, strict=True):
            _formats.require_dtype(name, weight, _formats.VALUE_DTYPES)
        layer = cls._like(gate_up_proj.shape, down_proj.shape, gate, dtype, activations)
        layer._copy_biases((gate_up_proj_bias, down_proj_bias), down_proj.device)
        for name, weight in zip(layer._weights, weights, strict=True):
            layer._hold(name, map(_formats.quantize_padded, weight.detach()), down_proj.device)
        layer._renew_weight(dtype or down_proj.dtype)
        return layer

    @classmethod
    def from_quantized(
        cls,
        gate_up_codes: Tensor,
        gate_up_scales: Tensor,
        down_codes: Tensor,
        down_scales: Tensor,
        gate_up_proj_bias: Tensor | None = None,
        down_proj_bias: Tensor | None = None,
        *,
        gate: str | _ops.Gate | _gates.Activation = "silu",
        has_gate: bool = True,
        dtype: torch.dtype | None = None,
        activations: Activations = "mxfp4",
    ) -> Self:
        """Take a checkpoint's unshuffled codes and scales, each with a leading axis of experts."""
        pairs = (gate_up_codes, gate_up_scales), (down_codes, down_scales)
        for name, (codes, scales) in zip(("gate_up", "down"), pairs, strict=True):
            _formats.require_dtype(f"{name}_codes", codes, _formats.CODE_DTYPES)
            _formats.require_dtype(f"{name}_scales", scales, _formats.SCALE_DTYPES)
            if scales.ndim != 3:
                shape = list(scales.shape)
                raise ValueError(f"{name}_scales has shape {shape}; it must be [experts, n, k/32]")
        (count, n, _), hidden = gate_up_scales.shape, down_scales.shape[1]
        options = {"gate": gate, "has_gate": has_gate, "activations": activations}
        layer = cls(count, hidden, n // (1 + has_gate), False, "meta", dtype, **options)  # type: ignore[arg-type]
        layer._copy_biases((gate_up_proj_bias, down_proj_bias), down_codes.device)
        for name, pair in zip(layer._weights, pairs, strict=True):
            layer._hold(name, layer._each_expert(name, name, *pair), down_codes.device)
        layer._renew_weight()
        return layer

    @classmethod
    def from_module(cls, experts: nn.Module, *, activations: Activations = "bf16") -> Self:
        """Quantise a transformers module of experts. The two share their biases and children."""
        layer = cls._in_place_of(experts, activations)
        for name, weight in plain_weights(experts).items():
            layer._hold(name, map(_formats.quantize_padded, weight), weight.device)
        layer._renew_weight()
        return layer

    def to_quantized(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return a copy of the first product's unshuffled codes and scales, then the second's."""
        up, down = (self._source(name)().to_quantized() for name in self._weights)
        return (*up, *down)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For tokens [t, hidden] and their choices [t, choices], the weighted sum of the experts.

        An index equal to `num_experts` is skipped. Any other that names no expert gives NaN.
        """
        up, down = self._source(self._weights[0])(), self._source("down_proj")()
        _require_tokens(hidden_states, top_k_index, top_k_weights, up)
        if "parametrizations" in self._modules:
            return _parametrized.experts(self, hidden_states, top_k_index, top_k_weights)
        x = autocast(hidden_states)
        if not self.has_post_expert_norm:
            return self._mixed(x, top_k_index, top_k_weights, up, down)
        # The norm comes before the sum, so each choice becomes a token of its own.
        rows = x[:, None].expand(-1, top_k_index.shape[1], -1).flatten(0, 1)
        index, last = top_k_index.reshape(-1, 1), len(up.b_shuffle) - 1
        outputs = self._mixed(rows, index, torch.ones_like(index, dtype=torch.float32), up, down)
        outputs = self.plain_class._apply_post_expert_norm(
            self._as_plain(), outputs, index.flatten().clamp(0, last)
        )
        factors = top_k_weights.float().where(top_k_index != last + 1, 0)
        return (outputs.unflatten(0, top_k_index.shape) * factors[..., None]).sum(1).to(x.dtype)

    def extra_repr(self) -> str:
        n, k, *_ = self._sizes["down_proj"]
        sizes = f"num_experts={self.num_experts}, hidden_size={n}, intermediate_size={k}"
        name = next((name for name, gate in _gates.NAMED.items() if gate == self.gate), None)
        gate = f", gate={name or self.gate!r}" if isinstance(self.gate, _ops.Gate) else ""
        return f"{sizes}, bias={self.has_bias}{gate}, activations={self.activations!r}"

    def _mixed(
        self, x: Tensor, index: Tensor, weights: Tensor, up: Stacked, down: Stacked
    ) -> Tensor:
        a, first_rotation = self._operand(x, up)
        gate, second_rotation = self.gate, down.rotation
        if not isinstance(gate, _ops.Gate) or not _takes_rotation(down):
            gate, second_rotation = functools.partial(self._activated, up, down, x.dtype), None
        first = self._projection(self._weights[0], up, first_rotation)
        second = self._projection("down_proj", down, second_rotation)
        if weights.dtype != torch.bfloat16:
            weights = weights.float()
        output = _ops.experts(a, index, weights, first, second, gate, self.activations)
        if output.shape[1] != down.n:
            output = output[:, : down.n].contiguous()
        return output if x.dtype == torch.bfloat16 else output.to(x.dtype)

    def _operand(self, x: Tensor, weight: Stacked, *, fuse: bool = True) -> tuple[Tensor, Any]:
        """Padded bfloat16 rows, and the rotation that is left for the kernel."""
        rotation = weight.rotation
        if rotation is not None and not (
            fuse and x.dtype == torch.bfloat16 and _takes_rotation(weight)
        ):
            x, rotation = rotate(x, rotation), None
        a = x if x.dtype == torch.bfloat16 else to_bfloat16(x, self.activations)
        return nn.functional.pad(a, (0, -weight.k % TILE_K)) if weight.k % TILE_K else a, rotation

    def _projection(self, name: str, weight: Stacked, rotation: Tensor | None) -> _ops.Projection:
        bias: Tensor | None = self._parameters[key_of(name, "bias")]
        if bias is not None:
            bias = weight.padded(bias if bias.dtype == torch.bfloat16 else bias.bfloat16(), 1)
        return _ops.Projection(weight.b_shuffle, weight.b_scale_sh, bias, rotation)

    def _activated(self, up: Stacked, down: Stacked, dtype: torch.dtype, rows: Tensor) -> Tensor:
        rows = up.unpadded(rows, 1)
        rows = self._gated(rows if isinstance(self.gate, _ops.Gate) else rows.to(dtype))
        if rows.ndim != 2 or rows.shape[1] != down.k:
            raise ValueError(f"gate gave the shape {list(rows.shape)}; it must be [rows, {down.k}]")
        return self._operand(rows, down, fuse=False)[0]

    def _lists_weights(self) -> bool:
        """peft looks for them without recursion too. A hook that offloads must not find them."""
        return not getattr(vars(self).get("_hf_hook"), "offload", False)

    def _gated(self, rows: Tensor) -> Tensor:
        if isinstance(self.gate, _ops.Gate):
            return plain.gated(rows, self.gate)
        return (self._plain_gate if self.gate is None else self.gate)(rows)

    def _plain_gate(self, rows: Tensor) -> Tensor:
        own = self._as_plain()
        return self.plain_class._apply_gate(own, rows) if self.has_gate else own.act_fn(rows)

    def _as_plain(self) -> Any:
        """Our very attributes under the plain class, whose methods may call each other."""
        if torch.compiler.is_dynamo_compiling():
            return self
        alias = self.plain_class.__new__(self.plain_class)
        object.__setattr__(alias, "__dict__", vars(self))
        return alias

    @classmethod
    def _like(
        cls, up: torch.Size, down: torch.Size, gate: Any, dtype: Any, activations: Activations
    ) -> Self:
        """A layer on the meta device for weights of these shapes."""
        if len(down) != 3 or [*up] not in ([down[0], x * down[2], down[1]] for x in (1, 2)):
            raise ValueError(
                f"gate_up_proj has shape {list(up)} and down_proj {list(down)}; they must be "
                "[experts, 2 * intermediate, hidden] and [experts, hidden, intermediate]"
            )
        options = {"gate": gate, "has_gate": up[1] != down[2], "activations": activations}
        return cls(down[0], down[1], down[2], False, "meta", dtype, **options)

    @classmethod
    def _in_place_of(cls, experts: Any, activations: Activations) -> Self:
        """A layer on the meta device with all that a transformers module has, but its weights."""
        up, down = plain_weights(experts).values()
        gate = _gates.recognised(experts._apply_gate, down.shape[2]) if _may_fuse(experts) else None
        layer = cls._like(up.shape, down.shape, gate or torch.relu, down.dtype, activations)
        layer.gate, layer.plain_class = gate, type(experts)
        vars(layer).update({k: v for k, v in vars(experts).items() if k not in _OF_EVERY_MODULE})
        own = {key: x for key, x in experts._parameters.items() if key not in layer._weights}
        layer._parameters.update(own)
        layer._buffers.update(experts._buffers)
        layer._modules.update(experts._modules)
        layer._non_persistent_buffers_set |= experts._non_persistent_buffers_set
        count, hidden, inner = down.shape
        layer._resize(count, hidden, inner, "meta")
        return layer.train(experts.training)

    def _resize(self, count: int, hidden: int, inner: int, device: Any) -> None:
        """Hold zeros. The kernels' gate wants the first product padded as the second's input is."""
        self.num_experts, self._sizes = count, {}
        n, padded_inner = inner * (1 + self.has_gate), inner + -inner % TILE_K
        gate = self.gate if isinstance(self.gate, _ops.Gate) else None
        up = n, hidden, 2 * padded_inner if gate else n, 2 if gate and not gate.interleaved else 1
        layouts = up, (hidden, inner, hidden, 1)
        for name, (n, k, rows, parts) in zip(self._weights, layouts, strict=True):
            self._sizes[name] = n, k, parts, self.is_transposed
            rows, columns = _formats.padded_sizes(rows, k)
            shapes = (rows, columns // 2), _formats.shuffled_scales_shape(rows, columns)
            for part, shape in zip(("b_shuffle", "b_scale_sh"), shapes, strict=True):
                zeros = torch.zeros((count, *shape), dtype=torch.uint8, device=device)
                self._buffers[key_of(name, part)] = zeros
        self._renew_weight()

    def _hold(self, name: str, experts: Iterable[Quantized], device: torch.device) -> None:
        packed = self._source(name)().holding(experts, device)
        for part in ("b_shuffle", "b_scale_sh"):
            self._buffers[key_of(name, part)] = getattr(packed, part)

    def _copy_biases(self, biases: Iterable[Tensor | None], device: torch.device) -> None:
        for name, bias in zip(self._weights, biases, strict=True):
            if bias is not None:
                key, shape = key_of(name, "bias"), [self.num_experts, self._sizes[name][0]]
                _formats.require_dtype(key, bias, (*_formats.VALUE_DTYPES, torch.float64))
                if list(bias.shape) != shape:
                    raise ValueError(f"{key} has shape {list(bias.shape)}; it must be {shape}")
                setattr(self, key, bias.detach().to(device, self._dtype, copy=True))
                self.has_bias = True

    def _each_expert(
        self, name: str, key: str, codes: Tensor, scales: Tensor
    ) -> Iterable[Quantized]:
        own, codes = self._source(name)(), _formats.matching_codes(codes, scales)
        if list(scales.shape) != (shape := [len(own.b_shuffle), own.n, -(-own.k // BLOCK)]):
            raise ValueError(f"the scales of {key} are {list(scales.shape)}; they must be {shape}")
        return zip(codes, scales.view(torch.uint8), strict=True)

    def _shuffled(self, weight: str, key: str, codes: Tensor, scales: Tensor) -> Stacked:
        experts = self._each_expert(weight, key, codes, scales)
        return self._source(weight)().holding(experts, codes.device)

    def _source(self, weight: str) -> Callable[[], Stacked]:
        return functools.partial(_stacked, weight, self._sizes, self._buffers, self._modules)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._renew_weight()


def is_plain_experts(module: nn.Module) -> bool:
    """Whether the module has the flags and weights of transformers' interface for experts."""
    has_flags = {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()
    if not has_flags or isinstance(module, MXFP4Experts):
        return False
    weights = map(module._parameters.get, _GATED if module.has_gate else _UNGATED)
    return all(weight is not None and weight.ndim == 3 for weight in weights)


def plain_weights(experts: Any) -> dict[str, Tensor]:
    """The two weights of a transformers module by their names, each as [experts, n, k]."""
    if not isinstance(experts, nn.Module) or not is_plain_experts(experts):
        kind = type(experts).__name__
        raise TypeError(f"experts is a {kind}; it must use transformers' interface for experts")
    weights = {}
    for name in _GATED if experts.has_gate else _UNGATED:
        _formats.require_dtype(name, weight := getattr(experts, name), _formats.VALUE_DTYPES)
        weights[name] = weight.detach().mT if experts.is_transposed else weight.detach()
    return weights


def _may_fuse(experts: Any) -> bool:
    """An activation that has tensors of its own may change with them."""
    names = {*experts.state_dict(), *dict(experts.named_buffers())}
    return experts.has_gate and names <= {*_GATED, *(key_of(name, "bias") for name in _GATED)}


def _stacked(
    name: str, sizes: Mapping[str, Any], buffers: Mapping[str, Any], modules: Mapping[str, Any]
) -> Stacked:
    n, k, *layout = sizes[name]
    rotation = modules.get(f"{name}_input_rotation")
    matrix = None if rotation is None else rotation._buffers["matrix"]
    return Stacked(
        n, k, buffers[f"{name}_b_shuffle"], buffers[f"{name}_b_scale_sh"], matrix, *layout
    )


def _takes_rotation(weight: Stacked) -> bool:
    """Whether the kernel can rotate the padded input, and mix none of the padding into it."""
    return weight.rotation is None or not -weight.k % TILE_K % len(weight.rotation)


def _require_tokens(hidden: Tensor, index: Tensor, weights: Tensor, up: Stacked) -> None:
    _formats.require_dtype("hidden_states", hidden, _formats.VALUE_DTYPES)
    _formats.require_dtype("top_k_index", index, (torch.int64, torch.int32))
    _formats.require_dtype("top_k_weights", weights, _formats.VALUE_DTYPES)
    if hidden.ndim != 2 or hidden.shape[1] != up.k:
        shape = list(hidden.shape)
        raise ValueError(f"hidden_states has shape {shape}; it must be [tokens, {up.k}]")
    if hidden.device != up.b_shuffle.device:
        raise ValueError(
            f"hidden_states is on {hidden.device}; the layer is on {up.b_shuffle.device}"
        )
    if index.ndim != 2 or index.shape[0] != hidden.shape[0] or weights.shape != index.shape:
        raise ValueError(
            f"top_k_index has shape {list(index.shape)} and top_k_weights {list(weights.shape)}; "
            f"both must be [{hidden.shape[0]}, choices]"
        )
