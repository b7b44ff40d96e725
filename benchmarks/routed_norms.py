"""Wall time of `F.layer_norm` by size: on PyTorch, after `rapt.enable()`, and forced onto Rapt.

Calls follow each other without a pause, so a figure is the host's time or the device's, whichever
is longer. The inputs are bfloat16, under autocast. This is how to check the size from which
`rapt.enable()` routes a norm.
"""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import rapt

WIDTH = 768
CALLS = 30
ROUNDS = 5
# Each stays in force for those after it.
STEPS: list[Callable[[], Any]] = [
    contextlib.nullcontext,
    rapt.enable,
    partial(mock.patch, "rapt._norm_routing.LEAST_ELEMENTS", 0),
]


def microseconds(inputs: list[Tensor], backward: bool) -> float:
    x, weight, bias = (t.requires_grad_(backward) for t in inputs)
    synchronize = getattr(torch, x.device.type).synchronize
    norm = partial(torch.nn.functional.layer_norm, x, (WIDTH,), weight, bias)
    with torch.autocast(x.device.type, torch.bfloat16):
        dy = torch.ones_like(norm())
        synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            y = norm()
            if backward:
                torch.autograd.grad(y, inputs, dy)
        synchronize()
    return 1e6 * (time.perf_counter() - start) / CALLS


def main() -> None:
    device, most = ("cuda", 15) if torch.cuda.is_available() else ("cpu", 9)
    print(f"microseconds a call, on {device}: PyTorch, enabled, forced; then with backward")
    for rows in (2**power for power in range(most % 2, most + 1, 2)):
        x = torch.randn(rows, WIDTH, device=device, dtype=torch.bfloat16)
        inputs = [x, *(torch.randn(WIDTH, device=device) for _ in range(2))]
        times = []
        for backward in (False, True):
            with contextlib.ExitStack() as stack:
                for step in STEPS:
                    stack.enter_context(step())
                    times.append(min(microseconds(inputs, backward) for _ in range(ROUNDS)))
        print(f"{x.numel():10} elements", *(f"{elapsed:8.1f}" for elapsed in times))


if __name__ == "__main__":
    main()
