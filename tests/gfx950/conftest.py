"""Fixtures for the emulator's own tests. They run on it even where there is a GPU."""

import ctypes
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from torch.utils.cpp_extension import load_inline

from mxfp4_mm.gfx950 import emulate, load_code_object

KERNELS = Path(__file__).with_name("kernels")


class Extension:
    """One file of `kernels/`, built and launched as an entry would do it."""

    def __init__(self, name, folder, *flags):
        path = load_inline(
            name,
            cpp_sources="",
            cuda_sources=(KERNELS / f"{name}.hip").read_text(),
            extra_cuda_cflags=["-fwrapv", *flags],
            extra_include_paths=[str(KERNELS)],
            build_directory=str(folder),
            no_implicit_headers=True,
            is_python_module=False,
        )
        self.library = ctypes.CDLL(path)

    def run(self, kernel, out, inputs, n=0, *, groups=1, threads=64, lds=0):
        pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (out, inputs))
        return self.library[f"run_{kernel}"](*pointers, n, groups, threads, lds)


class Snippets:
    """Pieces of assembly, with semicolons between instructions, that each run as a kernel.

    They own v32 to v95, and s40 to s47, which start as 0. v1 is a lane's offset into 1,024 bytes
    of LDS or of the buffer s[8:11], and v[2:3] is its address in that buffer. `descriptor` sets
    `.amdhsa_` directives.
    """

    def __init__(self, folder, texts, **descriptor):
        self._names = {text: f"snippet{n}" for n, text in enumerate(dict.fromkeys(texts))}
        descriptor = {"float_denorm_mode_32": 3} | descriptor
        directives = "\n".join(f".amdhsa_{name} {value}" for name, value in descriptor.items())
        source = (KERNELS / "snippet.s").read_text().replace("DIRECTIVES", directives)
        for text, name in self._names.items():
            source += "\n".join([f"begin {name}", *text.split(";"), f"finish {name}\n"])
        source += f".amdgpu_metadata\n{self._metadata()}.end_amdgpu_metadata\n"
        (folder / "snippets.s").write_text(source)
        clang = ["clang", "--target=amdgcn-amd-amdhsa", "-mcpu=gfx950", "-c", "snippets.s"]
        for command in (clang, ["ld.lld", "-shared", "snippets.o", "-o", "snippets.co"]):
            subprocess.run([sys.executable, "-m", "ziglang", *command], cwd=folder, check=True)
        self._code = load_code_object(folder / "snippets.co")

    def _metadata(self):
        pointers = [{".offset": at, ".size": 8, ".value_kind": "global_buffer"} for at in (0, 8)]
        notes = {
            ".args": [*pointers, {".offset": 16, ".size": 4, ".value_kind": "by_value"}],
            ".kernarg_segment_size": 20,
            ".kernarg_segment_align": 8,
            ".group_segment_fixed_size": 1024,
            ".private_segment_fixed_size": 0,
            ".wavefront_size": 64,
            ".max_flat_workgroup_size": 1024,
            ".sgpr_count": 48,
            ".vgpr_count": 96,
        }
        kernels = [{".name": it, ".symbol": f"{it}.kd"} | notes for it in self._names.values()]
        document = {"amdhsa.version": [1, 2], "amdhsa.kernels": kernels}
        return yaml.safe_dump(json.loads(json.dumps(document)))  # LLVM reads no YAML aliases

    def run(self, text, registers=None, groups=1, threads=64):
        """`registers` maps a register's number to [threads, anything], for it and those after it.

        Returns v0 to v95 as int32, [threads, 96], in which the first 32 are 0. With no
        `registers`, none is loaded or stored, which is quicker.
        """
        state = torch.zeros(groups * threads, 96, dtype=torch.int32)
        for first, values in (registers or {}).items():
            words = values.reshape(len(state), -1).contiguous().view(torch.int32)
            state[:, first : first + words.shape[1]] = words
        arguments = state, torch.zeros(256, dtype=torch.int32), threads * (registers is not None)
        self._code.launch(self._names[text], groups, threads, arguments)
        return state


@pytest.fixture
def chip():
    torch.manual_seed(0)
    with emulate(instruction_limit=20_000) as chip:
        yield chip


@pytest.fixture
def build(chip, tmp_path):
    return lambda name, *flags: Extension(name, tmp_path, *flags)


@pytest.fixture
def snippets(chip, tmp_path):
    return partial(Snippets, tmp_path)


@pytest.fixture(scope="session")
def minifloats():
    """Each narrow format's values, by code: torch's, or as OCP's specification lists them."""
    sizes = {
        "fp4": [0, 0.5, 1, 1.5, 2, 3, 4, 6],
        "fp6": [n / 8 for n in (*range(16), *range(16, 32, 2), *range(32, 64, 4))],
        "bf6": [n / 16 for n in range(4)] + [n * 2.0**e for e in range(-4, 3) for n in range(4, 8)],
    }
    tables = {name: torch.tensor(it + [-float(x) for x in it]) for name, it in sizes.items()}
    for name, dtype in (("fp8", torch.float8_e4m3fn), ("bf8", torch.float8_e5m2)):
        tables[name] = torch.arange(2**8).byte().view(dtype)
    for name, dtype in (("f16", torch.float16), ("bf16", torch.bfloat16)):
        tables[name] = torch.arange(2**16).short().view(dtype)
    return {name: table.double() for name, table in tables.items()}


@pytest.fixture
def pack():
    def pack(codes, width):
        """Each row's codes in int32 words, from the lowest bit up."""
        bits = (codes[..., None] >> torch.arange(width) & 1).flatten(1)
        bits = torch.nn.functional.pad(bits, (0, -bits.shape[1] % 32))
        return (bits.view(len(codes), -1, 32) << torch.arange(32)).sum(2).int()

    return pack
