"""Time the first result of a new process, with empty caches and with full ones, beside Humming's.

Then, ten seconds after a first call, walk m from 1 to 4,096 and give the longest wait.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch

import mxfp4_mm
from bench._measure import describe_gpu
from bench._weights import Weights, activations
from bench.peers import humming

N = K = 4096
FIRST_M, MOST_M, PAUSE = 16, 4096, 10
CACHES = (
    "MXFP4_MM_CACHE_DIR",
    "HUMMING_CACHE_DIR",
    "HUMMING_TMP_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
)


def first_result(who: str, walk: bool) -> None:
    weights, a = Weights(N, K), activations(MOST_M, K)
    packed = weights.packed
    torch.cuda.synchronize()
    start = time.perf_counter()
    if who == "ours":
        mxfp4_mm.gemm(a[:FIRST_M], *packed)
    else:
        humming.dense(weights.humming, FIRST_M)(a[:FIRST_M])
    torch.cuda.synchronize()
    print(f"{time.perf_counter() - start:.2f} s", end="")
    if walk:
        time.sleep(PAUSE)
        waits = []
        for m in range(1, MOST_M + 1):
            start = time.perf_counter()
            mxfp4_mm.gemm(a[:m], *packed)
            waits.append(time.perf_counter() - start)
        print(f"; then the longest call at a new m took {max(waits) * 1e3:.1f} ms", end="")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.startup", description=__doc__)
    parser.add_argument("--only", choices=["ours", "Humming"], help="time it once, in this process")
    parser.add_argument("--walk", action="store_true", help="with --only, walk m afterwards")
    options = parser.parse_args()
    if options.only:
        return first_result(options.only, options.walk)
    print(describe_gpu())
    for who in "ours", "Humming":
        with tempfile.TemporaryDirectory() as folder:
            for caches in "empty", "full":
                print(f"{who}, {caches} caches: ", end="", flush=True)
                command = [sys.executable, "-m", "bench.startup", "--only", who]
                command += ["--walk"] * (who == "ours" and caches == "empty")
                subprocess.run(command, env=os.environ | dict.fromkeys(CACHES, folder), check=True)


if __name__ == "__main__":
    main()
