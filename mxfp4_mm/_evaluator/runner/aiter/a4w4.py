"""`aiter.gemm_a4w4` and what it calls. AITER's own needs ROCm, to build its launcher."""

import csv
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from mxfp4_mm._evaluator.runner.aiter import folder
from mxfp4_mm._evaluator.runner.aiter.binaries import COMPUTE_UNITS, Binaries
from mxfp4_mm._evaluator.runner.aiter.layouts import unshuffled_codes, unshuffled_scales, values_of
from mxfp4_mm._evaluator.runner.stand_ins import compute
from mxfp4_mm.gfx950 import not_emulated

Config = dict[str, Any]

_OUTPUT_ROWS = 32  # the binaries write whole multiples of this
# For an m up to each limit, the table is searched at the next multiple of the step.
_STEPS = ((256, 16), (1024, 32), (4096, 64))
_LAST_STEP, _LARGEST_M, _LARGE_N = 128, 8192, 4096

_sources: list[tuple[Path, Binaries | None]] = []


@contextmanager
def using(root: Path, run_binaries: bool) -> Iterator[None]:
    _sources.append((root, Binaries(root / folder.BINARIES) if run_binaries else None))
    try:
        yield
    finally:
        _sources.pop()
        vars(get_GEMM_config).clear()


def table_path() -> Path:
    default = _sources[-1][0] / folder.TABLES / "a4w4_blockscale_tuned_gemm.csv"
    return Path(os.environ.get("AITER_CONFIG_GEMM_A4W4", default))


def get_padded_m(M: int, N: int, K: int, gl: int) -> int:
    if gl == 0:
        step = next((step for limit, step in _STEPS if limit >= M), _LAST_STEP)
        return -(-M // step) * step
    return _LARGEST_M if M > _LARGEST_M and N > _LARGE_N else triton.next_power_of_2(M)


class _Table:
    """`get_GEMM_config`. Entries add rows to its `gemm_dict`, and clear its cache."""

    __name__ = "get_GEMM_config"
    gemm_dict: dict[tuple[int, ...], Config]

    def __call__(self, M: int, N: int, K: int) -> Config | None:
        if not hasattr(self, "gemm_dict"):
            self.gemm_dict = dict(_rows())
        heights = (M, get_padded_m(M, N, K, 0), get_padded_m(M, N, K, 1))
        found = (self.gemm_dict.get((COMPUTE_UNITS, height, N, K)) for height in heights)
        return next(filter(None, found), None)

    def cache_clear(self) -> None:
        """Nothing is cached but `gemm_dict`, which AITER's keeps too."""


get_GEMM_config = _Table()


def _rows() -> Iterator[tuple[tuple[int, ...], Config]]:
    for path in map(Path, str(table_path()).split(os.pathsep)):
        if path.is_file():
            for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()):
                key = tuple(int(row.pop(column)) for column in ("cu_num", "M", "N", "K"))
                yield key, {**row, "splitK": int(row["splitK"])}


def gemm_a4w4(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    alpha: float = 1.0,
    beta: float = 0.0,
    bpreshuffle: bool = True,
) -> Tensor:
    module = importlib.import_module("aiter.ops.gemm_op_a4w4")  # where entries patch these names
    rows = A.view(-1, A.shape[-1])
    m, n = len(rows), len(B)
    out = A.new_empty((-(-m // _OUTPUT_ROWS) * _OUTPUT_ROWS, n), dtype=dtype)
    config = module.get_GEMM_config(m, n, 2 * rows.shape[1]) or {"kernelName": "", "splitK": 0}
    name, split, operands = config["kernelName"], config.get("splitK"), (rows, B, A_scale, B_scale)
    if name and "_ZN" not in name:
        module.gemm_a4w4_blockscale(*operands, out, split or 0)
    else:
        module.gemm_a4w4_asm(*operands, out, name, bias, alpha, beta, bpreshuffle, split)
    return out[:m].view(*A.shape[:-1], n)


def gemm_a4w4_asm(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    out: Tensor,
    kernelName: str,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    bpreshuffle: bool = True,
    log2_k_split: int | None = None,
) -> Tensor:
    if out.dtype != torch.bfloat16:
        raise RuntimeError(f"gemm_a4w4_asm writes bfloat16, not {out.dtype}")
    operands = (A, B, A_scale, B_scale)
    if binaries := _sources[-1][1]:
        binaries.run(operands, out, kernelName, bias, alpha, beta, bpreshuffle, log2_k_split)
    elif bias is not None or alpha != 1 or log2_k_split:
        # A split adds in bfloat16, so an exact product would pass where the binary does not.
        raise folder.needs_checkout("gemm_a4w4 with bias, alpha or a split of k")
    else:
        _stand_in("aiter.gemm_a4w4", operands, out, bpreshuffle)
    return out


def gemm_a4w4_blockscale(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, Out: Tensor, splitK: int = 0
) -> Tensor:
    """In AITER this is Composable Kernel's C++, so it is a stand-in even with a checkout."""
    if splitK:  # the parts are added in bfloat16, which an exact product would hide
        raise not_emulated("the stand-in for AITER's gemm_a4w4_blockscale does not split k")
    _stand_in("aiter.gemm_a4w4_blockscale", (XQ, WQ, x_scale, w_scale), Out, True)
    return Out


def gemm_a4w4_blockscale_tune(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    Out: Tensor,
    kernelId: int,
    splitK: int = 0,
) -> Tensor:
    return gemm_a4w4_blockscale(XQ, WQ, x_scale, w_scale, Out, splitK)


def _stand_in(name: str, operands: tuple[Tensor, ...], out: Tensor, shuffled: bool) -> None:
    def product(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> list[Tensor]:
        weights = values_of(unshuffled_codes(b) if shuffled else b, unshuffled_scales(b_scales))
        return [values_of(a, unshuffled_scales(a_scales)) @ weights.T]

    compute(name, product, operands, [out[: len(operands[0])]])
