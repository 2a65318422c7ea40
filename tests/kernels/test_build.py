"""Building the C++ kernels: killed, failed, and as the runner does it."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension
from torch.utils.hipify import hipify_python

import submission
from mxfp4_mm.gfx950 import emulate
from scripts.paste_kernel import with_current_kernel
from tests.kernels.support import ones

# Takes the lock that torch's builder takes, in the same way, and then stands in for the compiler.
BUILD = """
import sys, time
from torch.utils import cpp_extension, file_baton
import submission
from mxfp4_mm.gfx950 import emulate

with emulate():
    build = cpp_extension.load_inline

    def load_inline(**options):
        baton = file_baton.FileBaton(options["build_directory"] + "/lock")
        if not baton.try_acquire():
            baton.wait()
        print("building", flush=True)
        time.sleep(float(sys.argv[1]))
        return build(**options)

    cpp_extension.load_inline = load_inline
    submission._hip_launcher()
"""


def test_a_killed_build_does_not_hang_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.chdir(Path(submission.__file__).parent)
    with subprocess.Popen([sys.executable, "-c", BUILD, "600"], stdout=subprocess.PIPE) as first:
        started = first.stdout.readline()
        first.kill()
    assert started == b"building\n"
    assert list(tmp_path.glob("*/lock"))
    subprocess.run([sys.executable, "-c", BUILD, "0"], check=True, timeout=120)


@pytest.mark.gpu
def test_the_entry_builds_after_a_real_build_was_killed(tmp_path, monkeypatch):
    if not torch.version.hip:
        pytest.skip("needs an AMD MI355X, the only GPU for which the entry builds C++")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    command = [sys.executable, "-E", submission.__file__]
    with subprocess.Popen(command, start_new_session=True) as first:
        while first.poll() is None and not list(tmp_path.glob("cache/*/build.ninja")):
            time.sleep(0.05)
        time.sleep(1)
        os.killpg(first.pid, signal.SIGKILL)
    assert not list(tmp_path.glob("cache/*/*.so"))
    subprocess.run(command, check=True, timeout=120)
    assert list(tmp_path.glob("cache/*/*.so"))


@pytest.mark.parametrize("chosen", [None, "gfx942;gfx950"])
def test_a_failed_build_leaves_the_triton_plans(monkeypatch, chosen):
    def fail(**options):
        raise RuntimeError(f"no compiler for {os.environ['PYTORCH_ROCM_ARCH']}!")

    monkeypatch.delenv("PYTORCH_ROCM_ARCH", raising=False)
    if chosen:
        monkeypatch.setenv("PYTORCH_ROCM_ARCH", chosen)
    a, *weights = ones(4, 64, 512, "cpu")
    with emulate(), monkeypatch.context() as patch:
        environment = dict(os.environ)
        submission._hip_launcher.cache_clear()
        patch.setattr(cpp_extension, "load_inline", fail)
        with pytest.warns(UserWarning, match="did not build.*no compiler for gfx950!"):
            c = submission.custom_kernel((a, None, None, *weights))
        assert dict(os.environ) == environment
    assert torch.equal(c, torch.full_like(c, 512))


def test_hipify_leaves_the_hip_source_as_it_is(tmp_path):
    """On ROCm, load_inline always rewrites its source with hipify; the offline build does not."""
    source = tmp_path / "cuda.cu"
    source.write_text(submission._HIP_SOURCE)
    results = hipify_python.hipify(
        str(tmp_path), output_directory=str(tmp_path), extra_files=[str(source)],
        is_pytorch_extension=True, hipify_extra_files_only=True,
    )  # fmt: skip
    assert Path(results[str(source)].hipified_path).read_text().endswith(source.read_text())


LONE_COPY = """
import sys
sys.modules["mxfp4_mm"] = None
import submission, torch
for m in (4, 64):
    print(*submission.candidates("sm90", m, 64, 2048), sep="\\n")
    if torch.cuda.is_available():
        a, b, scales = submission._trial_inputs(m, 64, 2048, "cuda")
        c = submission.custom_kernel((a, None, None, b, scales))
        assert torch.equal(c, submission._plain_product(a, b, scales))
"""


def test_a_lone_copy_has_its_triton_plans_on_hopper(tmp_path):
    shutil.copy(submission.__file__, tmp_path)
    command = [sys.executable, "-c", LONE_COPY]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {line.split()[0] for line in done.stdout.splitlines()} == {"Triton"}


def test_the_entrys_copy_of_the_kernel_is_current():
    entry = Path(submission.__file__).read_text()
    assert with_current_kernel(entry) == entry, "run `make entry`"
    assert with_current_kernel(entry.replace("MOST_SPLITS = 8", "MOST_SPLITS = 7")) == entry
