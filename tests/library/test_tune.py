"""`tune`, the store of its winners, and what `gemm` does with and without them."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mxfp4_mm
from mxfp4_mm import MXFP4Linear, _backends, gemm, tune
from mxfp4_mm._backends import tuner
from mxfp4_mm._backends.call import Call, range_top, whole_rows
from mxfp4_mm._exact import round_once
from tests.backends.support import gpu_of
from tests.kernels.support import ones

SHAPE = 4, 64, 512
CALL = Call(*SHAPE)


@pytest.fixture
def restart(device, tmp_path, monkeypatch):
    """Gives the GPU as a new process would find it, with a store of this test's own."""
    monkeypatch.setenv("MXFP4_MM_PLANS_DIR", str(tmp_path / "plans"))

    def forget():
        _backends._real_gpu.cache_clear()
        _backends._emulated.clear()
        _backends.real_repeats.forget()

    yield lambda: forget() or gpu_of(device)
    forget()


def second_plan_wins(gpu, monkeypatch):
    monkeypatch.setattr(gpu.runtime, "cold_times", lambda runs: [2, 1, *[3] * 20][: len(runs)])


def assert_gemm_is_right(device):
    assert gemm(*ones(*SHAPE, device)).unique().tolist() == [512]


def test_gemm_times_nothing_and_stores_nothing(restart, device, monkeypatch):
    gpu = restart()
    monkeypatch.setattr(gpu.runtime, "cold_times", lambda runs: pytest.fail("a plan was timed"))
    assert_gemm_is_right(device)
    assert not gpu.store.path.parent.exists()


def test_a_winner_is_what_gemm_runs_now_and_in_a_new_process(restart, device, monkeypatch, capsys):
    gpu = restart()
    default, second, *_ = gpu.candidates(CALL)
    assert gpu.plan(CALL) == default
    second_plan_wins(gpu, monkeypatch)
    assert tune(SHAPE) == {(*SHAPE, "mxfp4", True): str(second)}
    assert "Tuning" in capsys.readouterr().err
    assert gpu.plan(CALL) == restart().plan(CALL) == second
    assert_gemm_is_right(device)


def test_a_plan_with_a_wrong_result_is_not_stored(restart, monkeypatch):
    gpu = restart()
    default, second, *_ = gpu.candidates(CALL)
    second_plan_wins(gpu, monkeypatch)
    run = tuner.run
    monkeypatch.setattr(tuner, "run", lambda *given: run(*given) * (given[2] != second))
    with pytest.warns(UserWarning, match="dropped the plan"):
        assert [*tune(SHAPE, progress=False).values()] == [str(default)]


def test_a_model_is_tuned_with_its_layers_sizes_and_options(restart, device):
    restart()
    model = torch.nn.Sequential(
        MXFP4Linear(500, 60, device=device),
        MXFP4Linear(500, 60, device=device),
        MXFP4Linear(60, 16, device=device, activations="bf16"),
    )
    winners = tune(model, m=[4, 7], progress=False)
    assert [*winners] == [
        *((m, 64, 512, "mxfp4", True) for m in (4, 7)),
        *((m, 16, 64, "bf16", True) for m in (4, 7)),
    ]
    assert len(restart().store.winners) == 2


def test_two_processes_keep_each_others_winners(restart):
    first, second = restart(), restart()
    winners = {call: first.candidates(call)[1] for call in (CALL, CALL._replace(m=16))}
    for gpu, (call, plan) in zip((first, second), winners.items(), strict=True):
        gpu.prefer(call, plan)
    assert {call: restart().plan(call) for call in winners} == winners


