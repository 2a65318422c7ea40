"""mxfp4_mm.gemm as a torch op. Tests that take `device` run the kernels; the rest, plain torch."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import mxfp4_mm
from mxfp4_mm import gemm
from mxfp4_mm._backends import sources


@pytest.fixture(params=["plain torch", "kernels"])
def any_device(request):
    return request.getfixturevalue("device") if request.param == "kernels" else "cpu"


@pytest.mark.parametrize("leading", [(), (4,), (2, 1, 2), (0,), (2, 0)])
def test_leading_dimensions_are_kept(operands, any_device, leading):
    arguments, expected = operands(*leading, 512, device=any_device)
    assert torch.equal(gemm(*arguments), expected)
    out = torch.full_like(expected, torch.nan)
    assert gemm(*arguments, out=out) is out
    assert torch.equal(out, expected)


def test_cpu_tensors_reach_the_kernels_only_inside_emulate(operands):
    pytest.importorskip("ziglang", reason="the emulator builds C++ with ziglang")
    arguments, expected = operands(4, 512)
    with mxfp4_mm.gfx950.emulate() as chip:
        gemm(*arguments)
        chip.launches.clear()
        assert torch.equal(gemm(*arguments), expected)
    assert torch.equal(gemm(*arguments), expected)
    (launch,) = chip.launches
    assert launch.kernel.startswith("split_k<")


def test_a_kernel_that_does_not_compile_is_an_error_that_quotes_the_compiler(operands, monkeypatch):
    text_of = sources.text_of
    monkeypatch.setattr(sources, "text_of", lambda file: text_of(file) + "\n#error no such luck")
    arguments, _ = operands(4, 512)
    with mxfp4_mm.gfx950.emulate(), pytest.raises(RuntimeError, match=r"(?s)compile.*no such luck"):
        gemm(*arguments)


def test_a_nan_weight_makes_only_its_own_column_nan(any_device):
    a, weight = (torch.ones(rows, 512, dtype=torch.bfloat16, device=any_device) for rows in (4, 64))
    weight[5, 100] = torch.nan
    c = gemm(a, *mxfp4_mm.pack_weights(weight))
    assert c[:, 5].isnan().all()
    assert (c == 512).sum() == 4 * 63


def test_native_dtypes_and_strided_batches(operands, any_device):
    (a, codes, scales), expected = operands(2, 2, 512, device=any_device)
    weights = codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    assert torch.equal(gemm(a.transpose(0, 1), *weights), expected.transpose(0, 1))


@pytest.mark.parametrize("start", [1, 64])
@pytest.mark.parametrize("row_pitch", [64, 100])
def test_out_may_be_any_view_and_its_surroundings_are_kept(operands, any_device, start, row_pitch):
    arguments, expected = operands(4, 512, device=any_device)
    buffer, wanted = (expected.new_full((600,), 7) for _ in range(2))
    wanted.as_strided((4, 64), (row_pitch, 1), start).copy_(expected)
    gemm(*arguments, out=buffer.as_strided((4, 64), (row_pitch, 1), start))
    assert torch.equal(buffer, wanted)


def test_out_may_be_the_input(operands, any_device):
    (a, *weights), expected = operands(4, 512, n=512, device=any_device)
    assert torch.equal(gemm(a, *weights, out=a), expected)


@pytest.mark.parametrize("start", [0, 512])
def test_out_may_overlap_the_input_through_another_storage(operands, any_device, start):
    (a, *weights), expected = operands(4, 512, n=512, device=any_device)
    memory = torch.cat([a.flatten(), a[0]])
    out = torch.from_dlpack(memory[start : start + a.numel()]).view_as(a)
    assert torch.equal(gemm(memory[: a.numel()].view_as(a), *weights, out=out), expected)


def test_the_bias_is_added_to_the_rounded_product_even_if_it_lies_in_out(operands, any_device):
    arguments, product = operands(2, 2, 512, device=any_device)
    bias = torch.linspace(-9, 9, 128, device=any_device).bfloat16()[::2].requires_grad_()
    expected = product + bias.detach()
    c = gemm(*arguments, bias=bias)
    assert torch.equal(c, expected)
    out = bias.detach().repeat(2, 2, 1)
    assert torch.equal(gemm(*arguments, bias=torch.from_dlpack(out[0, 0]), out=out), expected)


def test_exact_changes_nothing_on_a_cpu(operands):
    arguments, expected = operands(4, 512)
    assert torch.equal(gemm(*arguments, exact=False), expected)


def test_autograd_notices_that_out_was_overwritten(operands, any_device):
    arguments, out = operands(4, 512, device=any_device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    gemm(*arguments, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("way", ["eager", "compiled", "out"])
def test_gradients_pass_straight_through_the_rounding(operands, any_device, way):
    (a, b, scales), expected = operands(2, 2, 512, device=any_device)
    bias = torch.zeros_like(expected[0, 0], requires_grad=True)
    multiply = (
        torch.compile(gemm, backend="aot_eager", fullgraph=True) if way == "compiled" else gemm
    )
    out = torch.empty_like(expected) if way == "out" else None
    c = multiply(a.requires_grad_(), b, scales, bias=bias, out=out)
    assert torch.equal(c, expected)
    dc = torch.arange(c.numel(), device=c.device).remainder(3).bfloat16().view_as(c)
    c.backward(dc)
    plain = mxfp4_mm.unshuffle_weight(b), mxfp4_mm.unshuffle_scales(scales, 64, 512)
    weights = mxfp4_mm.dequantize(*plain, dtype=torch.float64)
    assert torch.equal(a.grad, (dc.double() @ weights).bfloat16())
    assert torch.equal(bias.grad, dc.sum((0, 1)))


def test_threads_may_share_a_shapes_first_call(operands, device):
    cases = [operands(4, 512, n=48, device=device, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: gemm(*case[0]), cases))
    for result, (_, expected) in zip(results, cases, strict=True):
        assert torch.equal(result, expected)


def test_opcheck(operands, any_device):
    arguments, expected = operands(2, 2, 512, device=any_device)
    for op, more in ((torch.ops.mxfp4_mm.gemm, ()), (torch.ops.mxfp4_mm.gemm_out, (expected,))):
        for options in ((), (expected[0, 0].clone(), "mxfp4", False)):
            report = torch.library.opcheck(op.default, (*arguments, *more, *options))
            assert set(report.values()) == {"SUCCESS"}


# torch's own modules warn about one another when Inductor is imported.
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("leading", [(), (2,)])
def test_one_full_graph_serves_every_m(operands, any_device, leading):
    def both_forms(a, b_shuffle, b_scale_sh, out):
        gemm(a, b_shuffle, b_scale_sh, out=out)
        return gemm(a, b_shuffle, b_scale_sh)

    torch.compiler.reset()
    inductor = CompileCounterWithBackend("inductor")
    compiled = torch.compile(both_forms, backend=inductor, fullgraph=True, dynamic=True)
    for m in (3, 4):
        arguments, expected = operands(*leading, m, 512, device=any_device)
        out = torch.zeros_like(expected)
        assert torch.equal(compiled(*arguments, out), expected)
        assert torch.equal(out, expected)
    assert inductor.frame_count == 1


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("a", lambda a: a.half(), TypeError, "a has dtype torch.float16; it must be"),
        ("a", lambda a: a[0, 0], ValueError, r"a has shape \[\]"),
        ("a", lambda a: a[:, :96], ValueError, "k must be a multiple of 64"),
        ("a", lambda a: a[:, :256], ValueError, r"b_shuffle has shape \[64, 256\]"),
        ("b_shuffle", lambda b: b.to("meta"), ValueError, "b_shuffle is on meta"),
        ("b_scale_sh", lambda scales: scales[:64], ValueError, "b_scale_sh has shape"),
        ("a", lambda a: a.float().numpy(), TypeError, "a is a ndarray; it must be a torch.Tensor"),
        ("b_shuffle", lambda b: None, TypeError, "b_shuffle is a NoneType"),
        ("bias", lambda bias: bias.tolist(), TypeError, "bias is a list"),
        ("bias", lambda bias: bias.float(), TypeError, "bias has dtype torch.float32"),
        ("bias", lambda bias: bias[:1], ValueError, r"bias has shape \[1\]; it must be \[64\]"),
        ("bias", lambda bias: bias.to("meta"), ValueError, "bias is on meta"),
        ("activations", lambda _: "fp8", ValueError, "activations is 'fp8'"),
        ("activations", lambda _: torch.bfloat16, ValueError, "activations is torch.bfloat16"),
        ("exact", lambda _: "no", TypeError, "exact is 'no'"),
        ("out", lambda out: out.float(), TypeError, "out has dtype torch.float32"),
        ("out", lambda out: out.T, ValueError, r"out has shape \[64, 4\]; it must be \[4, 64\]"),
        ("out", lambda out: out.to("meta"), ValueError, "out is on meta"),
        ("out", lambda out: out.detach().requires_grad_(), ValueError, "out requires a gradient"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(operands, name, spoil, error, message):
    (a, b_shuffle, b_scale_sh), expected = operands(4, 512)
    arguments = {"a": a, "b_shuffle": b_shuffle, "b_scale_sh": b_scale_sh}
    out = torch.zeros_like(expected)
    arguments |= {"out": out, "bias": expected[0], "activations": "mxfp4", "exact": True}
    arguments[name] = spoil(arguments[name])
    with pytest.raises(error, match=message):
        gemm(**arguments)
    assert not out.any()


def test_a_submission_in_the_users_folder_is_not_run(tmp_path):
    for name in ("submission", "task", "reference"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong file ran')")
    program = f"""
