"""Split a layer's output columns over two ranks, and check the result against the whole layer.

Two GPUs talk through NCCL. With one, the ranks share it; with none, each runs the gfx950 kernels
on the virtual MI355X. Both of those use gloo.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from mxfp4_mm import MXFP4Linear, gfx950, quantize

RANKS = 2
BATCH, IN_FEATURES, OUT_FEATURES = 8, 512, 256


def column_parallel(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
    # Slice before shuffling: the shuffled layouts interleave rows.
    shard = MXFP4Linear.from_quantized(
        *(tensor.chunk(RANKS)[dist.get_rank()] for tensor in (codes, scales, bias))
    )
    columns = shard(x)
    gathered = [torch.empty_like(columns) for _ in range(RANKS)]
    dist.all_gather(gathered, columns)
    return torch.cat(gathered, dim=-1)


def run_rank(rank: int, rendezvous: Path) -> None:
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    torch.manual_seed(0)  # every rank draws the same layer and input
    x, weight, bias = (
        torch.randn(shape).to(device, torch.bfloat16)
        for shape in ((BATCH, IN_FEATURES), (OUT_FEATURES, IN_FEATURES), (OUT_FEATURES,))
    )
    codes, scales = quantize(weight)

    backend = "nccl" if gpus >= RANKS else "gloo"
    dist.init_process_group(backend, rendezvous.as_uri(), world_size=RANKS, rank=rank)
    with torch.cuda.device(device) if gpus else gfx950.emulate():
        split = column_parallel(x, codes, scales, bias)
        whole = MXFP4Linear.from_quantized(codes, scales, bias)(x)
    dist.destroy_process_group()

    torch.testing.assert_close(split, whole, rtol=0, atol=0)
    where = device if gpus else "the virtual MI355X"
    print(f"rank {rank} on {where}: the split layer equals the whole one")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder) / "rendezvous",), nprocs=RANKS)
