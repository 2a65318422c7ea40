"""Which plans to force, and how to hold each to a result."""

from dataclasses import replace

import torch

import mxfp4_mm
import submission
import task

OFFICIAL = [(case["m"], case["n"], case["k"]) for case in task.TESTS + task.BENCHMARKS]
TRITON_KERNELS = [submission._PLAIN, submission._TritonPlan(16, 128, 512, splits=2)]


def chip():
    return submission._chip(torch.empty(0, device="cuda").device)


def arch():
    return chip().arch


def is_cpp(plan):
    return not isinstance(plan, submission._TritonPlan)


def hip_plan(kernel):
    *sizes, reduction = kernel
    return submission._HipSplitK(*sizes, pairs=3, splits=1 if reduction == "Unsplit" else 3)


def cpp_plans():
    """A plan for each C++ kernel that is built for this chip."""
    if arch() == "gfx950":
        return [hip_plan(kernel) for kernel in submission._HIP_KERNELS]
    return [submission._Library(mxfp4_mm.gemm)]


def every_plan():
    """The plans of all the official shapes. Any of them can run any shape."""
    offered = (plan for shape in OFFICIAL for plan in submission.candidates(arch(), *shape))
    return list(dict.fromkeys([*offered, *cpp_plans()]))


def every_kernel():
    """Every C++ plan, but only two of Triton's, which compiles anew for each n and k."""
    fused, split_k = TRITON_KERNELS
    return [*cpp_plans(), fused, replace(split_k, gluon=arch() == "gfx950")]


def filled(rows, columns, value, device):
    return torch.full((rows, columns), value, dtype=torch.bfloat16, device=device)


def ones(m, n, k, device):
    return filled(m, k, 1, device), *mxfp4_mm.pack_weights(filled(n, k, 1, device))


def identity(k, device):
    return mxfp4_mm.pack_weights(torch.eye(k, dtype=torch.bfloat16, device=device))


def assert_gives(expected, plans, a, b_shuffle, b_scale_sh):
    """Each plan gives exactly `expected`, a tensor or one value for all, and writes no input."""
    inputs = a, b_shuffle, b_scale_sh
    before = [_bits(tensor).clone() for tensor in inputs]
    expected = torch.as_tensor(expected, device=a.device).bfloat16().expand(len(a), len(b_shuffle))
    assert plans
    for plan in plans:
        torch.testing.assert_close(
            submission.run(plan, *inputs),
            expected,
            rtol=0,
            atol=0,
            equal_nan=True,
            msg=lambda message, plan=plan: f"{plan}: {message}",
        )
    assert all(map(torch.equal, before, map(_bits, inputs)))


def _bits(tensor):
    return tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