import sys
sys.path.append({str(Path(mxfp4_mm.__file__).parents[1])!r})
import mxfp4_mm, torch
ones = torch.ones(16, 64, dtype=torch.bfloat16)
print(mxfp4_mm.gemm(ones, *mxfp4_mm.pack_weights(ones)).unique().item())
print(mxfp4_mm.gfx950.KernelFault.__name__)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["64.0", "KernelFault"], done.stderr


@pytest.mark.parametrize("width", [16, 32, 64, 128, 384])
def test_a_rotation_comes_before_the_rounding_and_has_gradients(operands, any_device, width):
    (a, b, scales), _ = operands(2, 3, 384, device=any_device)
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randint(-300, 300, (width, width), generator=generator).to(a.device).float()
    a = a.round().requires_grad_()  # whole numbers, so that the rotation's sums are exact
    rotated = (a.double().view(-1, width) @ matrix.requires_grad_().double()).bfloat16().view_as(a)
    c, expected = gemm(a, b, scales, rotation=matrix), gemm(rotated, b, scales)
    assert torch.equal(c, expected)
    got, wanted = (torch.autograd.grad(it.sum(), (a, matrix)) for it in (c, expected))
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("shape", [(32, 64), (48, 48), (32,), (0, 0)], ids=str)
def test_a_rotation_must_be_square_and_divide_k(operands, shape):
    with pytest.raises(ValueError, match=r"rotation has shape .* square.* divides k = 512"):
        gemm(*operands(4, 512)[0], rotation=torch.ones(shape))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_second_derivatives_pass_and_forward_mode_is_refused(operands):
    (a, *weights), expected = operands(4, 512)
    dc = torch.ones_like(expected, requires_grad=True)
    (da,) = torch.autograd.grad(gemm(a.requires_grad_(), *weights), a, dc, create_graph=True)
    (second,) = torch.autograd.grad(da, dc, a)
    assert torch.equal(second, gemm(a, *weights, activations="bf16"))
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="a has a tangent"):
        gemm(forward_ad.make_dual(a.detach(), a.detach()), *weights)
