"""A run of bench.speed: its JSON file and its table."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean

OURS, GEMM, FLOOR = "custom_kernel", "mxfp4_mm.gemm", "floor"
PEERS = CUBLAS, HUMMING, DOT_SCALED = "cuBLAS bf16", "Humming", "Triton dot_scaled"
TUNED, FP8, W4A16 = "tuned", "exact=False", "W4A16"
HUMMING_FP8 = "Humming W4A8"
MISSING = "missing"

_LABEL_WIDTH = 20


@dataclass
class Row:
    """One shape. A contender is in `gpu_us`, or in `untimed` with the reason."""

    label: str
    plan: str = ""
    gpu_us: dict[str, float] = field(default_factory=dict)
    host_us: dict[str, float] = field(default_factory=dict)
    untimed: dict[str, str] = field(default_factory=dict)

    @property
    def m(self) -> int:
        return int(self.label.split()[0])

    def ratios(self) -> dict[str, float]:
        """Our time over the fastest peer's and over the floor's, where those were timed."""
        peer_times = [self.gpu_us[name] for name in PEERS if name in self.gpu_us]
        baselines = {"/ peer": min(peer_times, default=None), "/ floor": self.gpu_us.get(FLOOR)}
        ours = self.gpu_us.get(OURS, self.gpu_us.get(GEMM))
        return {name: ours / time for name, time in baselines.items() if ours and time}

    def cells(self) -> dict[str, float]:
        """The row's figures by column heading."""
        return self.gpu_us | self.ratios() | {f"host {x}": us for x, us in self.host_us.items()}


@dataclass
class Results:
    gpu: str
    runs: int
    contenders: list[str]
    rows: list[Row]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_bytes())
        return cls(**saved | {"rows": [Row(**row) for row in saved["rows"]]})

    def geomeans(self) -> dict[str, float]:
        """The geometric mean of each column that has a figure for every shape."""
        rows = [row.cells() for row in self.rows]
        complete = [name for name in rows[0] if all(name in row for row in rows)]
        return {name: geometric_mean(row[name] for row in rows) for name in complete}

    def table(self) -> str:
        headings = dict.fromkeys(self.contenders + [x for row in self.rows for x in row.cells()])

        def line(label: str, texts: dict[str, str]) -> str:
            cells = (texts.get(name, "-").rjust(max(len(name), 7)) for name in headings)
            return "  ".join([label.ljust(_LABEL_WIDTH), *cells])

        def formatted(figures: dict[str, float]) -> dict[str, str]:
            return {name: f"{figure:.2f}" for name, figure in figures.items()}

        lines = [
            f"{self.gpu}; microseconds, median of {self.runs}, caches cold",
            "/ peer: the first column over the fastest peer; host: the caller's time per call",
            line("m x n x k", {name: name for name in headings}),
        ]
        notes = []
        for row in self.rows:
            failures = {name: why for name, why in row.untimed.items() if why != MISSING}
            states = row.untimed | dict.fromkeys(failures, "FAILED")
            lines.append(line(row.label, formatted(row.cells()) | states))
            notes += [f"{row.label}: {name} failed: {why}" for name, why in failures.items()]
        return "\n".join([*lines, line("geomean", formatted(self.geomeans())), *notes])
