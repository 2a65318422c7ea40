"""The benchmark's peers, checks, table and chart."""

import itertools
import sys
from xml.etree import ElementTree

import pytest
import torch

import reference
from bench import _sweep, chart, costs, plans, speed
from bench._results import CUBLAS, FLOOR, GEMM, HUMMING, MISSING, OURS, Results, Row
from bench.peers import dot_scaled, floor
from mxfp4_mm._backends.hopper.costs import COSTS, kind_of


@pytest.fixture
def data():
    return reference.generate_input(4, 32, 64, 0, device="cpu")


@pytest.fixture
def results():
    first = Row("1 x 16 x 64", gpu_us={OURS: 2, CUBLAS: 8, HUMMING: 4, FLOOR: 1})
    second = Row("2 x 16 x 64", gpu_us={OURS: 8, CUBLAS: 2, FLOOR: 4}, untimed={HUMMING: MISSING})
    return Results("Some GPU", 40, [OURS, CUBLAS, HUMMING, FLOOR], [first, second])


def test_the_table_takes_each_shapes_fastest_peer_and_no_partial_geomean(results):
    assert [" ".join(line.split()) for line in results.table().splitlines()[2:]] == [
        "m x n x k custom_kernel cuBLAS bf16 Humming floor / peer / floor",
        "1 x 16 x 64 2.00 8.00 4.00 1.00 0.50 2.00",
        "2 x 16 x 64 8.00 2.00 missing 4.00 4.00 2.00",
        "geomean 4.00 4.00 - 2.00 1.41 2.00",
    ]


def test_the_table_says_why_a_contender_failed(results):
    results.rows[1].untimed[HUMMING] = "3 outputs are wrong"
    assert "2 x 16 x 64: Humming failed: 3 outputs are wrong" in results.table()


def test_the_chart_is_redrawn_from_saved_json(results, tmp_path):
    results.save(tmp_path / "speed.json")
    assert Results.load(tmp_path / "speed.json") == results
    chart.draw(Results.load(tmp_path / "speed.json"), tmp_path / "speed.svg")
    texts = set(ElementTree.parse(tmp_path / "speed.svg").getroot().itertext())
    assert {OURS, HUMMING, "2 x 16 x 64", "geomean", "8.0"} <= texts


def test_a_sweep_is_summed_up_and_drawn_over_m(tmp_path):
    times = {8: (1, 4, 2), 128: (2, 1, 4), 1000: (3, 2, 9)}
    names = [GEMM, CUBLAS, HUMMING]
    rows = [
        Row(f"{m} x 16 x 64", gpu_us=dict(zip(names, us, strict=True))) for m, us in times.items()
    ]
    results = Results("Some GPU", 15, names, rows)
    small, large, fp8, *_ = _sweep.summary(results).splitlines()
    assert small.endswith("geomean 1.000, worst 2.000, on 2 shapes")
    assert large.endswith("geomean 1.500, worst 1.500, on 1 shapes")
    assert fp8.endswith("not timed")
    chart.draw(results, tmp_path / "sweep.svg")
    texts = set(ElementTree.parse(tmp_path / "sweep.svg").getroot().itertext())
    assert {GEMM, "Humming W4A16", "512"} <= texts


def test_the_fit_recovers_a_formula_from_its_own_times():
    calls = [call for layer in costs.LAYERS[::7] for call in costs.calls_of(*layer)[::3]]

    def row(plan, call):
        kind, works = kind_of(plan, call), costs.works_of(plan, call)
        return kind, works, 2 * COSTS[kind].of(*works)

    times = [[row(plan, call) for plan in costs.worth_timing(call)] for call in calls]
    fitted = costs.fit(times)
    for kind, (work,), us in itertools.chain(*times):
        assert fitted[kind].of(work) == pytest.approx(us, rel=0.02)
    assert max(costs.regrets(times, fitted)) < 1.02


def test_a_sweep_takes_other_layers_and_refuses_one_that_gemm_would(monkeypatch, capsys):
    shapes = [(case["m"], case["n"], case["k"]) for case in _sweep.cases([(512, 3584)])]
    assert shapes == [(m, 512, 3584) for m in _sweep.ROWS]
    monkeypatch.setattr("sys.argv", ["speed", "--layer", "512", "3584", "--layer", "512", "100"])
    with pytest.raises(SystemExit):
        speed.main()
    assert "layer 512 x 100: n must be" in capsys.readouterr().err


def test_the_sweep_shares_no_layer_with_the_fit():
    assert not set(_sweep.LAYERS) & set(costs.LAYERS)


def test_only_contenders_with_a_right_output_are_timed(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "humming", None)
    cublas = speed.CONTENDERS[CUBLAS]
    contenders = {name: speed.CONTENDERS[name] for name in (CUBLAS, HUMMING)} | {
        "unquantised": speed.Contender(cublas.prepare),
        "doubled": speed.Contender(lambda data: lambda: 2 * cublas.prepare(data)(), cublas.check),
        "broken": speed.Contender(lambda data: 1 / 0),
    }
    calls, untimed = speed.checked_calls(contenders, data)
    assert list(calls) == [CUBLAS]
    assert untimed[HUMMING] == MISSING
    assert "outputs are wrong" in untimed["unquantised"]
    assert "relative error" in untimed["doubled"]
    assert "ZeroDivisionError" in untimed["broken"]


def test_a_plan_is_exact_close_wrong_or_failed(data):
    right = reference.ref_kernel(data)
    assert plans.verify(lambda: right, data) == (True, "exact")
    assert plans.verify(lambda: right + 2**-8, data) == (True, "within tolerance")
    for call, verdict in [(lambda: -right, "WRONG"), (lambda: 1 / 0, "FAILED")]:
        passed, why = plans.verify(call, data)
        assert not passed
        assert why.startswith(verdict)


def test_the_plain_triton_peer_solves_the_problem(device):
    data = reference.generate_input(5, 80, 320, 1, device=device)
    assert torch.equal(dot_scaled.prepare(data)(), reference.ref_kernel(data))


def test_the_floor_reads_every_input_and_writes_all_of_c(device):
    data = reference.generate_input(3, 80, 320, 1, device=device)
    c = floor.launch(data, programs_per_cu=1, warps=4)()
    assert floor.check(data, c) == (True, "")
    data[3].view(torch.uint8)[-1, -1] ^= 1
    assert not floor.check(data, c)[0]


@pytest.mark.gpu
def test_a_shape_is_measured_and_its_plans_verified():
    case = {"m": 4, "n": 2880, "k": 512, "seed": 0}
    row = speed.measure(case, {name: speed.CONTENDERS[name] for name in (OURS, CUBLAS)})
    assert set(row.gpu_us) == {OURS, CUBLAS}
    assert plans.report(case)
