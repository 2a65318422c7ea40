"""How fast the virtual MI355X runs, with all its checks: `python -m bench.emulator_speed`."""

import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import reference
import submission
import task
from mxfp4_mm.gfx950 import Chip, emulate

from ._ordinary_kernels import product, softmax

S5 = task.BENCHMARKS[4]


def time_call(chip: Chip, call: Callable[[], object]) -> tuple[int, float]:
    """The wave-instructions of one call, and the least CPU time of three once it is built."""
    call()
    times = []
    for _ in range(3):
        chip.launches.clear()
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return sum(launch.instructions for launch in chip.launches), min(times)


def peak_state_bytes(rows: int) -> tuple[int, int]:
    """The most that NumPy and Python hold during a call, and the size of its result."""
    a, _, _, weights, scales = reference.generate_input(
        rows, S5["n"], S5["k"], S5["seed"], device="cpu"
    )
    plan = submission.candidates("gfx950", S5["m"], S5["n"], S5["k"])[0]
    submission.run(plan, a, weights, scales)
    tracemalloc.start()  # it does not see torch's tensors
    c = submission.run(plan, a, weights, scales)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak, c.nbytes


def main() -> None:
    with emulate() as chip:
        a, _, _, weights, scales = reference.generate_input(**S5, device="cpu")
        calls: dict[str, Callable[[], object]] = {
            "fp16 product, 2,048 cubed": product(2048),
            "softmax, 4,096 squared": softmax(4096),
        }
        for plan in submission.candidates("gfx950", S5["m"], S5["n"], S5["k"]):
            calls[f"S5, {plan}"] = partial(submission.run, plan, a, weights, scales)
        print(f"{'wave-instructions':>86} {'CPU seconds':>11} {'a second':>11}")
        for name, call in calls.items():
            count, seconds = time_call(chip, call)
            print(f"{name:<74} {count:>11,} {seconds:>11.2f} {count / seconds:>11,.0f}")
        print()
        for rows in (2 * S5["m"], 20 * S5["m"]):
            peak, result = peak_state_bytes(rows)
            print(f"at m = {rows}: {peak / 1e6:.0f} MB of state, for a C of {result / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
