"""Times whole steps of nine models: stock PyTorch against `rapt.enable()` with `rapt.fuse`.

A training step is forward under bfloat16 autocast, backward and fused AdamW. The two versions of a
model share their weights and take turns. On the CPU, models are cut down, in float32.
"""

import argparse
import contextlib
import copy
import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from step_models import MODELS

import rapt
import rapt.integrations.transformers


def measure(step: Callable[[], None], steps: int, device: torch.device) -> tuple[float, float]:
    """Milliseconds a step, and the most GiB that were allocated on the GPU."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    if on_gpu:
        torch.cuda.synchronize()
    elapsed = 1e3 * (time.perf_counter() - start) / steps
    return elapsed, torch.cuda.max_memory_allocated() / 2**30 if on_gpu else float("nan")


def race(name: str, mode: str, arguments: argparse.Namespace, device: torch.device) -> float | None:
    """Prints a row, and returns the speed-up. None if the model has no such mode."""
    torch.manual_seed(0)
    with device:
        work = MODELS[name](device.type == "cpu")
    if mode == "compiled" and not work.compiles:
        return None
    stock = work.model
    ours = copy.deepcopy(stock, {id(x): x for x in (*stock.parameters(), *stock.buffers())})
    switch: Callable[[], Any] = rapt.enable
    if not arguments.attention_only:
        rapt.fuse(ours)
    elif isinstance(ours, transformers.PreTrainedModel):
        ours.set_attn_implementation("rapt")
        switch = contextlib.nullcontext
    optimizer = torch.optim.AdamW(stock.parameters(), 1e-5, fused=True) if stock.training else None
    are_finite = []

    def step(model: Any) -> None:
        casts = stock.training and device.type == "cuda"
        with (
            torch.autocast(device.type, torch.bfloat16, casts),
            torch.set_grad_enabled(stock.training),
        ):
            result = work.run(model)
        if optimizer is not None:
            result.backward()
            optimizer.step()
            optimizer.zero_grad()
        are_finite.append(result.isfinite().all())

    models = [torch.compile(x) if mode == "compiled" else x for x in (stock, ours)]
    results: list[list[tuple[float, float]]] = [[], []]
    for _ in range(arguments.rounds + 1):
        for model, found in zip(models, results, strict=True):
            with contextlib.nullcontext() if model is models[0] else switch():
                found.append(measure(functools.partial(step, model), 3, device))
    if not torch.stack(are_finite).all():
        raise RuntimeError(f"the results of {name} are not finite")

    # The first round compiles kernels and creates the optimizer's state.
    before, after = (statistics.median(t for t, _ in found[1:]) for found in results)
    peaks = "".join(f"{found[-1][1]:11.2f}" for found in results)
    print(f"{name:9}{mode:9}{before:9.1f}{after:9.1f}{before / after:9.2f}x{peaks}", flush=True)
    return before / after


def main() -> None:
    modes = ["eager", "compiled"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--rounds", type=int, default=5, help="of three steps each (default: 5)")
    parser.add_argument(
        "--attention-only",
        action="store_true",
        help='give transformers models attn_implementation="rapt" alone, and others enable() alone',
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}, but must be at least 1")

    transformers.logging.set_verbosity_error()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{'model':9}{'mode':9} stock ms  rapt ms  speed-up  stock GiB   rapt GiB")
    for mode in arguments.modes:
        gains = []
        for name in arguments.models:
            gains.append(race(name, mode, arguments, device))
            torch.compiler.reset()
            gc.collect()  # A model that lingered would count in the next one's peak.
        if found := [x for x in gains if x is not None]:
            print(f"{mode}: geometric mean {statistics.geometric_mean(found):.2f}x")


if __name__ == "__main__":
    main()
