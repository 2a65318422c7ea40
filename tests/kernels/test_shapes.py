"""Each plan, forced, gives the reference's bits on `randn`."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mxfp4_mm
import reference
import submission
from tests.kernels.support import (
    OFFICIAL,
    arch,
    assert_gives,
    cpp_plans,
    every_kernel,
    every_plan,
    identity,
)

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def assert_match_reference(plans, shape, device, seed=0):
    data = reference.generate_input(*shape, seed, device=device)
    assert_gives(reference.ref_kernel(data), plans, data[0], *data[3:])


@pytest.mark.parametrize("shape", OFFICIAL, ids=str)
def test_every_candidate_of_an_official_shape(device, shape):
    assert_match_reference(submission.candidates(arch(), *shape), shape, device)


def test_every_plan_with_a_tail_in_each_size(device):
    assert_match_reference(every_plan(), (83, 304, 1856), device)


def test_tails_in_m_and_n_when_k_is_one_turn(device):
    for plan in cpp_plans():
        k = 64 * getattr(plan, "waves", 8)
        assert_match_reference([plan], (35, 208, k), device)


@settings(seeded, max_examples=8)
@given(m=st.integers(1, 70), tiles=st.integers(1, 20), blocks=st.integers(1, 40), data=st.data())
@pytest.mark.slow
def test_random_shapes(device, m, tiles, blocks, data):
    shape = m, 16 * tiles, 64 * blocks
    plans = [*every_kernel(), data.draw(st.sampled_from(submission.candidates(arch(), *shape)))]
    assert_match_reference(plans, shape, device)


@settings(seeded, max_examples=20)
@given(
    exponent=st.integers(12, 244),
    values=st.lists(st.integers(0, 2**12 - 1), min_size=64, max_size=64),
)
def test_random_values(device, exponent, values):
    """Any sign and mantissa, 16 exponents wide. B is the identity, so no sum can round."""
    bits = torch.tensor(values, device=device)
    bits = (bits >> 11 << 15) + (exponent - 8 << 7) + bits % 2**11
    a = bits.to(torch.int16).view(torch.bfloat16)[None]
    weights = identity(64, device)
    assert_gives(mxfp4_mm.dequantize(*mxfp4_mm.quantize(a)), every_kernel(), a, *weights)
