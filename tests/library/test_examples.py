"""The examples, run as their documentation says."""

import re
import subprocess
import sys
from pathlib import Path


def run_example(name, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", f"examples.{name}", *arguments],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_swapping_the_linear_layers_changes_the_output_a_little():
    output = run_example("transformer", "--layers=2", "--width=128", "--batch=2")
    assert 0.01 < float(re.search(r"relative error against bf16: (\S+)", output)[1]) < 0.2
