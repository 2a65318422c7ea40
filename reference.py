"""The problem's inputs, its right answer and its check, in plain torch on any device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from mxfp4_mm._exact import exact_gemm
from mxfp4_mm._formats import quantize, require_sizes, shuffle_scales, shuffle_weight

if TYPE_CHECKING:  # once installed, task.py is not a top-level module
    from task import input_t, output_t

RTOL = ATOL = 1e-2
_MISMATCHES_SHOWN = 5


def generate_input(
    m: int, n: int, k: int, seed: int, *, device: torch.device | str | None = None
) -> input_t:
    """Return (A, B, B_q, B_shuffle, B_scale_sh), by default on the GPU if there is one.

    The padding of B_scale_sh holds 255, the NaN scale, so a kernel that uses it fails.
    """
    if m < 0:
        raise ValueError(f"m is {m}; it must be at least 0")
    require_sizes(n, k)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)
    a = torch.randn((m, k), dtype=torch.bfloat16, device=device, generator=generator)
    b = torch.randn((n, k), dtype=torch.bfloat16, device=device, generator=generator)
    codes, scales = quantize(b)
    b_q = codes.view(torch.float4_e2m1fn_x2)
    return a, b, b_q, shuffle_weight(b_q), shuffle_scales(scales.view(torch.float8_e8m0fnu))


def ref_kernel(data: input_t) -> output_t:
    """Return the product of quantised A and the shuffled weights, rounded once to bfloat16."""
    a, _, _, b_shuffle, b_scale_sh = data
    return exact_gemm(a, b_shuffle, b_scale_sh)


def check_implementation(data: input_t, output: object) -> tuple[bool, str]:
    """Return (True, "") if output is within RTOL and ATOL of the reference, else (False, why)."""
    if not isinstance(output, torch.Tensor):
        return False, f"the output is a {type(output).__name__}; it must be a torch.Tensor"
    expected = ref_kernel(data)
    for attribute in ("shape", "dtype", "device"):
        found, wanted = getattr(output, attribute), getattr(expected, attribute)
        if found != wanted:
            return False, f"the output's {attribute} is {found}; it must be {wanted}"
    output, expected = output.detach().float(), expected.float()
    wrong = ~torch.isclose(output, expected, rtol=RTOL, atol=ATOL, equal_nan=True)
    if not wrong.any():
        return True, ""
    return False, _describe_mismatch(output, expected, wrong)


def _describe_mismatch(output: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor) -> str:
    rows, columns = wrong.nonzero(as_tuple=True)
    largest_error = (output - expected)[wrong].abs().max()
    first = zip(
        rows[:_MISMATCHES_SHOWN].tolist(), columns[:_MISMATCHES_SHOWN].tolist(), strict=True
    )
    examples = ", ".join(
        f"C[{row}, {column}] is {output[row, column]:g}, not {expected[row, column]:g}"
        for row, column in first
    )
    return (
        f"{len(rows)} of {wrong.numel()} outputs are wrong (rtol {RTOL}, atol {ATOL}), "
        f"in rows {rows.min()} to {rows.max()} and columns {columns.min()} to {columns.max()}; "
        f"the largest error is {largest_error:g}; {examples}"
    )
