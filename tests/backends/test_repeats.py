"""The short way, on CPU tensors, with a launcher that only notes its addresses."""

import gc
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import BaseTorchFunctionMode

from mxfp4_mm import gemm
from mxfp4_mm._backends.gpu import Gpu
from mxfp4_mm._backends.repeats import Repeats
from mxfp4_mm._ops import operation
from tests.kernels.support import ones

M, N, K = 6, 64, 512
RUNTIME = SimpleNamespace(
    current_device=lambda: 0,
    index=0,
    empty=lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
)


def bf16(*shape, **options):
    return torch.zeros(shape, dtype=torch.bfloat16, **options)


class Subclass(torch.Tensor):
    pass


class Kept:
    """A table with one launch in it. Calling this repeats that, with some tensors changed."""

    def __init__(self, out=None):
        a, b, scales = ones(M, N, K, "cpu")
        self.tensors = {"a": a, "b": b, "scales": scales, "bias": bf16(N), "out": out}
        self.repeats, self.launches = Repeats(), []
        tensors = [*self.tensors.values()]
        self.keep("options", tensors)

    def keep(self, options, tensors, times=2):
        for _ in range(times):
            self.repeats.keep(options, tensors, bf16(M, N), RUNTIME, self.launches.append)

    def __call__(self, options="options", **changes):
        return self.repeats.run(options, [*(self.tensors | changes).values()])


def test_a_call_gets_its_own_addresses():
    kept, bias = Kept(), bf16(N)
    a, b, scales = ones(M, N, K, "cpu")
    c = kept(a=a, b=b, scales=scales, bias=bias)
    assert (c.shape, c.dtype) == ((M, N), torch.bfloat16)
    assert kept.launches == [[x.data_ptr() for x in (a, b, scales, bias, c)]]
    kept.repeats.forget()
    assert kept() is None


def test_sizes_that_come_by_once_leave_no_garbage_and_push_nothing_out():
    kept = Kept()
    tensors, before = [*kept.tensors.values()], len(gc.get_objects())
    for options in range(5000):
        kept.keep(options, tensors, times=1)
    assert len(gc.get_objects()) < before + 100
    assert kept(options) is None
    assert kept() is not None


def test_out_is_returned_and_counts_as_written():
    kept, out = Kept(bf16(M, N)), bf16(M, N)
    assert kept(out=out) is out
    assert (kept.launches[0][-1], out._version) == (out.data_ptr(), 1)


def test_unusual_arguments_go_the_long_way():
    kept, shared = Kept(bf16(M, N)), bf16(M, N)
    a, b, scales = [*kept.tensors.values()][:3]
    for changes in [
        *({"a": x} for x in (a[1:], a.half(), a.view(2 * M, -1), a[:0], a[0, 0], a.to("meta"))),
        *({"a": x} for x in (a.T.contiguous().T, bf16(M * K + 1)[1:].view(M, K), a._neg_view())),
        *({"a": x} for x in (a.as_subclass(Subclass), a.to_sparse(), a.tolist(), None)),
        *({"b": x} for x in (b[:32], b.view(torch.int8), b.view(-1), b.to("meta"))),
        *({"scales": x} for x in (scales[:32], scales.view(torch.int8), scales.to("meta"))),
        *({"bias": x} for x in (bf16(N + 8), bf16(1, N), bf16(2 * N)[::2], 1.0, None)),
        *({"out": x} for x in (bf16(N, M), bf16(N, M).T, shared.float(), shared.to("meta"))),
        *({name: x.clone().requires_grad_()} for name, x in (("a", a), ("out", shared))),
        {"out": a.view(-1)[-M * N :].view(M, N)},
        {"out": shared, "bias": shared[-1]},
        *({"options": options} for options in ("others", [])),
    ]:
        assert kept(**changes) is None, changes
    assert not kept.launches
    assert kept() is not None


def test_whatever_watches_ops_sees_the_long_way(monkeypatch):
    kept, taken = Kept(), []
    tensors, gemm_like = [*kept.tensors.values()], operation.Operation((), None, None)
    kept.keep((gemm_like, ()), tensors)
    monkeypatch.setattr(operation, "real_repeats", kept.repeats)

    def call(x=None):
        taken.append(gemm_like.eagerly(tensors, ()) is not None)
        return x

    watchers = BaseTorchFunctionMode(), FakeTensorMode(), torch.autograd.profiler.profile()
    for watcher in *watchers, torch.autograd.forward_ad.dual_level(), nullcontext():
        with watcher:
            call()
    torch.vmap(call)(torch.zeros(2))
    assert taken == [False, False, False, False, True, False]


def test_a_tensor_that_needs_a_gradient_goes_the_short_way_only_without_grad_mode():
    kept, bias = Kept(), bf16(N, requires_grad=True)
    tensors = [*(kept.tensors | {"bias": bias}).values()]
    kept.keep("options", tensors)
    assert kept(bias=bias) is None
    with torch.no_grad():
        assert kept(bias=bias) is not None


@pytest.mark.parametrize("k", [512, 8192], ids=["whole", "split"])
def test_a_repeated_gemm_takes_it_on_either_chip(device, monkeypatch, k):
    a, *weights = ones(4, 64, k, device)
    gemm(a, *weights), gemm(a, *weights)
    monkeypatch.delattr(Gpu, "run")
    assert gemm(2 * a, *(x.clone() for x in weights)).unique().tolist() == [2 * k]


def test_layers_of_one_shape_that_take_turns_each_get_their_own_weights(device):
    a, codes, scales = ones(4, 64, 512, device)
    layers, out = [(codes, scales + power) for power in range(3)], a.new_empty(4, 64)
    results = [gemm(a, *weights, out=out).unique().item() for weights in layers * 3]
    assert results == [512, 1024, 2048] * 3
