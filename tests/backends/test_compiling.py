"""The cache of compiled kernels, and loading ahead. NVRTC needs no GPU."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from mxfp4_mm._backends import files
from mxfp4_mm._backends.compiler import CompileError, Compiler
from mxfp4_mm._backends.hopper.launches import kernel_in
from mxfp4_mm._backends.hopper.runtime import nvrtc
from mxfp4_mm._backends.loader import Loader

KERNEL, OTHER = (kernel_in("combine", CHOICES=count, Weight="float") for count in (1, 2))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MXFP4_MM_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def test_a_cached_kernel_is_not_compiled_again(cache, monkeypatch):
    binary = nvrtc().cached(KERNEL)
    monkeypatch.delattr(Compiler, "compile")
    assert nvrtc().cached(KERNEL) == binary


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-1],
        lambda own, other: own[:999] + bytes([own[999] ^ 1]) + own[1000:],
        lambda own, other: other,
    ],
    ids=["emptied", "cut short", "one bit", "another kernel's"],
)
def test_a_damaged_file_is_compiled_again_and_mended(cache, damage):
    binary = nvrtc().cached(KERNEL)
    (path,) = cache.iterdir()
    nvrtc().cached(OTHER)
    (other,) = set(cache.iterdir()) - {path}
    path.write_bytes(damage(whole := path.read_bytes(), other.read_bytes()))
    assert nvrtc().cached(KERNEL) == binary
    assert path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_only_a_warning(cache):
    cache.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="cannot be written.*MXFP4_MM_CACHE_DIR"):
        assert nvrtc().cached(KERNEL).code


def test_a_failure_quotes_the_compiler(cache):
    with pytest.raises(CompileError, match=r'combine.cu\(\d+\): error: identifier "no_such_type"'):
        nvrtc().cached(kernel_in("combine", CHOICES=1, Weight="no_such_type"))


WRITER = """
import runpy, sys, pathlib
write_whole = runpy.run_path(sys.argv[1])["write_whole"]
while True:
    write_whole(pathlib.Path(sys.argv[2]), sys.argv[3].encode() * 1_000_000)
    print(flush=True)
"""


def test_two_writers_and_a_kill_leave_a_whole_file(tmp_path):
    path, whole = tmp_path / "file", {letter * 1_000_000 for letter in (b"a", b"b")}
    command = [sys.executable, "-c", WRITER, files.__file__, path]
    with (
        subprocess.Popen([*command, "a"], stdout=subprocess.PIPE) as first,
        subprocess.Popen([*command, "b"], stdout=subprocess.PIPE) as second,
    ):
        try:
            for writer in (first, second) * 20:
                writer.stdout.readline()
                assert path.read_bytes() in whole
        finally:
            for writer in first, second:
                os.kill(writer.pid, signal.SIGKILL)
    assert Path(path).read_bytes() in whole


def test_a_call_waits_for_a_kernel_that_is_being_loaded_ahead():
    started, may_end, loads = threading.Event(), threading.Event(), []

    def load(kernel):
        loads.append(kernel)
        started.set(), may_end.wait(60)
        return kernel.function

    loader = Loader(SimpleNamespace(load=load))
    loader.load_ahead(iter([KERNEL, KERNEL]))
    started.wait(60)
    threading.Timer(0.05, may_end.set).start()
    assert loader.function(KERNEL) == "combine"
    loader.wait()
    assert loads == [KERNEL]


def test_a_failure_ahead_is_raised_by_the_call_that_needs_the_kernel():
    loader = Loader(SimpleNamespace(load=lambda kernel: 1 / 0))
    loader.load_ahead(iter([KERNEL]))
    loader.wait()
    with pytest.raises(ZeroDivisionError):
        loader.function(KERNEL)
