"""MXFP4 values and the two shuffled weight layouts, in plain torch on any device.

Nothing here copies from the host or waits for the device. The two layouts can have the same shapes,
so each result is marked with AITER's attribute `is_shuffled`, and a mark is checked if it is there.
"""

from collections.abc import Iterator
from typing import Literal, get_args

import torch
from torch import Tensor

Activations = Literal["mxfp4", "bf16"]  # A is rounded to MXFP4 (W4A4), or left as it is (W4A16)

BLOCK = 32  # values that share one scale
NAN_SCALE = 255
TILE_N, TILE_K = 16, 64  # the shuffled layouts need n and k to be multiples of these
CODE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
VALUE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
ACTIVATIONS: tuple[Activations, ...] = get_args(Activations)

_FP32_INFINITY = 0x7F800000
# Temporaries take up to 20 bytes for each value, so a large tensor is worked through in chunks.
_MOST_CHUNKS, _SMALLEST_CHUNK = 64, 1 << 17


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise x [..., k] to uint8 codes [..., k/2] and uint8 scales [..., k/32], unshuffled.

    A block that holds NaN, Inf or a magnitude from 1.75 * 2^127 up gets the NaN scale and
    zero codes.
    """
    require_dtype("x", x, VALUE_DTYPES)
    if x.ndim == 0 or x.shape[-1] % BLOCK:
        raise ValueError(f"x has shape {list(x.shape)}; its last size must be a multiple of 32")
    return quantize_padded(x)


def quantize_padded(x: Tensor) -> tuple[Tensor, Tensor]:
    """`quantize`, unchecked, with zeros to fill the last block of each row."""
    x = x.detach()
    if _is_one_chunk(x):
        codes, scales = _quantize(x)
    else:
        leading, blocks = x.shape[:-1], -(-x.shape[-1] // BLOCK)
        codes = x.new_empty((*leading, blocks * BLOCK // 2), dtype=torch.uint8)
        scales = x.new_empty((*leading, blocks), dtype=torch.uint8)
        for values, its_codes, its_scales in _chunks(x, codes, scales):
            its_codes[:], its_scales[:] = _quantize(values)
    return mark(codes, shuffled=False), mark(scales, shuffled=False)


def scale_bytes(largest: Tensor) -> Tensor:
    """The scale, as int32, of a block whose largest magnitude has these float32 bits."""
    exponent = (largest.clamp(max=_FP32_INFINITY) + 0x200000) >> 23  # rounds up from 1.75 * 2^e
    return (exponent - 2).clamp_(min=0).masked_fill_(exponent == 255, NAN_SCALE)


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    if missing := -x.shape[-1] % BLOCK:
        x = torch.nn.functional.pad(x, (0, missing))
    blocks = x.unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))
    magnitude = blocks.float().abs()

    scales = scale_bytes(magnitude.view(torch.int32).amax(-1, keepdim=True))
    is_nan = scales == NAN_SCALE
    magnitude *= ((254 - scales) << 23).view(torch.float32)

    # The grid's step is 1/2 up to 2, 1 up to 4, then 2. Each range starts on an even code, so
    # rounding half to even within it gives the even code, and the least of the three applies.
    index = (magnitude * 2).round_().clamp_(max=7)
    index.clamp_(max=magnitude.round().add_(2))
    index.clamp_(max=magnitude.mul_(0.5).round_().add_(4))
    nibbles = index.add_(blocks.signbit(), alpha=8).masked_fill_(is_nan, 0).to(torch.uint8)
    codes = nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)
    return codes.flatten(-2).contiguous(), scales.squeeze(-1).to(torch.uint8).contiguous()


def dequantize(codes: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Return the values [..., k] of unshuffled codes [..., k/2] and scales [..., k/32].

    The codes may also be [..., k/32, 16]. bfloat16 holds all that `quantize` can produce exactly;
    float64 holds any input exactly.
    """
    codes = matching_codes(codes, scales)
    if dtype not in (*VALUE_DTYPES, torch.float64):
        raise TypeError(f"dtype is {dtype}; it must be bfloat16, float16, float32 or float64")
    if _is_one_chunk(codes):
        return _dequantize(codes, scales, dtype)
    values = codes.new_empty((*scales.shape[:-1], scales.shape[-1] * BLOCK), dtype=dtype)
    for its_values, its_codes, its_scales in _chunks(values, codes, scales):
        its_values[:] = _dequantize(its_codes, its_scales, dtype)
    return values


