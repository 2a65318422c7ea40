"""Estimate each of the entry's plans on the six benchmarks, under every plausible set of constants.

It needs no GPU. For each plan it prints the ranked estimate, its range, and under how many of the
sets it is the fastest. The scores at the end let the tuner choose afresh under each set.
"""

import argparse
import sys

import numpy as np
import torch

import submission
from mxfp4_mm.gfx950 import emulate, hip_compiler
from reference import generate_input, ref_kernel
from task import BENCHMARKS, TestSpec

_FAMILIES = {"The entry": "", "Its HIP plans alone": "C++", "Its Triton plans alone": "Triton"}


def ranked_times(case: TestSpec) -> dict[str, np.ndarray]:
    """By plan: under the shipped constants, and then under each plausible set."""
    data = a, _, _, b_shuffle, b_scale_sh = generate_input(**case, device="cpu")
    expected, times = ref_kernel(data), {}
    for plan in submission.candidates("gfx950", case["m"], case["n"], case["k"]):
        with emulate() as chip:
            if not torch.equal(submission.run(plan, a, b_shuffle, b_scale_sh), expected):
                sys.exit(f"{plan} differs from the reference")
        estimates = (estimate := chip.estimate(), *estimate.alternatives)
        times[str(plan)] = np.array([each.ranked_microseconds for each in estimates])
    return times


def _with_range(times: np.ndarray) -> str:
    return f"{times[0]:5.2f} ({times.min():5.2f} to {times.max():5.2f})"


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.sensitivity", description=__doc__).parse_args()
    print(f"Estimated ranked microseconds, not measured; HIP: {hip_compiler()}")
    cases = []
    for case in BENCHMARKS:
        print("\n{m} x {n} x {k}".format(**case))
        cases.append(times := ranked_times(case))
        wins = np.bincount(np.argmin([*times.values()], axis=0)[1:], minlength=len(times))
        for (plan, own), count in zip(times.items(), wins, strict=True):
            print(f"  {_with_range(own)}  fastest under {count:2}  {plan}", flush=True)
    print()
    for name, prefix in _FAMILIES.items():
        best = [
            np.min([own for plan, own in times.items() if plan.startswith(prefix)], axis=0)
            for times in cases
        ]
        print(f"{name:<24}{_with_range(np.exp(np.log(best).mean(axis=0)))}")


if __name__ == "__main__":
    main()
