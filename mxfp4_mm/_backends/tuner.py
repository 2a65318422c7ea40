"""Times a product's plans, and finds the fastest that is right."""

import functools
import warnings

import torch
from torch import Tensor

from mxfp4_mm import _formats
from mxfp4_mm._exact import exact_gemm

from .call import Call
from .gpu import Gpu
from .plan import Plan

_WORTH_A_CHANGE = 0.985  # of the default plan's time; closer than that is the timer's noise
_PROOF_COLUMNS = 4096  # the expected result takes 20 bytes for each weight
_FP8_ERROR = 2**-8  # of the result's norm: what rounding it to bf16 may cost
_NAMES = "a", "b", "scales", "c"


def winner(gpu: Gpu, call: Call) -> Plan:
    call = call.for_choosing()
    plans, inputs = gpu.candidates(call), trial_inputs(call, gpu.runtime.device)
    runs = [functools.partial(run, gpu, call, plan, *inputs) for plan in plans]
    with gpu.runtime.selected():
        times = dict(zip(plans, gpu.runtime.cold_times(runs), strict=True))
    times[plans[0]] *= _WORTH_A_CHANGE
    del inputs, runs
    for plan in sorted(times, key=times.__getitem__):
        if _is_right(gpu, call._replace(n=min(call.n, _PROOF_COLUMNS)), plan):
            return plan
        warnings.warn(f"dropped the plan {plan}: it differs from plain torch", stacklevel=2)
    raise RuntimeError(f"no plan gives the right result for {call}")


def run(gpu: Gpu, call: Call, plan: Plan, a: Tensor, b: Tensor, scales: Tensor) -> Tensor:
    return gpu.run(call, plan, _NAMES, (a, b, scales, None), (call.m, call.n))


def trial_inputs(call: Call, device: torch.device, spread: int = 0) -> tuple[Tensor, ...]:
    """Random inputs on the FP4 grid, whose sums are exact in any order.

    Each row of B and each block of k moves its scales by up to `spread`. A undoes the blocks' part.
    """
    generator, blocks = torch.Generator(device).manual_seed(0), call.k // _formats.BLOCK

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=generator, device=device).short()

    def codes(rows: int) -> Tensor:
        shape = rows, call.k // 2
        return torch.randint(256, shape, generator=generator, device=device, dtype=torch.uint8)

    by_row, by_block = integers(-spread, spread, call.n, 1), integers(-spread, spread, blocks)
    scales = (integers(126, 128, call.n, blocks) + by_row + by_block).byte()
    a = _formats.dequantize(codes(call.m), (integers(126, 128, call.m, blocks) - by_block).byte())
    return a, _formats.shuffle_weight(codes(call.n)), _formats.shuffle_scales(scales)


def _is_right(gpu: Gpu, call: Call, plan: Plan) -> bool:
    """A changes sign for a second call, or else sums left by an earlier call would be right."""
    a, b, scales = trial_inputs(call, gpu.runtime.device, spread=40 if call.exact else 0)
    expected = exact_gemm(a, b, scales).double()
    limit = 0 if call.exact else _FP8_ERROR * expected.norm()
    errors = (run(gpu, call, plan, a * sign, b, scales) - expected * sign for sign in (1, -1))
    return all(error.norm() <= limit for error in errors)
