"""Triton kernels whose code does not simply run from its first instruction to `s_endpgm`."""

import pytest
import torch
import triton
import triton.language as tl

from mxfp4_mm.gfx950 import KernelFault


@triton.jit(noinline=True)
def store_constant(out, VALUES: tl.constexpr):
    tl.store(out, VALUES[0] - VALUES[1])


@triton.jit
def call_twice(out):
    store_constant(out, (5, 2))
    store_constant(out + 1, (5, -2))


def test_a_function_with_constants_in_its_name_is_called(chip):
    call_twice[(1,)](out := torch.zeros(2), num_warps=1)
    assert out.tolist() == [3, 7]


@triton.jit(debug=True)
def never():
    tl.device_assert(False, "not here")


def test_an_assertion_that_always_fails_is_a_trap(chip):
    with pytest.raises(KernelFault, match="not here") as caught:
        never[(1,)](num_warps=1)
    assert caught.value.kind == "trap"
