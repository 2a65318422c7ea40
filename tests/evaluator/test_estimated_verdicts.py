"""What the reports make of estimates, some of which have a rough cost."""

import pytest

from mxfp4_mm._evaluator.cases import Case
from mxfp4_mm._evaluator.chips import Chip
from mxfp4_mm._evaluator.compare import compare
from mxfp4_mm._evaluator.outcome import Emulated, Estimated, Outcome, Remarks
from mxfp4_mm._evaluator.reports import HumanReport
from mxfp4_mm._evaluator.session import Session

CASES = [Case(1, 16, 64, seed=5), Case(4, 16, 64, seed=5)]
CHIP = Chip("scripted", emulated=True, free_bytes=0)


def replayed(microseconds):
    return Emulated([], 0, "", "", Estimated(microseconds, 0.05, ()))


def rough(microseconds):
    return Emulated([], 0, "", "", Estimated(microseconds, 0.2, ("aten.add",)))


class Scripted:
    chip, remarks = CHIP, Remarks()

    def __init__(self, *calls):
        self._calls = iter(calls)

    def run(self, job, *_, **__):
        return next(self._calls) if job is Session.call_again else ""


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        (replayed(10), replayed(10.4), "0.050  within the model's error"),
        (replayed(10), replayed(11), "0.050  A is faster by estimate"),
        (replayed(10), replayed(9), "0.050  B is faster by estimate"),
        (replayed(10), rough(11), "0.200  within the model's error"),
        (rough(10), replayed(9), "0.200  within the model's error"),
        (replayed(10), rough(13), "0.200  A is faster by estimate"),
        (replayed(10), rough(5), "0.200  no winner: B's estimate is rough"),
        (rough(5), replayed(10), "0.200  no winner: A's estimate is rough"),
    ],
)
def test_compare_names_a_winner_only_where_the_model_can_tell(capsys, a, b, verdict):
    compare(CASES[:1], Scripted(a), Scripted(b))
    assert capsys.readouterr().out.count(f"+- {verdict}\n") == 2  # the case and the geomean


def test_one_rough_case_makes_the_geomean_rough(capsys):
    calls = replayed(5), rough(5)
    compare(CASES, Scripted(replayed(10), replayed(10)), Scripted(*calls))
    assert "geomean: B/A 0.500 +- 0.200  no winner" in capsys.readouterr().out
    HumanReport(CASES, CHIP).finish([Outcome(emulated=call) for call in calls])
    assert "geomean: estimated 5.00 us +- 20.0%" in capsys.readouterr().out
