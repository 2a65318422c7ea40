"""Count the work of every gfx950 plan on the virtual MI355X. Needs no GPU, and gives no times."""

import argparse
import statistics
import sys

import torch

import submission
from mxfp4_mm.gfx950 import emulate
from mxfp4_mm.gfx950._report import summary
from reference import generate_input, ref_kernel
from task import BENCHMARKS


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.counts", description=__doc__).parse_args()
    fewest = []
    for case in BENCHMARKS:
        print("\n{m} x {n} x {k}".format(**case))
        data = a, _, _, b_shuffle, b_scale_sh = generate_input(**case, device="cpu")
        expected, one_launch_counts = ref_kernel(data), []
        for plan in submission.candidates("gfx950", case["m"], case["n"], case["k"]):
            with emulate() as chip:
                if not torch.equal(submission.run(plan, a, b_shuffle, b_scale_sh), expected):
                    sys.exit(f"{plan} differs from the reference")
            print(f"  {plan}\n    {summary(chip.launches)}", flush=True)
            if len(chip.launches) == 1:
                one_launch_counts.append(chip.launches[0].busiest_cu_instructions)
        fewest.append(min(one_launch_counts))
    print(f"\nInstructions on the busiest CU, for the best one-launch plans: {fewest}")
    print(f"Their geomean: {statistics.geometric_mean(fewest):,.0f} (emulated counts, not times)")


if __name__ == "__main__":
    main()
