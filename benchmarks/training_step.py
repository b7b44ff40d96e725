"""Times whole steps of nine models: stock PyTorch against `rapt.enable()` with `rapt.fuse`.

A training step is forward under bfloat16 autocast, backward and fused AdamW. The two versions of a
model share their weights and take turns. On the CPU, models are cut down, in float32.
"""

import argparse
import contextlib
import copy
import functools
import gc
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import torch
import torch._functorch.config
import transformers
from step_models import EAGER_ONLY, MODELS, cut_stacks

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


class Turn:
    """A process's hold on the GPU. It lets go while it compiles, which takes only the CPU."""

    def __init__(self, lock: Any) -> None:
        self.lock, self.is_held = lock, False

    def take(self) -> None:
        self.is_held = self.is_held or self.lock.acquire()

    def end(self) -> None:
        if self.is_held:
            self.is_held = False
            self.lock.release()

    def inductor(self, graph: Any, inputs: Any) -> Any:
        self.end()
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)
        self.take()
        return compiled


shared: list[Any] = []  # In a process that compiles: a lock on the GPU, and a barrier.


def share(*turns: Any) -> None:
    shared.extend(turns)


def version_of(model: Any, version: str) -> tuple[Any, Callable[[], Any]]:
    """A copy that shares the weights, and the context in which to run it."""
    model = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})
    if version == "fused":
        rapt.fuse(model)
    elif version == "attention" and isinstance(model, transformers.PreTrainedModel):
        model.set_attn_implementation("rapt")
        return model, contextlib.nullcontext
    return model, contextlib.nullcontext if version == "stock" else rapt.enable


def race(name: str, arguments: argparse.Namespace) -> float:
    """Prints a row, and returns the speed-up."""
    transformers.logging.set_verbosity_error()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    with device:
        work = MODELS[name](device.type == "cpu")
    if arguments.layers:
        cut_stacks(work.model, arguments.layers)
    base = work.model
    models, switches = zip(*(version_of(base, x) for x in arguments.compare), strict=True)
    optimizer = torch.optim.AdamW(base.parameters(), 1e-5, fused=True) if base.training else None
    are_finite = []

    def step(model: Any) -> None:
        casts = base.training and device.type == "cuda"
        with (
            torch.autocast(device.type, torch.bfloat16, casts),
            torch.set_grad_enabled(base.training),
        ):
            result = work.run(model)
        if optimizer is not None:
            result.backward()
            optimizer.step()
            optimizer.zero_grad()
        are_finite.append(result.isfinite().all())

    gpu, compiled = shared or (contextlib.nullcontext(), None)
    if compiled is not None:
        turn = Turn(gpu)
        models = tuple(torch.compile(x, backend=turn.inductor) for x in models)
        for model, switch in zip(models, switches, strict=True):
            try:
                with switch():
                    measure(functools.partial(step, model), 1, device)
                torch.cuda.empty_cache()
            finally:
                turn.end()
        compiled.wait()
    results: list[list[tuple[float, float]]] = [[], []]
    with gpu:
        for _ in range(arguments.rounds + 1):
            for model, switch, found in zip(models, switches, results, strict=True):
                with switch():
                    found.append(measure(functools.partial(step, model), 3, device))
        torch.cuda.empty_cache()
    if not torch.stack(are_finite).all():
        raise RuntimeError(f"the results of {name} are not finite")

    # The first round compiles kernels and creates the optimizer's state.
    before, after = (statistics.median(t for t, _ in found[1:]) for found in results)
    peaks = "".join(f"{found[-1][1]:11.2f}" for found in results)
    mode = "compiled" if shared else "eager"
    print(f"{name:9}{mode:9}{before:9.1f}{after:9.1f}{before / after:9.2f}x{peaks}", flush=True)
    return before / after


def eager_gains(arguments: argparse.Namespace) -> Iterator[float]:
    for name in arguments.models:
        yield race(name, arguments)
        gc.collect()  # A model that lingered would count in the next one's peak.
        torch.cuda.empty_cache()


def compiled_gains(arguments: argparse.Namespace) -> Iterator[float]:
    """Each model compiles in a process of its own. When all have, they are timed one by one."""
    names = [x for x in arguments.models if x not in EAGER_ONLY]
    context, cores = multiprocessing.get_context("spawn"), len(os.sched_getaffinity(0))
    threads = max(cores // max(len(names), 1), 1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    for group in (names[i : i + cores] for i in range(0, len(names), cores)):
        turns = context.Lock(), context.Barrier(len(group))
        with ProcessPoolExecutor(len(group), context, share, turns) as pool:
            for found in as_completed([pool.submit(race, x, arguments) for x in group]):
                if found.exception() is not None:
                    turns[1].abort()
                yield found.result()


def main() -> None:
    modes = {"eager": eager_gains, "compiled": compiled_gains}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=modes, default=list(modes))
    parser.add_argument("--rounds", type=int, default=5, help="of three steps each (default: 5)")
    parser.add_argument("--layers", type=int, help="cut each stack to so many, to compile sooner")
    parser.add_argument(
        "--compare",
        nargs=2,
        choices=["stock", "attention", "fused"],
        default=["stock", "fused"],
        help='attention: attn_implementation="rapt" alone, or in other libraries enable() alone',
    )
    arguments = parser.parse_args()
    for name in ("rounds", "layers"):
        if (value := getattr(arguments, name)) is not None and value < 1:
            parser.error(f"--{name} is {value}, but must be at least 1")

    print(" against ".join(reversed(arguments.compare)))
    print(f"{'model':9}{'mode':9}before ms after ms  speed-up before GiB  after GiB", flush=True)
    for mode in arguments.modes:
        if gains := list(modes[mode](arguments)):
            print(f"{mode}: geometric mean {statistics.geometric_mean(gains):.2f}x", flush=True)


if __name__ == "__main__":
    main()
