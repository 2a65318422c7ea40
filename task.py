"""The types and the official cases of GPU MODE's amd-mxfp4-mm problem."""

from typing import TypeAlias, TypedDict

from torch import Tensor

# A [m, k], B [n, k], B_q [n, k/2], B_shuffle [n, k/2], B_scale_sh: see docs/library.md.
input_t: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
# C [m, n], bfloat16.
output_t: TypeAlias = Tensor


class TestSpec(TypedDict):
    """One case: the arguments of `reference.generate_input`."""

    m: int
    n: int
    k: int
    seed: int


TESTS = (
    TestSpec(m=8, n=2112, k=7168, seed=124),
    TestSpec(m=16, n=3072, k=1536, seed=6635),
    TestSpec(m=64, n=3072, k=1536, seed=45),
    TestSpec(m=256, n=2880, k=512, seed=78),
)

# The docs call these S1 to S6.
BENCHMARKS = (
    TestSpec(m=4, n=2880, k=512, seed=4565),
    TestSpec(m=16, n=2112, k=7168, seed=15),
    TestSpec(m=32, n=4096, k=512, seed=457),
    TestSpec(m=32, n=2880, k=512, seed=54),
    TestSpec(m=64, n=7168, k=2048, seed=687),
    TestSpec(m=256, n=3072, k=1536, seed=7856),
)
