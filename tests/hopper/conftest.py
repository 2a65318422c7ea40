import pytest

from mxfp4_mm._evaluator.chips import gpu_arch
from tests.backends.support import gpu_of


@pytest.fixture
def hopper():
    """The library's view of the GPU."""
    if gpu_arch() != "sm90":
        pytest.skip("needs an NVIDIA Hopper GPU")
    return gpu_of("cuda")
