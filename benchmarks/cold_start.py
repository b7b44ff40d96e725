"""Times the first attention call of a process: with an empty kernel cache, then with a full one.

Each figure comes from a new process in which PyTorch has already started CUDA and autograd.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import rapt


def first_call(cache: str, device: str, training: bool) -> float:
    os.environ["RAPT_CACHE_DIR"] = cache
    shape = (2, 1024, 8, 128)
    q, k, v, dout = (torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(4))
    inputs = [x.requires_grad_(training) for x in (q, k, v)]
    if training:
        torch.autograd.grad(q * k * v, inputs, dout)
    synchronize = getattr(torch, device).synchronize
    synchronize()

    start = time.perf_counter()
    out = rapt.attention(q, k, v, causal=True)
    if training:
        torch.autograd.grad(out, inputs, dout)
    synchronize()
    return time.perf_counter() - start


def in_new_process(cache: str, device: str, training: bool) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(first_call, cache, device, training).result()


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        print("No GPU: these are the CPU's times, and it compiles nothing.", file=sys.stderr)
    print(f"{'first call':14} {'empty cache':>12} {'full cache':>12}")
    for name, training in (("forward", False), ("with backward", True)):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (1e3 * in_new_process(cache, device, training) for _ in range(2))
        print(f"{name:14} {cold:9.0f} ms {warm:9.1f} ms", flush=True)


if __name__ == "__main__":
    main()