@pytest.mark.parametrize(
    "text",
    [b"", b'{"8 x 64', b"[1]", b'{"a": 1}', b"\xff\xfe\xfa", b"[" * 100_000, None],
    ids=range(7),
)
def test_a_damaged_store_costs_one_warning_and_tune_mends_it(restart, device, text):
    gpu = restart()
    gpu.prefer(CALL, gpu.plan(CALL)._replace(kernel="?"))
    if text is not None:
        gpu.store.path.write_bytes(text)
    with pytest.warns(UserWarning, match="the store of plans") as caught:
        restart()
        assert_gemm_is_right(device)
        tune(SHAPE, progress=False)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        assert restart().store.winners
        assert_gemm_is_right(device)


def test_an_unwritable_store_costs_one_warning_and_winners_last_for_the_process(
    restart, tmp_path, monkeypatch
):
    (tmp_path / "plans").write_text("a file where the folder should be")
    gpu = restart()
    _, second, *_ = gpu.candidates(CALL)
    second_plan_wins(gpu, monkeypatch)
    with pytest.warns(UserWarning, match="cannot be written.*MXFP4_MM_PLANS_DIR") as caught:
        tune([SHAPE, (16, 64, 512)], progress=False)
    assert len(caught) == 1
    assert gpu.plan(CALL) == second


def test_a_winner_serves_the_smaller_m_of_its_range_that_have_its_default(restart):
    gpu = restart()
    top, below, outside = (CALL._replace(m=m) for m in (256, 240, 208))
    default, second, *_ = gpu.candidates(top)
    before = {call: gpu.plan(call) for call in (below, outside)}
    gpu.prefer(top, second)
    assert gpu.plan(below) == (second if before[below] == default else before[below])
    assert gpu.plan(outside) == before[outside]


@settings(derandomize=True, database=None)
@given(st.integers(0, 2**31))
def test_ranges_are_narrow_and_hold_their_own_tops(m):
    assert m <= whole_rows(m) <= range_top(m) <= 1.25 * m + 16
    assert range_top(range_top(m)) == range_top(whole_rows(m)) == range_top(m)


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        ("4,64,512", {}, TypeError, "target is '4,64,512'"),
        ((4, 64), {}, ValueError, r"a shape is \[4, 64\]"),
        ((4.0, 64, 512), {}, TypeError, "holds 4.0"),
        ([SHAPE, (4, 60, 512)], {}, ValueError, "60 x 512"),
        ((-1, 64, 512), {}, ValueError, "m = -1"),
        (SHAPE, {"m": 4}, ValueError, "m is for a model"),
        (SHAPE, {"activations": "fp8"}, ValueError, "activations is 'fp8'"),
        (torch.nn.Linear(4, 4), {}, ValueError, "no MXFP4Linear layer"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_timed(restart, target, options, error, message):
    gpu = restart()
    with pytest.raises(error, match=message):
        tune(target, **options)
    assert not gpu.store.winners


@pytest.mark.parametrize("activations", ["mxfp4", "bf16"])
def test_when_a_plan_finds_no_memory_one_that_needs_none_runs(
    restart, device, monkeypatch, activations
):
    gpu, refused = restart(), []
    shape = (16, 32, 16384) if device.type == "cpu" else (4096, 4096, 4096)
    call = Call(*shape, activations)
    assert gpu.schedule(call, gpu.plan(call)).scratch_bytes

    def refuse(size, stream):
        refused.append(size)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(gpu.runtime, "allocate", refuse)
    for _ in range(2):
        assert gemm(*ones(*shape, device), activations=activations).unique().tolist() == [shape[2]]
    assert refused


def test_bf16_activations_are_not_rounded(device):
    torch.manual_seed(0)
    a = torch.randn(19, 1216, device=device).mul(16).round().bfloat16()  # so that sums are exact
    weight, bias = torch.randn(80, 1216, device=device), torch.randn(80, device=device).bfloat16()
    values = mxfp4_mm.dequantize(*mxfp4_mm.quantize(weight), dtype=torch.float64)
    c = gemm(a, *mxfp4_mm.pack_weights(weight), bias=bias, activations="bf16")
    assert torch.equal(c, round_once(a.double() @ values.T) + bias)
