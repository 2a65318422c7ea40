"""A damaged file in a cache is built again."""

import shutil
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch.utils import cpp_extension

from mxfp4_mm._evaluator.cli import main
from mxfp4_mm.gfx950 import checked_caches, emulate
from mxfp4_mm.gfx950._host.hip import toolchain

DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "not text": lambda path: path.write_bytes(b"\xff" + path.read_bytes()[1:]),
    "deleted": Path.unlink,
}
ENTRY = """
import ctypes
from reference import ref_kernel
from torch.utils.cpp_extension import load_inline

source = '__global__ void idle() {} extern "C" void run() { idle<<<1, 1>>>(); }'
path = load_inline("idle", "", source, no_implicit_headers=True, is_python_module=False)

def custom_kernel(data):
    ctypes.CDLL(path).run()
    return ref_kernel(data)
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    return tmp_path


def seven(out):
    tl.store(out, 7)


def run_in_triton():
    with emulate():
        triton.jit(seven)[(1,)](out := torch.zeros(1))
    return out.item()


def test_each_file_of_a_triton_kernel_may_be_damaged(cache):
    assert run_in_triton() == 7
    files = sorted(it for it in cache.rglob("*seven*") if it.suffix != ".sha256")
    assert len(files) > 6
    for index, file in enumerate([*files, *cache.rglob("*.hsaco.sha256")]):
        list(DAMAGE.values())[index % len(DAMAGE)](file)
        assert run_in_triton() == 7, file


def test_a_copied_cache_does_not_lean_on_its_source(cache, monkeypatch):
    run_in_triton()
    shutil.copytree(cache / "kernels", cache / "copy")
    for file in (cache / "kernels").rglob("seven.*"):
        file.write_bytes(b"")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache / "copy"))
    assert run_in_triton() == 7


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_hip_build_is_made_again_only_after_damage(cache, chip, damage):
    builds = []

    def make(scratch, _):
        builds.append((scratch / "device.s").write_text("s_nop 0\ns_endpgm"))

    for _ in range(2):
        file = toolchain.cached("recipe", ["device.s"], make) / "device.s"
    DAMAGE[damage](file)
    toolchain.cached("recipe", ["device.s"], make)
    assert (len(builds), file.read_text()) == (2, "s_nop 0\ns_endpgm")


@pytest.mark.parametrize("damage", [*DAMAGE, "lock"])
def test_torchs_own_build_folder_is_emptied_only_after_damage(cache, damage):
    def folder():
        return Path(cpp_extension._get_build_directory("built", False))

    with checked_caches():
        (library := folder() / "built.so").write_bytes(bytes(100))
        with pytest.raises(OSError, match="Could not load"):
            cpp_extension._import_module_from_library("built", str(library.parent), False)
    with checked_caches():
        assert (folder() / "built.so").exists()
    DAMAGE.get(damage, lambda file: file.with_name("lock").touch())(library)
    with checked_caches():
        assert not list(folder().iterdir())


@pytest.mark.slow
def test_an_entry_passes_with_every_file_of_its_caches_damaged(cache):
    (entry := cache / "entry.py").write_text(ENTRY)
    command = ["benchmark", "--emulate", "--shape=1,16,64", f"--submission={entry}"]
    assert main(command) == 0
    for file in cache.glob("*/**/*"):
        if file.is_file() and file.suffix != ".sha256":
            DAMAGE["not text"](file)
    assert main(command) == 0
