"""The HIP runtime as launchers use it, and the checks that hold for it."""

import ctypes

import pytest
import torch

from mxfp4_mm.gfx950 import KernelFault

PRELOAD = "-mllvm -amdgpu-kernarg-preload-count=4"


@pytest.fixture
def hip(build):
    return build("runtime.hip", PRELOAD)


def zeros(count):
    return torch.zeros(count, dtype=torch.int32, device="cuda")


def test_preloaded_arguments_and_an_end_pointer(chip, hip):
    x = zeros(8)
    assert hip.run_count_up(x, x.data_ptr() + 32, 0) == 0
    assert x.tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert ".amdhsa_user_sgpr_kernarg_preload_length 4" in chip.launches[0].assembly


def test_taking_a_views_address_does_not_shrink_the_tensor(hip):
    x = zeros(8)
    start = x.data_ptr()
    assert x[:4].data_ptr() == start
    x[2:3].data_ptr()
    hip.run_count_up(start + 8, start + 32, 0)
    assert x.tolist() == [0, 0, 1, 2, 3, 4, 5, 6]


def test_a_view_alone_keeps_its_bounds(hip):
    x = zeros(8)
    table = torch.tensor([x[:4].data_ptr() + 16])
    with pytest.raises(KernelFault, match="spans 16 bytes"):
        hip.run_follow(table, 1)


def test_neighbouring_views_can_be_compared(hip):
    x = zeros(4)
    hip.run_count_up(x[:2], x[2:], 0)
    assert x.tolist() == [1, 2, 0, 0]


def test_an_address_that_python_never_took_is_found(hip):
    x = zeros(4)
    start = x.numpy().ctypes.data
    hip.run_count_up(start, start + 16, 0)
    assert x.tolist() == [1, 2, 3, 4]


def test_pointers_inside_a_tensor(hip):
    rows = [zeros(1), zeros(1)]
    table = torch.tensor([row.data_ptr() for row in rows])
    hip.run_follow(table, 2)
    assert torch.cat(rows).tolist() == [7, 8]


def test_memset_fills_a_tensor(hip):
    x = zeros(3)
    assert hip.fill(x, 8) == 0
    assert x.tolist() == [0x01010101, 0x01010101, 0]


@pytest.mark.parametrize(("count", "kind"), [(4, "write to an input"), (1 << 30, "out of bounds")])
def test_a_wrong_memset_is_a_fault_and_writes_nothing(chip, hip, count, kind):
    x = zeros(3)
    chip.protect(A=x)
    with pytest.raises(KernelFault, match="hipMemset writes") as caught:
        hip.fill(x, count)
    assert (caught.value.kind, caught.value.tensor) == (kind, "A")
    assert chip.faults == [caught.value]
    assert not x.any()


def test_an_allocation_has_bounds_until_it_is_freed(hip):
    out = zeros(8)
    assert hip.use_workspace(out, 3, 0) == 0
    assert out.tolist() == [1, 2, 3, 0, 0, 0, 0, 0]
    with pytest.raises(KernelFault, match="spans 32 bytes"):
        hip.use_workspace(out, 9, 0)
    with pytest.raises(KernelFault, match="out of bounds"):
        hip.use_workspace(out, 3, 1)


def test_device_variables_last_from_launch_to_launch(hip):
    out = zeros(4)
    calls = hip.run_look_up(out, 9)
    assert hip.run_look_up(out, 30) == calls + 1
    assert (out - 100 * calls).tolist() == [1, 2, 30, 4]


def test_a_workgroup_votes(hip):
    hip.run_vote(count := zeros(1))
    assert count.item() == 64


def test_printf(hip, capsys):
    hip.run_talk(2)
    assert capsys.readouterr().out == (
        "lane 0 of 1099511627776:  0.00%\nlane 1 of 1099511627776:  0.25%\n"
    )


def test_a_failed_assertion_gives_its_text_after_the_output(chip, hip, capsys):
    with pytest.raises(KernelFault, match=r"assertion `threadIdx\.x < limit' failed"):
        hip.run_talk(1)
    assert "threadIdx.x < limit" in str(chip.faults[0])
    assert "lane 1" in capsys.readouterr().out


@pytest.mark.parametrize("compiler", ["", "zig"])
def test_selectors_of_scales_and_of_converts_pick_their_bytes(build, monkeypatch, compiler):
    if compiler:
        monkeypatch.setenv("MXFP4_MM_HIP_COMPILER", compiler)
    hip = build("runtime.hip", PRELOAD)
    out = torch.zeros(256)
    hip.run_select_scale(out, int.from_bytes([127, 128, 120, 129], "little"))
    assert out.eq(128 * 2 * 4).all()
    hip.run_select_byte(out, int.from_bytes([1, 2, 3, 4], "little"))
    assert out[:8].tolist() == [0.5, 1, 1.5, 2, 1, 2, 3, 4]


def test_a_captured_launch_runs_only_when_replayed(hip):
    x = zeros(2)
    assert hip.replay_twice(x, x.data_ptr() + 8) == 0
    assert x.tolist() == [2, 4]


def test_attributes(hip):
    facts, architecture = torch.zeros(5, dtype=torch.int64), ctypes.create_string_buffer(256)
    assert hip.describe(facts, architecture) == 0
    assert (architecture.value, facts.tolist()) == (b"gfx950", [256, 163840, 64, 1024, 2])


def test_a_kernel_cannot_reach_host_memory(served, hip):
    x = torch.zeros(2, dtype=torch.int32)
    with pytest.raises(KernelFault, match="argument 0 points to host memory"):
        hip.run_count_up(x, x.data_ptr() + 8, 0)
    pinned = x.pin_memory()
    hip.run_count_up(pinned, pinned.data_ptr() + 8, 0)
    assert pinned.tolist() == [1, 2]


def test_torchs_graph_captures_only_launches_on_its_stream(served, hip):
    captured, direct, graph = zeros(1), zeros(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        hip.run_count_up(captured, captured.data_ptr() + 4, torch.cuda.current_stream().cuda_stream)
        hip.run_count_up(direct, direct.data_ptr() + 4, 0)
    assert (captured.item(), direct.item()) == (0, 1)
    graph.replay()
    graph.replay()
    assert (captured.item(), direct.item()) == (2, 1)
