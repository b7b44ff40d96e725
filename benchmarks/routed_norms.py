"""Wall time of a norm by size: on PyTorch, after `rapt.enable()`, and forced onto Rapt.

Calls follow each other without a pause, so a figure is the host's time or the device's, whichever
is longer. The inputs are bfloat16. So are the parameters, except under autocast. This is how to
check which calls `rapt.enable()` should route.
"""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

import rapt

WIDTH = 768
CALLS = 60
ROUNDS = 5
# Each stays in force for those after it.
STEPS: list[Callable[[], Any]] = [
    contextlib.nullcontext,
    rapt.enable,
    partial(mock.patch, "rapt._norm_routing.LEAST_ELEMENTS", 0),
]


def microseconds(norm: Any, inputs: list[Tensor], backward: bool) -> float:
    x, *parameters = (t.requires_grad_(backward) for t in inputs)
    synchronize = getattr(torch, x.device.type).synchronize
    norm = partial(norm, x, (WIDTH,), *parameters)
    with torch.autocast(x.device.type, x.dtype, enabled=parameters[0].dtype != x.dtype):
        dy = torch.ones_like(norm())
        synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            y = norm()
            if backward:
                torch.autograd.grad(y, inputs, dy)
        synchronize()
    return 1e6 * (time.perf_counter() - start) / CALLS


def best_times(norm: Any, inputs: list[Tensor], backward: bool) -> list[float]:
    rounds = []
    for _ in range(ROUNDS):
        with contextlib.ExitStack() as stack:
            steps = (stack.enter_context(step()) for step in STEPS)
            rounds.append([microseconds(norm, inputs, backward) for _ in steps])
    return [min(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    device, sizes = ("cuda", (8, 2048, 8192)) if torch.cuda.is_available() else ("cpu", (8, 512))
    cases = [(layer_norm, autocast, rows) for autocast in (True, False) for rows in sizes]
    print(f"microseconds a call, on {device}: PyTorch, enabled, forced; then with backward")
    for norm, autocast, rows in (*cases, (rms_norm, False, sizes[0])):
        x = torch.randn(rows, WIDTH, device=device, dtype=torch.bfloat16)
        row = partial(
            torch.randn, WIDTH, device=device, dtype=torch.float32 if autocast else x.dtype
        )
        inputs = [x, row(), row()] if norm is layer_norm else [x, row()]
        times = [t for backward in (False, True) for t in best_times(norm, inputs, backward)]
        label = f"{norm.__name__}{', autocast' if autocast else ''}"
        print(f"{label:20} {x.numel():8} elements", *(f"{elapsed:7.1f}" for elapsed in times))


if __name__ == "__main__":
    main()
