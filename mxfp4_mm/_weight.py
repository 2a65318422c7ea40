"""A packed weight, and the parameter through which the rest of torch sees it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from mxfp4_mm import _formats
from mxfp4_mm._formats import BLOCK, TILE_N
from mxfp4_mm._rotation import rotate

# glibc is slow to reuse a freed tensor's memory, and may hold dozens of a chunk's temporaries.
_HOST_CHUNK_DIVISOR = 4
_NOT_HELD = (
    "the weight of an MXFP4 layer is read-only for values that MXFP4 cannot hold exactly; call "
    "`model.dequantize()` first, or make a new layer"
)
_READ_THE_STORAGE = (Tensor.tolist, Tensor.__deepcopy__, Tensor.__format__, Tensor.__repr__)
_SHARE_THE_STORAGE = (Tensor.numpy, Tensor.__array__)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SET_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


class Packed(NamedTuple):
    """A weight [n, k] in the kernels' layouts, padded, and the rotation that it expects."""

    n: int
    k: int
    b_shuffle: Tensor
    b_scale_sh: Tensor
    rotation: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.n, self.k

    @classmethod
    def from_quantized(cls, codes: Tensor, scales: Tensor, k: int) -> Self:
        n, blocks = scales.shape
        padded_n, padded_k = _formats.padded_sizes(n, k)
        scales = scales.view(torch.uint8)
        if (padded_n, padded_k) != (n, blocks * BLOCK):
            more_blocks = padded_k // BLOCK - blocks
            codes = nn.functional.pad(codes, (0, more_blocks * BLOCK // 2, 0, padded_n - n))
            scales = nn.functional.pad(scales, (0, more_blocks, 0, padded_n - n))
        return cls(n, k, _formats.shuffle_weight(codes), _formats.shuffle_scales(scales))

    @classmethod
    def from_values(
        cls, values: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> Self:
        """Quantise a weight [n, k], as it would be on that device and in that dtype.

        Chunks go straight to their place: a whole unshuffled copy would leave a hole in the heap.
        """
        (n, k), device = values.shape, device or values.device
        padded_n, padded_k = _formats.padded_sizes(n, k)
        b_shuffle = torch.empty(padded_n, padded_k // 2, dtype=torch.uint8, device=device)
        scales = b_shuffle.new_empty(padded_n, padded_k // BLOCK)
        size = _formats.chunk_size(values) // (_HOST_CHUNK_DIVISOR if b_shuffle.is_cpu else 1)
        rows = max(size // (k * TILE_N), 1) * TILE_N
        splits = values.detach().split(rows), b_shuffle.split(rows), scales.split(rows)
        for chunk, its_codes, its_scales in zip(*splits, strict=True):
            padding = 0, padded_k - k, 0, -len(chunk) % TILE_N
            codes, its_scales[:] = _formats.quantize(
                nn.functional.pad(chunk.to(device, dtype), padding)
            )
            its_codes[:] = _formats.shuffle_weight(codes)
        return cls(n, k, b_shuffle, _formats.shuffle_scales(scales))

    def to_quantized(self) -> tuple[Tensor, Tensor]:
        blocks, sizes = -(-self.k // BLOCK), _formats.padded_sizes(self.n, self.k)
        codes = _formats.unshuffle_weight(self.b_shuffle)[: self.n, : blocks * BLOCK // 2]
        scales = _formats.unshuffle_scales(self.b_scale_sh, *sizes)[: self.n, :blocks]
        codes, scales = (x.clone(memory_format=torch.contiguous_format) for x in (codes, scales))
        return _formats.mark(codes, shuffled=False), _formats.mark(scales, shuffled=False)

    def decode(self, dtype: torch.dtype) -> Tensor:
        """The weight that an `nn.Linear` would need for the same result: the rotation is in it."""
        if self.rotation is None:
            return _formats.dequantize(*self.to_quantized(), dtype=dtype)[:, : self.k].contiguous()
        values = _formats.dequantize(*self.to_quantized(), dtype=torch.float32)[:, : self.k]
        return rotate(values, self.rotation.T).to(dtype)

    def store(self, values: Tensor) -> None:
        """Hold these values from now on, or raise if they would have to be rounded."""
        if values.is_meta or _are_same(self.decode(values.dtype), values):
            return
        rotated = values if self.rotation is None else rotate(values.float(), self.rotation)
        new = self.from_values(rotated)
        if not _are_same(new._replace(rotation=self.rotation).decode(values.dtype), values):
            raise RuntimeError(_NOT_HELD)
        self.b_shuffle.copy_(new.b_shuffle)
        self.b_scale_sh.copy_(new.b_scale_sh)

    def has_empty_padding(self) -> bool:
        whole_k = self.k + -self.k % BLOCK
        if self.b_shuffle.shape == (self.n, whole_k // 2):
            return True
        codes = _formats.unshuffle_weight(self.b_shuffle)
        return not (codes[self.n :].any() or codes[:, whole_k // 2 :].any())


class DecodedWeight(Tensor):
    """A frozen parameter, or a view of one, whose values are decoded for each use.

    Most parents want only the dtype, as T5 does in every step. A write goes back to the packed
    tensors. These are the layer's buffers, so the parameter itself takes no memory.
    """

    packed: Callable[[], Packed]
    bias: Tensor | None = None
    _is_param = True  # makes it an instance of nn.Parameter
    _is_hf_initialized = True  # or transformers would fill it with random values after loading

    def __new__(cls, like: Tensor, requires_grad: bool = False) -> Self:
        """Take the shape, dtype and device. accelerate calls this as it moves a parameter."""
        return cls._wrap(None, like, like.device)

    @classmethod
    def of(
        cls, packed: Callable[[], Packed], dtype: torch.dtype, bias: Tensor | None = None
    ) -> Self:
        now = packed()
        weight = cls._make_wrapper_subclass(
            cls, now.shape, dtype=dtype, device=now.b_shuffle.device
        )
        weight.packed, weight.bias = packed, bias
        return weight

    @classmethod
    def _wrap(cls, packed: Any, like: Tensor, device: torch.device) -> Self:
        geometry = like.shape, like.stride(), like.storage_offset()
        weight = cls._make_wrapper_subclass(cls, *geometry, dtype=like.dtype, device=device)
        weight.packed = packed
        return weight

    def element_size(self) -> int:
        """Counts of a model's memory find the packed tensors among its buffers."""
        return 0

    def _whole(self) -> Tensor:
        if self.packed is None:
            raise RuntimeError("this weight was moved without its layer; read `layer.weight` anew")
        return self.packed().decode(self.dtype)

    def _part_of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _decode(self) -> Tensor:
        return self._part_of(self._whole())

    def assign(self, values: Tensor) -> None:
        """Stand for other values from now on, in their dtype."""
        if values.shape != self.shape or values.device != self.device:
            raise RuntimeError(_NOT_HELD)
        _formats.require_dtype("the new weight", values, _formats.VALUE_DTYPES)
        whole = self.packed().decode(values.dtype)
        self._part_of(whole).copy_(values.detach())
        if not _are_same(whole, self._whole().to(values.dtype)):  # or it is a mere cast
            self.packed().store(whole)
        with torch._C.DisableTorchFunctionSubclass():
            _SET_DATA(self, self._wrap(self.packed, self._part_of(whole), self.device))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Seeing this method, torch's transformer layers call their children, not a fused op."""
        if args and isinstance(weight := args[0], cls):
            if func == _SET_DATA:
                return weight.assign(args[1])
            if func in _SET_REQUIRES_GRAD:
                return weight if func is Tensor.requires_grad_ else None
            if func in _READ_THE_STORAGE:
                args = weight._decode(), *args[1:]
            if func in _SHARE_THE_STORAGE:
                array = func(weight._decode(), *args[1:], **(kwargs or {}))
                array.flags.writeable = False
                return array
        # Functions want the bias in the weight's dtype, and `from_linear` makes it bfloat16.
        for weight in tree_leaves((args, kwargs)):
            if isinstance(weight, cls) and weight.bias is not None:
                args, kwargs = tree_map_only(Tensor, weight._cast_if_bias, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view and isinstance(args[0], cls):
            # In inference mode, `reshape`, `to` and others that may copy arrive undecomposed.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            with torch.inference_mode(args[0].is_inference()):  # a view is of its base's kind
                return args[0]._view(func, args[1:], kwargs)
        parameters = func._schema.arguments
        given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
        outputs = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        written = {id(w): (w, w._whole()) for w in tree_leaves(outputs) if isinstance(w, cls)}
        if written and torch.Tag.inplace_view in func.tags:
            raise RuntimeError(_NOT_HELD)

        def values(weight: DecodedWeight) -> Tensor:
            is_written = id(weight) in written
            return weight._part_of(written[id(weight)][1]) if is_written else weight._decode()

        args, kwargs = tree_map_only(cls, values, (args, kwargs))
        result = func(*args, **kwargs)
        for weight, whole in written.values():
            weight.packed().store(whole)
        return outputs[0] if written and isinstance(result, Tensor) else result

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A view is as lazy as the weight, so that a write through it is seen."""
        if func is torch.ops.aten.detach.default:
            return self._wrap(self.packed, self, self.device)
        shape = self.packed().shape
        with torch.utils._python_dispatch._disable_current_modes():
            stand_in = self._part_of(torch.empty(shape, dtype=self.dtype, device="meta"))
            views = func(stand_in, *args, **kwargs)
        if any(view.dtype != self.dtype for view in tree_leaves(views)):
            return func(self._decode(), *args, **kwargs)
        return tree_map_only(Tensor, lambda view: self._wrap(self.packed, view, self.device), views)

    def _cast_if_bias(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor is self.bias else tensor

    # torch.compile and torch.export take a parameter apart into plain tensors.
    b_shuffle = property(lambda self: self.packed().b_shuffle)
    b_scale_sh = property(lambda self: self.packed().b_scale_sh)
    rotation = property(lambda self: self.packed().rotation)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        fields = (packed := self.packed())._asdict()
        names = [name for name, x in fields.items() if isinstance(x, Tensor)]
        sizes = tuple((name, x) for name, x in fields.items() if name not in names)
        return names, (type(packed), sizes, self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], settings: tuple[Any, ...], shape: Any, strides: Any
    ) -> "DecodedWeight":
        return _rebuild(tensors, settings, shape, strides)

    def __reduce_ex__(self, protocol: Any) -> Any:
        names, settings = self.__tensor_flatten__()
        tensors = {name: getattr(self, name) for name in names}
        return _rebuild, (tensors, settings, tuple(self.shape), self.stride())


def _rebuild(
    tensors: dict[str, Tensor], settings: tuple[Any, ...], shape: Any, strides: Any
) -> DecodedWeight:
    kind, sizes, dtype, offset = settings
    packed = kind(**dict(sizes), **tensors)
    weight = DecodedWeight._make_wrapper_subclass(
        DecodedWeight, shape, strides, offset, dtype=dtype, device=packed.b_shuffle.device
    )
    weight.packed = lambda: packed
    return weight


torch.serialization.add_safe_globals([_rebuild, Packed])


class TracedWeight(Tensor):
    """The decoded weight while compiling: a subclass only to keep parents off their fused ops."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _are_same(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
