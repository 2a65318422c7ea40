"""The table of kept launches, built for the CPU, with a launcher that only notes its call."""

import ctypes
from collections import namedtuple
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import BaseTorchFunctionMode
from torch.utils import cpp_extension

from mxfp4_mm._hopper import plans, shortcuts
from tests.kernels.support import ones

pytestmark = pytest.mark.slow

Call = namedtuple("Call", "a b scales c bias scratch stream pitch m n k splits units")
M, N, K, STREAM = 6, 64, 512, 0x5EED
SIZES = 2 * K, M, N, K, 3, 132
ERROR = ctypes.create_string_buffer(b"no such luck")


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    path = cpp_extension.load_inline(
        "mxfp4_mm_shortcuts",
        plans.sources()["shortcuts.cpp"],
        extra_include_paths=[str(plans._SOURCES)],
        build_directory=str(tmp_path_factory.mktemp("shortcuts")),
        no_implicit_headers=True,
        is_python_module=False,
    )
    return shortcuts.table_in(path, lambda index: STREAM)


class Kept:
    """A table with one launch in it. Calling this multiplies, with some arguments changed."""

    def __init__(self, table, scratch_bytes=0, error=None):
        a, b, scales = ones(M, N, K, "cpu")
        self.arguments = {"a": a, "b": b, "scales": scales, "out": None, "bias": None}
        self.arguments |= {"activations": "mxfp4", "exact": True}
        self.calls, self.table = [], table

        @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
        def launch(call):
            fields = plans._CALL.unpack(ctypes.string_at(call, plans._CALL.size))
            self.calls.append(Call(*fields))
            return error

        self.launch, address = launch, ctypes.cast(launch, ctypes.c_void_p).value
        call = plans._CALL.pack(*[0] * 7, *SIZES)
        self.table.keep(a, b, scales, "mxfp4", True, address, call, scratch_bytes)

    def __call__(self, **changes):
        return self.table.multiply(*(self.arguments | changes).values())


def bf16(*shape, **options):
    return torch.zeros(shape, dtype=torch.bfloat16, **options)


class Subclass(torch.Tensor):
    pass


def unusual(a, b, scales):
    shared = bf16(M, N)
    return [
        *({"a": x} for x in (a[1:], a.half(), a.view(2 * M, -1), a[:0], a[0, 0], a.to("meta"))),
        *({"a": x} for x in (a.T.contiguous().T, bf16(M * K + 1)[1:].view(M, K), a._neg_view())),
        *({"a": x} for x in (a.as_subclass(Subclass), a.to_sparse(), a.tolist(), None)),
        *({"b": x} for x in (b[:32], b.view(torch.int8), b.view(-1), b.to("meta"))),
        *({"scales": x} for x in (scales[:32], scales.view(torch.int8), scales.to("meta"))),
        *({"bias": x} for x in (bf16(N + 8), bf16(1, N), bf16(N).half(), bf16(2 * N)[::2], 1.0)),
        *({"out": x} for x in (bf16(N, M), bf16(N, M).T, shared.float(), shared.to("meta"))),
        {"out": bf16(M, N, requires_grad=True)},
        {"out": a.view(-1)[-M * N :].view(M, N)},
        {"out": shared, "bias": shared[-1]},
        *({"activations": name} for name in ("bf16", "MXFP4", b"mxfp4", None)),
        *({"exact": flag} for flag in (False, 1, None)),
    ]  # fmt: skip


def test_a_call_gets_its_own_addresses(table):
    kept, bias = Kept(table), torch.nn.Parameter(bf16(N))
    a, b, scales = ones(M, N, K, "cpu")
    c = kept(a=a.view(2, 3, K), b=b, scales=scales, bias=bias)
    assert (c.shape, c.dtype, c.requires_grad) == ((2, 3, N), torch.bfloat16, False)
    assert kept.calls == [(*(x.data_ptr() for x in (a, b, scales, c, bias)), 0, STREAM, *SIZES)]


def test_out_is_returned_and_counts_as_written(table):
    kept, out = Kept(table), bf16(M, N)
    assert kept(out=out) is out
    assert (kept.calls[0].c, out._version) == (out.data_ptr(), 1)
    with torch.inference_mode():
        assert kept(out=(out := bf16(M, N))) is out


def test_unusual_arguments_go_the_long_way(table):
    kept = Kept(table)
    for changes in unusual(*list(kept.arguments.values())[:3]):
        assert kept(**changes) is None, changes
    assert not kept.calls


def test_whatever_watches_ops_sees_the_long_way(table):
    kept, taken = Kept(table), []

    def call(x=None):
        taken.append(kept() is not None)
        return x

    profiler = torch.autograd.profiler.profile()
    for watcher in BaseTorchFunctionMode(), FakeTensorMode(), profiler, nullcontext():
        with watcher:
            call()
    torch.vmap(call)(torch.zeros(2))
    assert taken == [False, False, False, True, False]


def test_scratch_errors_and_forgetting(table):
    kept = Kept(table, scratch_bytes=4096)
    assert kept() is not None
    assert kept.calls[0].scratch
    kept.table.forget()
    assert kept() is None
    with pytest.raises(RuntimeError, match="failed to launch: no such luck"):
        Kept(table, error=ctypes.addressof(ERROR))()