def _dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    packed = codes.to(torch.int16)
    nibbles = torch.stack((packed, packed >> 4), dim=-1)
    # With its sign at bit 15 and the rest at bits 11:9, a code is its value / 2^14 in float16.
    halves = (((nibbles & 8) << 12) | ((nibbles & 7) << 9)).view(torch.float16) * 2**14
    values = halves.reshape(*scales.shape, BLOCK).to(torch.promote_types(dtype, torch.float32))

    exponent = scales.view(torch.uint8).to(torch.int32).unsqueeze(-1)
    factors = (exponent << 23).clamp_(min=1 << 22).view(torch.float32)  # 2^-127 is subnormal
    values *= factors.masked_fill_(exponent == NAN_SCALE, torch.nan)
    return values.flatten(-2).to(dtype)


def chunk_size(values: Tensor) -> int:
    """How many of these to quantise at a time."""
    return max(values.numel() // _MOST_CHUNKS, _SMALLEST_CHUNK)


def _is_one_chunk(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or x.is_meta or x.numel() <= _SMALLEST_CHUNK


def _chunks(
    values: Tensor, codes: Tensor, scales: Tensor, size: int = 0
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Matching views of the three, with about `size` values each, whatever their strides."""
    size = size or chunk_size(values)
    if values.ndim == 1:
        blocks = size // BLOCK
        splits = (
            values.split(blocks * BLOCK),
            codes.split(blocks * BLOCK // 2),
            scales.split(blocks),
        )
        yield from zip(*splits, strict=True)
    elif rows := size // values[0].numel():
        yield from zip(values.split(rows), codes.split(rows), scales.split(rows), strict=True)
    else:
        for row, its_codes, its_scales in zip(values, codes, scales, strict=True):
            yield from _chunks(row, its_codes, its_scales, size)


def shuffle_weight(codes: Tensor) -> Tensor:
    """Reorder codes [n, k/2] into tiles of 16 rows by 16 bytes, keeping shape and dtype."""
    _require_weight_shape("codes", codes, CODE_DTYPES, values_per_item=2)
    require_layout("codes", codes, shuffled=False)
    n, row_bytes = codes.shape
    tiles = codes.view(torch.uint8).reshape(n // 16, 16, row_bytes // 16, 16)
    return mark(tiles.transpose(1, 2).reshape(n, row_bytes).view(codes.dtype), shuffled=True)


def unshuffle_weight(b_shuffle: Tensor) -> Tensor:
    """Undo `shuffle_weight`, giving uint8 codes [n, k/2]."""
    _require_weight_shape("b_shuffle", b_shuffle, CODE_DTYPES, values_per_item=2)
    require_layout("b_shuffle", b_shuffle, shuffled=True)
    n, row_bytes = b_shuffle.shape
    tiles = b_shuffle.view(torch.uint8).reshape(n // 16, row_bytes // 16, 16, 16)
    return mark(tiles.transpose(1, 2).reshape(n, row_bytes), shuffled=False)


def shuffle_scales(scales: Tensor) -> Tensor:
    """Reorder scales [n, k/32] into tiles of 32 rows by 8 blocks, keeping the dtype.

    Rows are padded to a multiple of 256 and columns to a multiple of 8, with the NaN scale.
    """
    _require_weight_shape("scales", scales, SCALE_DTYPES, values_per_item=BLOCK)
    require_layout("scales", scales, shuffled=False)
    n, blocks = scales.shape
    rows, columns = shuffled_scales_shape(n, blocks * BLOCK)
    padded = torch.full((rows, columns), NAN_SCALE, dtype=torch.uint8, device=scales.device)
    padded[:n, :blocks] = scales.view(torch.uint8)
    tiles = padded.view(rows // 32, 2, 16, columns // 8, 2, 4)
    tiles = tiles.permute(0, 3, 5, 2, 4, 1)
    return mark(tiles.reshape(rows, columns).view(scales.dtype), shuffled=True)


def unshuffle_scales(b_scale_sh: Tensor, n: int, k: int) -> Tensor:
    """Undo `shuffle_scales` for an [n, k] weight, giving uint8 without the padding."""
    require_sizes(n, k)
    require_shuffled_scales(b_scale_sh, n, k)
    require_layout("b_scale_sh", b_scale_sh, shuffled=True)
    return mark(in_plain_order(b_scale_sh.view(torch.uint8), n, k), shuffled=False)


def in_plain_order(shuffled: Tensor, n: int, k: int) -> Tensor:
    """`unshuffle_scales`, unchecked and for any dtype."""
    rows, columns = shuffled.shape
    tiles = shuffled.reshape(rows // 32, columns // 8, 4, 16, 2, 2)
    return tiles.permute(0, 5, 3, 1, 4, 2).reshape(rows, columns)[:n, : k // BLOCK].contiguous()


def shuffled_scales_shape(n: int, k: int) -> tuple[int, int]:
    """Return the padded shape of an [n, k] weight's shuffled scales."""
    return (n + 255) // 256 * 256, (k + 255) // 256 * 8


def padded_sizes(n: int, k: int) -> tuple[int, int]:
    """Return the smallest sizes from n and k up that the shuffled layouts allow."""
    return n + -n % TILE_N, k + -k % TILE_K


def pack_weights(w: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise and shuffle a weight [n, k] into the uint8 pair that `gemm` takes."""
    _require_weight_shape("w", w, VALUE_DTYPES, values_per_item=1)
    codes, scales = quantize(w)
    return shuffle_weight(codes), shuffle_scales(scales)


def mark(tensor: Tensor, *, shuffled: bool) -> Tensor:
    """Record the layout on the tensor. Copies and views of it have no mark."""
    if not torch.compiler.is_compiling():
        tensor.is_shuffled = shuffled  # type: ignore[attr-defined]
    return tensor


def require_layout(name: str, tensor: Tensor, *, shuffled: bool) -> None:
    """Raise ValueError if the tensor is marked as being in the other layout."""
    if getattr(tensor, "is_shuffled", shuffled) != shuffled:
        wanted = (
            "shuffled, as from `pack_weights`" if shuffled else "unshuffled, as from `quantize`"
        )
        raise ValueError(f"{name} is {'un' * shuffled}shuffled; it must be {wanted}")


def require_dtype(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    """Raise TypeError unless the argument is a tensor of one of these dtypes."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    if tensor.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {allowed}")


def require_sizes(n: int, k: int) -> None:
    """Raise ValueError unless a weight [n, k] can be shuffled and multiplied."""
    if n <= 0 or k <= 0 or padded_sizes(n, k) != (n, k):
        raise ValueError(
            f"the weight's n x k is {n} x {k}; it must have n a positive multiple of {TILE_N} "
            f"and k a positive multiple of {TILE_K}"
        )


def require_options(activations: object, exact: object = True) -> None:
    """Raise unless `gemm` knows these values of its two options."""
    if not isinstance(exact, bool):
        raise TypeError(f"exact is {exact!r}; it must be True or False")
    if activations not in ACTIVATIONS:
        raise ValueError(f'activations is {activations!r}; it must be "mxfp4" or "bf16"')


def require_shuffled_scales(b_scale_sh: Tensor, n: int, k: int) -> None:
    """Raise unless this has the dtype and shape of an [n, k] weight's shuffled scales."""
    require_dtype("b_scale_sh", b_scale_sh, SCALE_DTYPES)
    if b_scale_sh.shape != (shape := shuffled_scales_shape(n, k)):
        raise ValueError(
            f"b_scale_sh has shape {list(b_scale_sh.shape)}; it must be {list(shape)}, "
            f"as `shuffle_scales` gives for a weight of {n} x {k}"
        )


def matching_codes(codes: Tensor, scales: Tensor) -> Tensor:
    """Return the codes as uint8 [..., k/2], or raise unless they belong with the scales."""
    require_dtype("codes", codes, CODE_DTYPES)
    require_dtype("scales", scales, SCALE_DTYPES)
    require_layout("codes", codes, shuffled=False)
    require_layout("scales", scales, shuffled=False)
    codes = codes.view(torch.uint8)
    if scales.ndim and codes.shape == (*scales.shape, BLOCK // 2):
        codes = codes.flatten(-2)
    if scales.ndim == 0 or codes.shape != (*scales.shape[:-1], scales.shape[-1] * BLOCK // 2):
        raise ValueError(
            f"codes has shape {list(codes.shape)} and scales {list(scales.shape)}; "
            "they must be [..., k/2] or [..., k/32, 16], and [..., k/32], both unshuffled"
        )
    if scales.device != codes.device:
        raise ValueError(f"scales is on {scales.device}; it must be on {codes.device}, as codes is")
    return codes


def _require_weight_shape(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], values_per_item: int
) -> None:
    require_dtype(name, tensor, dtypes)
    sizes = (tensor.shape[0], tensor.shape[1] * values_per_item) if tensor.ndim == 2 else None
    if sizes is None or padded_sizes(*sizes) != sizes:
        columns = "k" if values_per_item == 1 else f"k/{values_per_item}"
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; it must be [n, {columns}] "
            f"with n a multiple of {TILE_N} and k a multiple of {TILE_K}"
        )
