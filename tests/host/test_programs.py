"""Ordinary GPU programs, each of which checks itself."""

import runpy
from pathlib import Path

import pytest

from mxfp4_mm.gfx950 import emulate, visible_gpu

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(it, id=it.stem, marks=[pytest.mark.slow] * it.name.startswith("hip"))
        for it in PROGRAMS
    ],
)
def test_a_program_passes(program, capsys):
    with emulate(estimate=True) as chip, visible_gpu():
        runpy.run_path(str(program), run_name="__main__")
    assert (capsys.readouterr().out, chip.faults) == ("ok\n", [])
    if program.stem != "hip_main_transpose":  # its kernel runs in another process
        assert chip.launches
        assert 0 < chip.estimate().microseconds < 1000
