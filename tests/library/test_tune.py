"""`tune`, the store of its winners, and what `gemm` does with and without them."""

import json
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mxfp4_mm
import submission
from mxfp4_mm import MXFP4Linear, _runtime, gemm, tune
from mxfp4_mm._exact import round_once
from mxfp4_mm._hopper import shortcuts
from mxfp4_mm._runtime.job import range_top, whole_rows
from mxfp4_mm._runtime.unrounded import PlainTorch
from tests.kernels.support import ones

SHAPE = 4, 64, 512


@pytest.fixture
def restart(device, tmp_path, monkeypatch):
    """Gives the library's chip as a new process would find it, with a store of this test's own."""
    monkeypatch.setenv("MXFP4_MM_PLANS_DIR", str(tmp_path / "plans"))

    def restart():
        _runtime._chip.cache_clear()
        shortcuts.table.forget()
        return _runtime._chip(submission._driver(), torch.empty(0, device=device).device)

    yield restart
    _runtime._chip.cache_clear()
    shortcuts.table.forget()


def job_of(chip, m=SHAPE[0]):
    return chip.job(m, *SHAPE[1:], "mxfp4", True)


def second_plan_wins(chip, monkeypatch):
    times = iter([2.0, 1.0, *[3.0] * 20])
    monkeypatch.setattr(chip.driver, "get_benchmarker", lambda: lambda *_, **__: [next(times)])


def assert_gemm_is_right(device):
    assert gemm(*ones(*SHAPE, device)).unique().tolist() == [512]


def test_gemm_times_nothing_and_stores_nothing(restart, device, monkeypatch):
    chip = restart()
    monkeypatch.setattr(chip.driver, "get_benchmarker", lambda: pytest.fail("a plan was timed"))
    assert_gemm_is_right(device)
    assert not chip.store.path.parent.exists()


def test_a_winner_is_what_gemm_runs_now_and_in_a_new_process(restart, device, monkeypatch, capsys):
    chip = restart()
    default, second, *_ = chip.plans(job_of(chip))
    assert chip.plan(job_of(chip)) == default
    second_plan_wins(chip, monkeypatch)
    assert tune(SHAPE) == {(*SHAPE, "mxfp4", True): str(second)}
    assert "Tuning" in capsys.readouterr().err
    assert chip.plan(job_of(chip)) == restart().plan(job_of(chip)) == second
    assert_gemm_is_right(device)


def test_a_plan_with_a_wrong_result_is_not_stored(restart, monkeypatch):
    chip = restart()
    default, second, *_ = chip.plans(job_of(chip))
    second_plan_wins(chip, monkeypatch)
    monkeypatch.setitem(chip._launchers, second, lambda a, b, scales, c: c.zero_())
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
    first, second = restart().store, restart().store
    first.add("one job", "one plan")
    second.add("another job", "another plan")
    assert restart().store.winners == {"one job": "one plan", "another job": "another plan"}


@pytest.mark.parametrize(
    "text",
    [b"", b'{"8 x 64', b"[1]", b'{"a": 1}', b"\xff\xfe\xfa", b"[" * 100_000, None],
    ids=range(7),
)
def test_a_damaged_store_costs_one_warning_and_tune_mends_it(restart, device, text):
    chip = restart()
    chip.store.path.parent.mkdir()
    chip.store.path.write_bytes(
        json.dumps({str(job_of(chip)): "?"}).encode() if text is None else text
    )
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
    chip = restart()
    _, second, *_ = chip.plans(job_of(chip))
    second_plan_wins(chip, monkeypatch)
    with pytest.warns(UserWarning, match="cannot be written.*MXFP4_MM_PLANS_DIR") as caught:
        tune([SHAPE, (16, 64, 512)], progress=False)
    assert len(caught) == 1
    assert chip.plan(job_of(chip)) == second


def test_a_winner_serves_the_smaller_m_of_its_range_that_have_its_default(restart):
    chip = restart()
    top, below, outside = (job_of(chip, m) for m in (256, 240, 208))
    default, second, *_ = chip.plans(top)
    before = {job: chip.plan(job) for job in (below, outside)}
    chip.keep(top, second)
    assert chip.plan(below) == (second if before[below] == default else before[below])
    assert chip.plan(outside) == before[outside]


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
        ([SHAPE, (4, 60, 512)], {}, ValueError, "n = 60"),
        ((-1, 64, 512), {}, ValueError, "m = -1"),
        (SHAPE, {"m": 4}, ValueError, "m is for a model"),
        (SHAPE, {"activations": "fp8"}, ValueError, "activations is 'fp8'"),
        (torch.nn.Linear(4, 4), {}, ValueError, "no MXFP4Linear layer"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_timed(restart, target, options, error, message):
    chip = restart()
    with pytest.raises(error, match=message):
        tune(target, **options)
    assert not chip.store.winners


@pytest.mark.parametrize("activations", ["mxfp4", "bf16"])
def test_when_a_plan_finds_no_memory_one_that_needs_none_runs(
    restart, device, monkeypatch, activations
):
    chip, tried = restart(), []

    class Greedy:
        def launcher(self, chip):
            return self.launch

        def launch(self, *tensors):
            tried.append(self)
            raise torch.OutOfMemoryError

    monkeypatch.setattr(chip, "plan", lambda job: Greedy())
    assert gemm(*ones(*SHAPE, device), activations=activations).unique().tolist() == [512]
    assert tried


@pytest.mark.parametrize("plain", [False, True], ids=["kernel", "last resort"])
def test_bf16_activations_are_not_rounded(restart, device, monkeypatch, plain):
    chip = restart()
    if plain:
        monkeypatch.setattr(chip, "plan", lambda job: PlainTorch())
    torch.manual_seed(0)
    a = torch.randn(19, 1216, device=device).mul(16).round().bfloat16()  # so that sums are exact
    weight, bias = torch.randn(80, 1216, device=device), torch.randn(80, device=device).bfloat16()
    values = mxfp4_mm.dequantize(*mxfp4_mm.quantize(weight), dtype=torch.float64)
    c = gemm(a, *mxfp4_mm.pack_weights(weight), bias=bias, activations="bf16")
    assert torch.equal(c, round_once(a.double() @ values.T) + bias)
