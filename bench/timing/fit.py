"""Fit the timing model's constants to times.csv, validate the fit, and draw the plausible sets.

The measured kernels are other people's and are not part of this project. LAUNCHER is a Python file
of yours, whose `launch(row)` runs a row's kernels; it is called inside `emulate()`, for each row
that has no trace in FOLDER yet. With `--validate` it is also given the rows of never_fitted.csv.
"""

import argparse
import csv
import runpy
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from tqdm import tqdm

from bench.timing import rows as table
from bench.timing import traces
from bench.timing.rows import Row
from mxfp4_mm.gfx950._timing.costs import DEFAULT, PLAUSIBLE_FILE, TABLE, Basis, Constant, Costs

FOLDS, SETS = 5, 32
TOLERANCE = 0.005
"""A set fits about as well as the shipped one if its mean error is at most this much larger."""
_NOISE = 0.02  # errors below this count by their square, and larger ones by their size
_PROBE = 0.15  # wide, since a replay's time is not smooth in its constants
_DAMPING = 0.03  # holds a fit's constant in place where the rows say nothing of it
_PULLS = 0.12, 0.09, 0.06, 0.04  # of a drawn value on its constant, slackened until the set fits
_STEPS = 2

Model = Callable[[Costs], np.ndarray]
"""From the constants to each row's estimate."""


class Fitter:
    """Minimises the mean relative error. Slopes cost most, so all fits share one set of them.

    A point holds the logarithm of each constant.
    """

    def __init__(
        self,
        model: Model,
        measured: np.ndarray,
        is_event: np.ndarray,
        constants: Mapping[str, Constant] = TABLE,
    ) -> None:
        self._model, self._measured, self._is_event = model, measured, is_event
        self._names = list(constants)
        self._shipped, self._low, self._high = np.log(
            [(it.value, *it.bounds) for it in constants.values()]
        ).T
        self._fitted = np.array([it.basis is Basis.FITTED for it in constants.values()])
        self._every_row = np.ones(len(measured), bool)
        probes = tqdm(np.eye(len(constants)) * _PROBE, "slopes", disable=None)
        rises = [
            self._errors(self._shipped + it) - self._errors(self._shipped - it) for it in probes
        ]
        self._slopes = np.transpose(rises) / (2 * _PROBE)
        self._shipped_errors = self._errors(self._shipped)

    def fit(self, used: np.ndarray | None = None) -> Costs:
        """The shipped constants, with the fitted ones at their best for the rows that are used."""
        weights = self._weights(self._every_row if used is None else used)
        point, pull = self._shipped, np.full(len(self._names), _DAMPING)
        for step in range(_STEPS):
            errors = self._errors(point) if step else self._shipped_errors
            point = self._step(point, errors, weights, self._fitted, self._shipped, pull)
        return self._costs(point)

    def left_out(self, groups: Sequence[Hashable]) -> np.ndarray:
        """Each row's estimate by a fit that has seen no row of its group."""
        folds, estimates = folds_of(groups, self._is_event), np.zeros(len(groups))
        for fold in tqdm(np.unique(folds), "folds", disable=None):
            estimates[folds == fold] = self._model(self.fit(folds != fold))[folds == fold]
        return estimates

    def plausible_sets(self, seed: int = 0) -> Iterator[Costs]:
        """Draws every constant within its bounds, then moves all just far enough to fit."""
        generator, free = np.random.default_rng(seed), np.ones(len(self._names), bool)
        weights = self._weights(self._every_row)
        allowed = weights @ abs(np.expm1(self._shipped_errors)) + TOLERANCE
        while True:
            drawn = generator.uniform(self._low, self._high)
            point, errors = self._shipped, self._shipped_errors
            for pull in np.outer(_PULLS, 1 / (self._high - self._low)):
                point = self._step(point, errors, weights, free, drawn, pull)
                errors = self._errors(point)
                if weights @ abs(np.expm1(errors)) <= allowed:
                    yield self._costs(point)
                    break

    def _costs(self, point: np.ndarray) -> Costs:
        return dict(zip(self._names, np.exp(point).tolist(), strict=True))

    def _errors(self, point: np.ndarray) -> np.ndarray:
        return np.log(self._model(self._costs(point)) / self._measured)

    def _weights(self, used: np.ndarray) -> np.ndarray:
        """The two timers count alike, although one has ten times the rows."""
        kinds = used & self._is_event, used & ~self._is_event
        return np.mean([kind / kind.sum() for kind in kinds], axis=0)

    def _step(
        self,
        point: np.ndarray,
        errors: np.ndarray,
        weights: np.ndarray,
        free: np.ndarray,
        anchor: np.ndarray,
        pull: np.ndarray,
    ) -> np.ndarray:
        """The best point if the slopes held, with the free constants pulled towards the anchor."""

        def residuals(values: np.ndarray) -> np.ndarray:
            expected = errors + self._slopes[:, free] @ (values - point[free])
            misfit = expected * np.sqrt(weights / np.hypot(expected, _NOISE))
            return np.append(misfit, pull[free] * (values - anchor[free]))

        best, bounds = point.copy(), (self._low[free], self._high[free])
        best[free] = least_squares(residuals, point[free], bounds=bounds).x
        return best


