"""The recorded validation, the fit that makes it, and the command that adds rows."""

import csv
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import submission
from bench.timing import fit, measure, report, traces
from bench.timing.rows import load, load_checks, mean_error, pairs_in_order, save
from mxfp4_mm.gfx950 import Estimate
from mxfp4_mm.gfx950._timing.costs import TABLE, Basis, Constant, plausible_sets
from mxfp4_mm.gfx950._timing.trace import Operation
from reference import generate_input, ref_kernel
from tests.timing import published

DOCS = Path(__file__).parents[2] / "docs"
SPLITS = ("shape_left_out", "kernel_left_out")
ROWS = load()
EVENTS = [row for row in ROWS if row.is_event]


@pytest.mark.parametrize(
    ("shape", "configuration"),
    [
        ((4, 2880, 512), "4x128x256 warps=4 stages=2"),
        ((4, 2880, 512), "4x128x256 warps=4 stages=1"),
        ((32, 4096, 512), "8x128x256 warps=4 stages=1"),
        pytest.param((64, 7168, 2048), "16x128x256 warps=4 stages=2", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_replay_gives_the_published_time(shape, configuration, tmp_path):
    row = next(it for it in ROWS if (it.m, it.n, it.k) == shape and configuration in it.kernel)
    data, outputs = generate_input(*shape, seed=0, device="cpu"), []
    for _ in range(2):  # the second time, the trace is in the folder
        work = traces.recorded(row, lambda it: outputs.append(published.launch(it, data)), tmp_path)
    [output] = outputs
    assert torch.equal(output, ref_kernel(data))
    assert traces.estimate(row, work) == approx(row.measured, rel=0.08)
    assert traces.estimate(row, work) == approx(row.estimated, rel=0.05)  # or the table is stale
    for costs in plausible_sets()[::4]:
        assert traces.estimate(row, work, costs) == approx(row.measured, rel=0.1)


def test_the_plausible_sets_vary_every_constant_within_its_bounds():
    assert len(plausible_sets()) == fit.SETS
    for name, constant in TABLE.items():
        values, (low, high) = [costs[name] for costs in plausible_sets()], constant.bounds
        assert low <= constant.value <= high
        assert low <= min(values) < max(values) <= high, name


def test_the_error_that_estimates_claim_is_the_recorded_one():
    worst = max(mean_error(EVENTS, split) for split in SPLITS)
    assert Estimate([]).error == round(worst, 3)


def test_a_call_with_a_rough_cost_claims_the_error_of_such_calls():
    rows = [row for row in load_checks() if "torch." in row.kernel]
    groups = ([row for row in rows if row.group == name] for name in {row.group for row in rows})
    worst = max(mean_error(group, "estimated") for group in groups)
    estimate = Estimate([Operation("aten.fill_", 0, 4)])
    assert estimate.error == round(worst, 3)
    assert f"error is {worst:.1%}" in str(estimate)


def test_the_docs_hold_the_recorded_errors():
    page = (DOCS / "estimates.md").read_text(encoding="utf-8")
    assert report.accuracy(ROWS) in page
    assert report.checks(load_checks()) in page


def test_no_time_that_counts_as_never_fitted_is_fitted():
    fitted, checked = (
        {(row.m, row.n, row.k, row.source, row.measured) for row in rows}
        for rows in (ROWS, load_checks())
    )
    assert not fitted & checked


def test_few_constants_are_fitted():
    assert sum(constant.basis is Basis.FITTED for constant in TABLE.values()) <= 12


@pytest.mark.parametrize("read", [load, load_checks])
def test_a_table_survives_saving(read, tmp_path):
    save(read(), tmp_path / "times.csv")
    assert read(tmp_path / "times.csv") == read()


def test_only_pairs_of_one_shape_that_are_clearly_apart_count():
    times = [(1, 10, 10), (1, 10.5, 9), (1, 12, 9.5), (2, 20, 1)]
    rows = [replace(ROWS[0], m=m, measured=real, estimated=guess) for m, real, guess in times]
    assert pairs_in_order(rows, "estimated") == (1, 2)


SIZES = np.linspace(1, 20, 40)


def toy_model(costs):
    return costs["start"] + costs["each"] * SIZES


def toy_fitter(measured):
    values = {"start": 4, "each": 1, "unused": 1}
    constants = {
        name: Constant(value, "us", Basis.FITTED, "", "", (value / 2, value * 2))
        for name, value in values.items()
    }
    return fit.Fitter(toy_model, measured, np.arange(40) % 2 == 0, constants)


def test_a_fit_recovers_constants_and_never_sees_the_group_that_it_estimates():
    costs, groups = {"start": 4.8, "each": 0.8, "unused": 1}, np.arange(40) % 5
    truth = toy_model(costs)
    assert toy_fitter(truth).fit() == approx(costs, rel=0.01)
    clean, spoiled = (
        toy_fitter(it).left_out(groups) for it in (truth, truth * (1 + (groups == 0)))
    )
    assert (clean[groups == 0] == spoiled[groups == 0]).all()
    assert (clean[groups == 1] != spoiled[groups == 1]).all()


def test_plausible_sets_are_pinned_only_where_the_rows_speak():
    truth = toy_model({"start": 4, "each": 1})
    sets = list(islice(toy_fitter(truth).plausible_sets(), 20))
    assert max(abs(toy_model(costs) / truth - 1).mean() for costs in sets) <= fit.TOLERANCE
    each, unused = ([costs[name] for costs in sets] for name in ("each", "unused"))
    assert 1 < max(each) / min(each) < 1.05
    assert max(unused) / min(unused) > 2.5


@pytest.mark.slow
def test_every_plan_gets_a_row(chip, tmp_path):
    """The emulator stands in for the chip, and a constant for its timer."""
    rows = list(measure.results({"m": 4, "n": 32, "k": 512, "seed": 0}, "cpu", lambda call: 7.0))
    measure.write(tmp_path / "rows.csv", rows, "a chip, and its software")
    with (tmp_path / "rows.csv").open(newline="") as file:
        written = list(csv.DictReader(file))
    assert [row["plan"] for row in written] == [
        *map(str, submission.candidates("gfx950", 4, 32, 512))
    ]
    for row in written:
        assert (row["verdict"], row["measured_us"]) == ("exact", "7.0")
        assert 6.04 <= float(row["estimated_us"]) < 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rows.csv"], "needs an AMD MI355X"),
        (["missing/rows.csv"], "cannot write"),
        (["rows.csv", "--shape", "4", "32", "100"], "multiple of 64"),
    ],
)
def test_measuring_refuses_before_it_starts(arguments, message, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["measure", *arguments])
    monkeypatch.setattr(measure, "gpu_arch", lambda: "sm90")
    with pytest.raises(SystemExit):
        measure.main()
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
