"""Wall time of a call so small that the host sets it: Rapt's entry points beside PyTorch's.

On a GPU the call is 1 x 4 heads x 64 x 64. On the CPU, where the arithmetic would be counted too,
it has one token.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import rapt

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

CALLS = 300
ROUNDS = 9


def microseconds(function: Attention, inputs: list[Tensor], backward: bool) -> float:
    q, k, v = (x.requires_grad_(backward) for x in inputs)
    dout = torch.ones_like(q)
    synchronize = getattr(torch, q.device.type).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        out = function(q, k, v)
        if backward:
            torch.autograd.grad(out, inputs, dout)
    elapsed = time.perf_counter() - start
    synchronize()
    return 1e6 * elapsed / CALLS


def main() -> None:
    device, rows = ("cuda", 64) if torch.cuda.is_available() else ("cpu", 1)
    functional = torch.nn.functional
    with rapt.enable():
        routed = functional.scaled_dot_product_attention
    heads_first, rows_first = (1, 4, rows, 64), (1, rows, 4, 64)
    contenders: dict[str, tuple[Callable[..., Tensor], tuple[int, ...]]] = {
        "rapt.attention": (rapt.attention, rows_first),
        "rapt.scaled_dot_product_attention": (rapt.scaled_dot_product_attention, heads_first),
        "PyTorch's, after rapt.enable()": (routed, heads_first),
        "PyTorch's": (functional.scaled_dot_product_attention, heads_first),
    }
    random = partial(torch.randn, dtype=torch.bfloat16, device=device)
    times: dict[tuple[str, bool], list[float]] = {}
    with rapt.enable():
        for _ in range(ROUNDS + 1):
            for name, (function, shape) in contenders.items():
                for backward in (False, True):
                    elapsed = microseconds(function, [random(shape) for _ in "qkv"], backward)
                    times.setdefault((name, backward), []).append(elapsed)

    print(f"{f'microseconds a call, on {device}':36} {'forward':>8} {'with backward':>14}")
    for name in contenders:
        forward, both = (statistics.median(times[name, backward][1:]) for backward in (False, True))
        print(f"{name:36} {forward:8.1f} {both:14.1f}")


if __name__ == "__main__":
    main()
