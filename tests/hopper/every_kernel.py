"""A program that runs each of Hopper's kernels on ragged sizes, for compute-sanitizer to watch."""

import torch

import mxfp4_mm
import submission
from mxfp4_mm._backends.call import Call, Gate
from mxfp4_mm._backends.plan import Plan
from mxfp4_mm._backends.tuner import trial_inputs
from mxfp4_mm._ops import experts, gradients, grouped
from tests.backends.support import forced, gpu_of
from tests.hopper.test_kernels import FP8, W4A4, W4A16, plans_of, stacked
from tests.kernels.support import TRITON_KERNELS
from tests.library.test_experts import Layer, routing

gpu_of("cuda").runtime.compiles_ahead = False


def dense(call, plans):
    a, b, scales = trial_inputs(call, "cuda")
    a[0, 0] = 2.0**40  # more than FP8 can hold beside the rest
    for plan in plans:
        bias = a.new_ones(call.n) if call.bias else None
        forced(plan, a, b, scales, bias, options=(call.activations, call.exact))


for call in (Call(19, 80, 1856, *options, options != W4A4) for options in (W4A4, W4A16, FP8)):
    dense(call, plans_of(call, (1, 3) if call.bias else (1, 2)))
dense(
    Call(19, 80, 2048), [Plan("warpgroup", 16, 192, splits=8), Plan("warp_split", 8, 16, (32, 1))]
)
many_tiles = [Plan(kernel, 64, 128, (1,)) for kernel in ("pipelined_bf16", "pipelined_fp8")]
dense(Call(26000, 16, 320), many_tiles)
for plan in Plan("pipelined_all", 80, 128, (1,)), Plan("pipelined_all", 96, 192, (1,), 2):
    dense(Call(700, 2192, 1344), [plan])  # on spare warps, in two bands
dense(Call(28000, 16, 448), [Plan("pipelined_all", 208, 128, (1,))])  # stages lent to C
dense(Call(5700, 304, 448), [Plan("predecoded", 128, 144)])  # two tiles, and the last move back
for plan in TRITON_KERNELS:
    submission.run(plan, *trial_inputs(Call(19, 80, 1856), "cuda"))
for m, width in (3, 32), (40, 64), (600, 128):
    matrix = torch.eye(width, device="cuda")
    mxfp4_mm.gemm(*trial_inputs(Call(m, 80, 384), "cuda"), rotation=matrix)
few = Plan("pipelined_each", 16, 128, (1,))
for plan in Plan("warp_split", 16, 32, (8, 2)), Plan("warpgroup", 16, 64, splits=2), few:
    forced(plan, *trial_inputs(Call(19, 80, 1856), "cuda"), None, torch.eye(32, device="cuda"))
for plan in Plan("warpgroup", 16, 128, splits=2), Plan("pipelined_bf16", 16, 128, (1,)):
    forced(plan, *trial_inputs(Call(19, 80, 384), "cuda"), None, torch.eye(128, device="cuda"))

weights, _ = stacked(4, 80, 320)
offsets = torch.tensor([1, -5, 140, 9999], dtype=torch.int32, device="cuda")
a, dc = (torch.ones(150, size, dtype=torch.bfloat16, device="cuda") for size in (320, 80))
for plan in plans_of(Call(150, 80, 320, experts=4), (1, 2)):
    forced(plan, a, *weights, offsets, operation=grouped.OPERATION, options=("mxfp4",))
for count, tensors in (4, (*weights, offsets)), (0, [x[0].clone() for x in weights]):
    for plan in plans_of(Call(150, 320, 80, "bf16", transposed=True, experts=count), (1,)):
        forced(plan, dc, *tensors, operation=gradients.OPERATION, options=())

layer = Layer("cuda")
for tokens in 1, 300:
    hidden, index, factors = routing(tokens, "cuda")
    index[0, :2] = torch.tensor([-1, 2**40])
    for interleaved in False, True:
        gate, leaf = Gate(interleaved=interleaved), hidden.requires_grad_()
        experts(leaf, index, factors, layer.up, layer.down, gate, "mxfp4").sum().backward()
torch.cuda.synchronize()
