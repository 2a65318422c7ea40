"""An autotuned scaling kernel: the tuner must try every candidate, and a benchmark must run what it times."""

import torch
import triton
import triton.language as tl

BLOCKS = (256, 1024, 4096)


@triton.autotune([triton.Config({"BLOCK": block}) for block in BLOCKS], key=[])
@triton.jit
def triple(X, Y, Ran, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + i, 3 * tl.load(X + i, i < n), i < n)
    if tl.program_id(0) == 0:
        tl.atomic_or(Ran, BLOCK, sem="relaxed")


def call():
    triple[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, ran, len(x))


torch.manual_seed(0)
x = torch.randn(10_000, device="cuda")
y, ran = torch.empty_like(x), torch.zeros(1, device="cuda", dtype=torch.int32)
call()
torch.testing.assert_close(y, 3 * x)
tried = [block for block in BLOCKS if ran.item() & block]
y.zero_()
ms = triton.testing.do_bench(call, warmup=1, rep=2)
assert (tried, torch.equal(y, 3 * x)) == (list(BLOCKS), True), (
    f"tried {tried}; the timed call ran: {y.any().item()}"
)
assert 0 < ms < 0.5, f"{ms} ms to move 80 kB"
print("ok")
