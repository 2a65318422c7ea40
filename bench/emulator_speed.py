"""How fast the virtual MI355X runs, with all its checks: `python -m bench.emulator_speed`."""

import os
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import reference
import submission
import task
from mxfp4_mm.gfx950 import Chip, emulate

S5 = task.BENCHMARKS[4]


def time_plan(chip: Chip, call: Callable[[], object]) -> tuple[int, float]:
    """The wave-instructions of one call, and the best of three times once it is built."""
    call()
    times = []
    for _ in range(3):
        chip.launches.clear()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return sum(launch.instructions for launch in chip.launches), min(times)


def peak_state_bytes(rows: int) -> int:
    """The most that NumPy and Python hold during a call. torch's tensors are not traced."""
    a, _, _, weights, scales = reference.generate_input(
        rows, S5["n"], S5["k"], S5["seed"], device="cpu"
    )
    plan = submission.candidates("gfx950", S5["m"], S5["n"], S5["k"])[0]
    submission.run(plan, a, weights, scales)
    tracemalloc.start()
    submission.run(plan, a, weights, scales)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def cold_test_run() -> tuple[float, int]:
    """The seconds that `eval.py test` takes from empty caches, and its largest process's bytes."""
    command = [sys.executable, "eval.py", "test", "--emulate"]
    with tempfile.TemporaryDirectory() as cache:
        caches = {"TRITON_CACHE_DIR": cache, "TORCH_EXTENSIONS_DIR": cache}
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | caches, stdout=subprocess.DEVNULL, check=True)
        seconds = time.perf_counter() - start
    return seconds, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss


def main() -> None:
    seconds, peak = cold_test_run()
    print(f"eval.py test from empty caches: {seconds:.0f} s, {peak / 1e9:.2f} GB\n")
    with emulate() as chip:
        a, _, _, weights, scales = reference.generate_input(**S5, device="cpu")
        print(f"S5 {'wave-instructions':>65} {'seconds':>8} {'a second':>11}")
        for plan in submission.candidates("gfx950", S5["m"], S5["n"], S5["k"]):
            count, seconds = time_plan(chip, partial(submission.run, plan, a, weights, scales))
            print(f"{plan!s:<56} {count:>11,} {seconds:>8.2f} {count / seconds:>11,.0f}")
        print()
        for rows in (2 * S5["m"], 20 * S5["m"]):
            print(f"the machine's state at m = {rows}: {peak_state_bytes(rows) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
