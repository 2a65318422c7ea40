"""The operators' argument checks. They read no values, and leave m alone: it may be symbolic."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mxfp4_mm import _formats
from mxfp4_mm._backends.call import LONGEST, MOST_EXPERTS, Call, Rotation

BFLOAT16 = (torch.bfloat16,)


def require_tensors(required: dict[str, object], optional: dict[str, object]) -> None:
    """Name what torch's dispatcher would refuse in the words of its schema, or not notice."""
    for name, x in (required | optional).items():
        if isinstance(x, Tensor):
            if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
                raise NotImplementedError(f"{name} has a tangent; only reverse mode is supported")
        # A Proxy stands for a tensor while torch.fx traces.
        elif not isinstance(x, torch.fx.Proxy) and (x is not None or name in required):
            raise TypeError(f"{name} is a {type(x).__name__}; it must be a torch.Tensor")


def require_shuffled(b_shuffle: object, b_scale_sh: object) -> None:
    """The two layouts often have one shape, so this goes by the mark that AITER uses too."""
    if getattr(b_shuffle, "is_shuffled", True) is False:
        raise ValueError("b_shuffle is not shuffled; it must be what `pack_weights` gives")
    if getattr(b_scale_sh, "is_shuffled", True) is False:
        raise ValueError("b_scale_sh is not shuffled; it must be what `pack_weights` gives")


def require_beside(
    a: Tensor,
    name: str,
    x: Tensor,
    shape: Sequence[int],
    dtypes: tuple[torch.dtype, ...] = BFLOAT16,
) -> None:
    _formats.require_dtype(name, x, dtypes)
    if x.shape != tuple(shape):
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be {list(shape)}")
    if x.device != a.device:
        raise ValueError(f"{name} is on {x.device}; it must be on {a.device}, as the input is")


def require_rows(name: str, a: Tensor, axes: str = "...") -> None:
    _formats.require_dtype(name, a, BFLOAT16)
    if a.ndim == 0 or (axes != "..." and a.ndim != 2):
        raise ValueError(f"{name} has shape {list(a.shape)}; it must be [{axes}, k]")


def product(
    a: Tensor,
    k: int,
    b_shuffle: Tensor,
    b_scale_sh: Tensor,
    bias: Tensor | None,
    rotation: Tensor | None,
    *,
    grouped: bool = False,
    prefix: str = "",
) -> Call:
    """Checks the weights of a product with rows of k values on a's device. The call's m is 0."""
    _formats.require_dtype(f"{prefix}b_shuffle", b_shuffle, _formats.CODE_DTYPES)
    if b_shuffle.ndim != 2 + grouped:
        wanted = "[experts, n, k/2]" if grouped else "[n, k/2]"
        raise ValueError(
            f"{prefix}b_shuffle has shape {list(b_shuffle.shape)}; it must be {wanted}"
        )
    *experts, n, _ = b_shuffle.shape
    for size, value, unit in ("k", k, _formats.TILE_K), ("n", n, _formats.TILE_N):
        if value % unit or not 0 < value < LONGEST:
            rule = f"a multiple of {unit}, above 0 and below 2^23"
            raise ValueError(f"{prefix}{size} is {value}; {size} must be {rule}")
    if grouped and not 0 < experts[0] <= MOST_EXPERTS:
        raise ValueError(f"{prefix}b_shuffle has {experts[0]} experts; 1 to {MOST_EXPERTS} can run")
    scales_shape = *experts, *_formats.shuffled_scales_shape(n, k)
    require_beside(a, f"{prefix}b_shuffle", b_shuffle, (*experts, n, k // 2), _formats.CODE_DTYPES)
    require_beside(a, f"{prefix}b_scale_sh", b_scale_sh, scales_shape, _formats.SCALE_DTYPES)
    if bias is not None:
        require_beside(a, f"{prefix}bias", bias, (*experts, n))
    turned = None if rotation is None else _rotation(a, k, f"{prefix}rotation", rotation)
    return Call(0, n, k, bias=bias is not None, rotation=turned, experts=sum(experts))


def _rotation(a: Tensor, k: int, name: str, rotation: Tensor) -> Rotation:
    width = rotation.shape[0] if rotation.ndim == 2 else 0
    if not width or rotation.shape[1] != width or k % width:
        raise ValueError(
            f"{name} has shape {list(rotation.shape)}; "
            f"it must be square, with a size that divides k = {k}"
        )
    require_beside(a, name, rotation, (width, width), (torch.bfloat16, torch.float32))
    return Rotation(width, rotation.dtype)
