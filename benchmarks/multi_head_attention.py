"""Wall time of a training step of a default `nn.MultiheadAttention`, which returns its weights.

It is timed on PyTorch and after `rapt.enable()`, with a loss of the output alone and with one that
also uses the weights.
"""

import argparse
import contextlib
import time

import torch
from torch import Tensor, nn

import rapt

WIDTH, HEADS = 768, 12
PRECISIONS = {"bfloat16": torch.bfloat16, "autocast": torch.float32, "float32": torch.float32}


def step(module: nn.Module, x: Tensor, autocast: bool, uses_weights: bool) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        results = module(x, x, x)
    used = results if uses_weights else results[:1]
    torch.autograd.grad(used, [x, *module.parameters()], [y.detach() for y in used])
    return results[1].detach()


def milliseconds(module: nn.Module, x: Tensor, *flags: bool) -> tuple[float, Tensor]:
    """The best of three rounds, and the weights."""
    synchronize, steps = getattr(torch, x.device.type).synchronize, 20 if x.is_cuda else 1
    weights, times = step(module, x, *flags), []
    for _ in range(3):
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step(module, x, *flags)
        synchronize()
        times.append(1e3 * (time.perf_counter() - start) / steps)
    return min(times), weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=512)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{options.batch} x {options.length} tokens on {device}, in milliseconds a step")
    print("precision  loss uses  PyTorch  enabled  speed-up  weights differ by")
    for name, dtype in PRECISIONS.items():
        module = nn.MultiheadAttention(WIDTH, HEADS, device=device, dtype=dtype)
        x = torch.randn(options.length, options.batch, WIDTH).to(device, dtype).requires_grad_()
        for uses_weights in (False, True):
            found = []
            for switch in (contextlib.nullcontext, rapt.enable):
                with switch():
                    found.append(milliseconds(module, x, name == "autocast", uses_weights))
            (before, expected), (after, weights) = found
            difference = (weights - expected).abs().max() / expected.max()
            print(
                f"{name:10} {'both' if uses_weights else 'output':9} {before:8.2f} {after:8.2f} "
                f"{before / after:9.2f}  {difference:.1e} of the largest"
            )


if __name__ == "__main__":
    main()
