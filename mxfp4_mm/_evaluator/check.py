"""`check`: whether the service would take an entry, found out with no GPU."""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from mxfp4_mm._evaluator import rules, terminal
from mxfp4_mm._evaluator.cases import official_benchmarks, official_tests
from mxfp4_mm._evaluator.chips import ChipKind
from mxfp4_mm._evaluator.session import Session
from mxfp4_mm._evaluator.worker import EntryFailure, Worker

_ONLY_ON_THE_RUNNER = (
    "NotImplementedError: the emulator",
    # What torch.cuda says in a CPU, a CUDA and a ROCm build.
    "Torch not compiled with CUDA enabled",
    "Found no NVIDIA driver",
    "No HIP GPUs are available",
)


def check(entry: Path, timeout: float) -> bool:
    """Print a line a rule, then the command that submits the entry if it keeps them all."""
    if not _step("file and size", _file_breaches(entry)):
        return _refuse()
    source = entry.read_bytes().decode()
    kept = [_step(name, rule(source)) for name, rule in rules.RULES.items()]
    if not all(kept):
        terminal.say("--    gfx950 build: tried once the rules above are kept")
        return _refuse()
    if not _build(entry, timeout):
        return _refuse()
    terminal.say("Submit it with this, then with --mode leaderboard:")
    terminal.say(
        f"popcorn submit --no-tui --leaderboard {rules.LEADERBOARD} --gpu {rules.GPU} "
        f"--mode test {shlex.quote(str(entry))}"
    )
    return True


def _step(name: str, breaches: Iterable[str]) -> bool:
    found = list(breaches)
    terminal.say(f"{'FAIL' if found else 'ok':6}{name}")
    for breach in found:
        terminal.say_indented(breach)
    return not found


def _refuse() -> bool:
    terminal.say("FAILED: mend this before submitting")
    return False


def _file_breaches(entry: Path) -> Iterator[str]:
    if entry.suffix != ".py":
        yield "the name must end in .py: rename the file"
    if (size := entry.stat().st_size) > rules.MAX_BYTES:
        yield f"{size:,} bytes, and the limit is {rules.MAX_BYTES:,}: ship source, not binaries"
        return
    try:
        entry.read_bytes().decode()
    except UnicodeDecodeError as error:
        yield f"byte {error.start} is not UTF-8: save the file as UTF-8"


def _build(entry: Path, timeout: float) -> bool:
    """Call the entry on each official shape, compiling its kernels and executing none."""
    with Worker(entry, ChipKind.COMPILER, timeout) as worker:
        for case in official_tests() + official_benchmarks():
            terminal.progress(f"building for m={case.m} n={case.n} k={case.k}")
            try:
                kernels = worker.run(Session.build, case)
            except EntryFailure as failure:
                if _is_our_limit(str(failure)):
                    terminal.say("--    gfx950 build: not tried, as this entry needs the runner")
                    terminal.say_indented(str(failure))
                    return True
                mend = "mend this; `test --emulate` then also runs the kernels"
                return _step("gfx950 build", [f"for {case.spec}", str(failure), mend])
    return _step(f"gfx950 build (kernels: {kernels})", [])


def _is_our_limit(cause: str) -> bool:
    """Whether the entry stopped at something that the runner has and the emulator lacks."""
    if missing := re.search(r"ModuleNotFoundError: No module named '(\w+)'", cause):
        return missing[1] in rules.RUNNER_MODULES
    return any(text in cause for text in _ONLY_ON_THE_RUNNER)
