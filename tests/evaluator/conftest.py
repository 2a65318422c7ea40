import os
import textwrap
from dataclasses import dataclass

import pytest

from mxfp4_mm._evaluator.cli import main

HEADER = """\
#!POPCORN leaderboard amd-mxfp4-mm
#!POPCORN gpu MI355X
from reference import ref_kernel
from task import input_t, output_t
"""


@dataclass
class Run:
    status: int
    out: str
    err: str
    protocol: str

    @property
    def result(self):
        """The protocol as the service reads it: split at the first colon, the last line wins."""
        pairs = (line.partition(":") for line in self.protocol.splitlines())
        return {key.strip(): value.strip() for key, _, value in pairs}


@pytest.fixture
def write_entry(tmp_path):
    def write(body="custom_kernel = ref_kernel", name="entry.py"):
        path = tmp_path / name
        path.write_text(HEADER + textwrap.dedent(body))
        return path

    return write


@pytest.fixture
def write_cases(tmp_path):
    def write(*row_counts, n=64, k=128):
        path = tmp_path / "cases.txt"
        path.write_text("".join(f"m: {m}; n: {n}; k: {k}; seed: 5\n" for m in row_counts))
        return path

    return write


@pytest.fixture
def evaluate(capfd, monkeypatch):
    """Run the command line. As the service does, read its pipe only afterwards."""

    def run(*arguments, service=False):
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)  # a full pipe raises where the real one would hang
        with open(read_end) as pipe, monkeypatch.context() as patch:
            if service:
                patch.setenv("POPCORN_FD", str(write_end))
            try:
                status = main([str(argument) for argument in arguments])
            except SystemExit as exit:
                status = exit.code
            finally:
                os.close(write_end)
            return Run(status, *capfd.readouterr(), pipe.read())

    return run