def folds_of(groups: Sequence[Hashable], is_event: np.ndarray) -> np.ndarray:
    """Deals whole groups out in turn, those with the most event rows first."""
    sizes = Counter(groups)
    events = Counter(group for group, event in zip(groups, is_event, strict=True) if event)
    in_turn = sorted(sizes, key=lambda group: (-events[group], -sizes[group]))
    return np.array([in_turn.index(group) % FOLDS for group in groups])


def model_of(rows: Sequence[table.Time], launch: traces.Launcher, folder: Path) -> Model:
    work = [traces.recorded(row, launch, folder) for row in tqdm(rows, "traces", disable=None)]
    return lambda costs: np.array(
        [traces.estimate(*pair, costs) for pair in zip(rows, work, strict=True)]
    )


def validated(rows: Sequence[Row], model: Model, fitter: Fitter) -> list[Row]:
    by_shape = fitter.left_out([row.k for row in rows])
    by_kernel = fitter.left_out([row.kernel for row in rows])
    estimates = np.array([model(DEFAULT), by_shape, by_kernel]).T.round(3).tolist()
    return [
        replace(row, estimated=shipped, shape_left_out=shape, kernel_left_out=kernel)
        for row, (shipped, shape, kernel) in zip(rows, estimates, strict=True)
    ]


def save_sets(sets: Sequence[Costs], path: Path) -> None:
    lines = [list(TABLE), *([f"{costs[name]:.5g}" for name in TABLE] for costs in sets)]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.timing.fit", description=__doc__)
    parser.add_argument("launcher", metavar="LAUNCHER")
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="where traces are kept")
    parser.add_argument(
        "--validate",
        action="store_true",
        help="also rewrite the estimates in both tables, and draw the plausible sets again",
    )
    arguments = parser.parse_args()
    launch, rows = runpy.run_path(arguments.launcher)["launch"], table.load()
    model = model_of(rows, launch, arguments.folder)
    measured, is_event = np.array([(row.measured, row.is_event) for row in rows]).T
    fitter = Fitter(model, measured, is_event.astype(bool))
    for name, value in fitter.fit().items():
        if TABLE[name].basis is Basis.FITTED:
            print(f"{name:<20} {DEFAULT[name]:>8g} in costs.py, {value:>8.4g} by this fit")
    if arguments.validate:
        table.save(validated(rows, model, fitter), table.TABLE)
        checks = table.load_checks()
        estimates = model_of(checks, launch, arguments.folder)(DEFAULT).round(3).tolist()
        pairs = zip(checks, estimates, strict=True)
        table.save([replace(check, estimated=it) for check, it in pairs], table.CHECKS)
        sets = tqdm(islice(fitter.plausible_sets(), SETS), "sets", SETS, disable=None)
        save_sets(list(sets), PLAUSIBLE_FILE)


if __name__ == "__main__":
    main()
