"""Running one of the library's plans, whether or not it is the one that a call would get."""

import torch

from mxfp4_mm import _backends
from mxfp4_mm._ops.dense import OPERATION as GEMM


def gpu_of(device):
    return _backends.gpu_of(torch.empty(0, device=device).device)


def forced(plan, *tensors, operation=GEMM, options=("mxfp4", True), out=None):
    """The tensors are the operation's, of which those left out at the end are None."""
    inputs = *tensors, *[None] * (len(operation.names) - 1 - len(tensors))
    call, shape = operation.describe(*inputs, *options)
    return gpu_of(tensors[0].device).run(call, plan, operation.names, (*inputs, out), shape)


def integers(limit, *shape):
    """So that sums are exact in any order."""
    return torch.randint(-limit, limit + 1, shape).bfloat16()


def assert_same(c, expected, plan=""):
    torch.testing.assert_close(
        c, expected, rtol=0, atol=0, equal_nan=True, msg=lambda why: f"{plan}: {why}"
    )
