import functools
import math

import pytest
import torch

import reference
from tests.vectors import load


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def vectors(request):
    """Load the arrays of one file in tests/data whose names have a prefix, on each device."""
    return functools.partial(load, device=request.param)


@pytest.fixture
def operands():
    """Make gemm's three arguments, with A of any shape, and the result that they must give."""

    def make(*a_shape, n=64, device="cpu", seed=0):
        *leading, k = a_shape
        data = reference.generate_input(math.prod(leading), n, k, seed, device=device)
        arguments = data[0].view(a_shape), data[3].view(torch.uint8), data[4].view(torch.uint8)
        return arguments, reference.ref_kernel(data).view(*leading, n)

    return make
