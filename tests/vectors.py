"""The ground-truth arrays in tests/data, as tensors."""

from pathlib import Path

import numpy as np
import torch


def load(name, prefix="", *, device):
    """The arrays of one file whose names have the prefix, without it."""
    with np.load(Path(__file__).parent / "data" / f"{name}.npz") as arrays:
        return {
            key.removeprefix(prefix): _tensor(array).to(device)
            for key, array in arrays.items()
            if key.startswith(prefix) and key != "group_names"
        }


def _tensor(array):
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
