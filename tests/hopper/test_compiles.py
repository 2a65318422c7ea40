"""Hopper's kernels compile, which takes no GPU."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import submission
from mxfp4_mm._backends import hopper
from mxfp4_mm._backends.call import Call, Gate, Mixture, Rotation
from mxfp4_mm._backends.hopper.runtime import nvrtc
from mxfp4_mm._backends.plan import Address, Plan
from mxfp4_mm.gfx950 import emulate
from tests.hopper import test_entrys_kernel as entry
from tests.kernels.support import TRITON_KERNELS

PLACES = 132, Address("a"), Address("c")
DENSE = Call(64, 4096, 2048)
GROUPED = DENSE._replace(experts=8, bias=True)
LAYER = Mixture(4, Gate("gelu"), torch.int64, torch.bfloat16, GROUPED._replace(m=0))
CALLS = {  # with the step between the plans that are compiled
    "W4A4 and FP8": (DENSE._replace(exact=False), 1),
    "W4A16": (DENSE._replace(activations="bf16", bias=True), 3),
    "rotated": (DENSE._replace(rotation=Rotation(32, torch.float32)), 4),
    "rotated by 64": (DENSE._replace(rotation=Rotation(64, torch.bfloat16)), 5),
    "rotated by 128": (DENSE._replace(rotation=Rotation(128, torch.float32)), 4),
    "gradient": (DENSE._replace(activations="bf16", transposed=True), 2),
    "grouped gradient": (DENSE._replace(activations="bf16", transposed=True, experts=8), 8),
    "grouped": (GROUPED, 4),
    "layer": (GROUPED._replace(mixture=LAYER), 3),
    "layer's backward pass": (GROUPED._replace(mixture=LAYER, transposed=True), 9),
}


def disassembly(call, plan, folder):
    product = hopper.schedule(call, plan, *PLACES).launches[-1]
    (path := folder / "product.cubin").write_bytes(nvrtc().compile(product.kernel)[0].code)
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", path], text=True)


@pytest.mark.slow
@pytest.mark.parametrize(("call", "step"), CALLS.values(), ids=CALLS)
def test_kernels_compile_and_keep_their_main_loops_in_registers(call, step):
    schedules = (hopper.schedule(call, it, *PLACES) for it in [*hopper.variants(call)][::step])
    kernels = {launch.kernel for schedule in schedules for launch in schedule.launches}
    assert kernels
    for kernel in kernels:
        _, log = nvrtc("--ptxas-options=-v").compile(kernel)
        assert re.findall(r"(\d+) bytes spill stores", log) == ["0"], (kernel, log)
        assert "Performance Loss" not in log, kernel  # such as wgmma made to run one at a time


@pytest.mark.slow
@pytest.mark.parametrize("call", [DENSE, GROUPED], ids=["dense", "grouped"])
@pytest.mark.parametrize("plan", [(16, 128, (2,)), (32, 128, (2,)), (128, 192, (1,))], ids=str)
def test_the_pipelined_kernels_ring_stays_in_uniform_registers(call, plan, tmp_path):
    """A small change can make ptxas move it out, which slowed a layer of experts by up to 12%."""
    code = disassembly(call, Plan("pipelined_bf16", *plan), tmp_path)
    assert "R2UR" not in code[code.index("HGMMA") : code.rindex("HGMMA")]


@pytest.mark.slow
@pytest.mark.parametrize("tile", [(16, 128), (64, 192), (96, 256)], ids=str)
def test_storing_unrounded_rows_does_not_wait_for_the_next_ones(tile, tmp_path):
    """Loads share a scoreboard, so a store that follows new ones would wait for those too."""
    code = disassembly(DENSE._replace(activations="bf16"), Plan("warpgroup", *tile), tmp_path)
    loop = code[code.index("SYNCS.PHASECHK") : code.rindex("STSM")]
    order = " ".join(re.findall(r"\bLDG\b|STSM|SYNCS\.PHASECHK", loop))
    assert "SYNCS.PHASECHK STSM" in order
    assert "SYNCS.PHASECHK LDG" not in order


def test_the_entrys_hip_kernel_compiles_for_hopper():
    (launch,) = entry.schedule(DENSE, entry.plan_of(2, 7), *PLACES).launches
    assert nvrtc().compile(launch.kernel)[0].code.startswith(b"\x7fELF")


@pytest.mark.parametrize("plan", TRITON_KERNELS, ids=str)
def test_the_triton_route_compiles_for_sm90(plan, monkeypatch):
    compiled = []

    def only_compile(kernel, grid):
        return lambda *args, **options: compiled.append(kernel.warmup(*args, grid=grid, **options))

    a, b, scales = submission._trial_inputs(17, 48, 1856, "cpu")
    with emulate(execute=False), monkeypatch.context() as patch:
        driver = triton.runtime.driver.active
        patch.setattr(driver, "get_current_target", lambda: GPUTarget("cuda", 90, 32))
        patch.setattr(driver, "get_current_device", lambda: "sm90")  # Triton's key for its kernels
        patch.setattr(triton.JITFunction, "__getitem__", only_compile)
        plan.launch(SimpleNamespace(arch="sm90"), a, b, scales, a.new_empty(17, 48))
    assert "mma" in compiled[0].asm["ptx"]
    assert all(kernel.asm["cubin"] for kernel in compiled)
