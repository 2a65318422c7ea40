import math
from pathlib import Path

import numpy as np
import pytest
import torch

import reference

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def vectors(request):
    """Load the arrays of one file in tests/data whose names have a prefix, on each device."""

    def tensor(array):
        if array.dtype == np.uint16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def load(name, prefix=""):
        with np.load(DATA / f"{name}.npz") as arrays:
            return {
                key.removeprefix(prefix): tensor(array).to(request.param)
                for key, array in arrays.items()
                if key.startswith(prefix) and key != "group_names"
            }

    return load


@pytest.fixture
def operands():
    """Make gemm's three arguments, with A of any shape, and the result that they must give."""

    def make(*a_shape, n=64, device="cpu", seed=0):
        *leading, k = a_shape
        data = reference.generate_input(math.prod(leading), n, k, seed, device=device)
        arguments = data[0].view(a_shape), data[3].view(torch.uint8), data[4].view(torch.uint8)
        return arguments, reference.ref_kernel(data).view(*leading, n)

    return make
