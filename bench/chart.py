"""Draw the bar chart from a saved run of bench.speed. Needs no GPU."""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench._results import CUBLAS, DOT_SCALED, FLOOR, HUMMING, OURS, Results

_COLOURS = {
    FLOOR: "#bbbbbb",
    OURS: "#d55e00",
    HUMMING: "#0072b2",
    CUBLAS: "#56b4e9",
    DOT_SCALED: "#009e73",
}
_UNCUT = _COLOURS.keys() - {DOT_SCALED}


def draw(results: Results, path: Path) -> None:
    labels = [row.label for row in results.rows] + ["geomean"]
    groups = [row.gpu_us for row in results.rows] + [results.geomeans()]
    names = [name for name in _COLOURS if any(name in group for group in groups)]
    # Plain dot_scaled can be ten times slower than the rest, so its bars are cut off.
    top = 1.25 * max(group.get(name, 0) for group in groups for name in _UNCUT)
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    for slot, name in enumerate(names):
        width = 0.88 / len(names)
        offset = (slot - (len(names) - 1) / 2) * width
        times = {at + offset: group[name] for at, group in enumerate(groups) if name in group}
        heights = [min(us, top) for us in times.values()]
        bars = axes.bar(list(times), heights, width, color=_COLOURS[name], label=name)
        texts = [
            f"{us:.1f}" if us <= top else f"{us:.0f}\N{UPWARDS ARROW}" for us in times.values()
        ]
        axes.bar_label(bars, texts, fontsize=6.5, padding=1)
    axes.set_xticks(range(len(labels)), labels, fontsize=9)
    axes.set_xlabel("m x n x k")
    axes.set_ylabel("microseconds (lower is better)")
    axes.set_title(f"{results.gpu}; median of {results.runs}, caches cold", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.01)
    figure.legend(loc="outside lower center", ncols=len(_COLOURS), frameon=False)
    # Text stays text, which keeps the file small; a fixed salt keeps redrawn files equal.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mxfp4-mm"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("json", type=Path, help="the speed.json of a run")
    parser.add_argument("svg", type=Path, help="the file to write")
    arguments = parser.parse_args()
    draw(Results.load(arguments.json), arguments.svg)


if __name__ == "__main__":
    main()
