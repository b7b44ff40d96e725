"""Times score functions and block masks through `rapt.flex_attention`, and checks the results.

Inputs are bfloat16, and masks are built beforehand. Training takes the gradients of q, k, v and the
learned tables. The error is the largest over the output and the gradients, each relative to its
largest value, against the float32 formula on sampled rows. The first call, forward and backward, is
in seconds. It includes the mask, and compiling unless the caches on disk already hold the kernels.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from function_patterns import FAMILIES, PATTERNS, Pattern
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch
from torch.nn.functional import pad

import rapt
from rapt.bench.timing import Call, race

BUILD = "build-documents-64k"
KINDS = ("forward", "training")
SAMPLED_ROWS = 48
TOLERANCE = 0.03
# FlexAttention's default tiles do not divide blocks of 64.
SMALL_TILES = {
    "BLOCK_M": 64,
    "BLOCK_N": 64,
    "BLOCK_M1": 32,
    "BLOCK_N1": 64,
    "BLOCK_M2": 64,
    "BLOCK_N2": 32,
}


class Problem:
    """A pattern's tensors, and the ways to attend over them."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        torch.manual_seed(0)
        self.device = device = torch.device(options.device)
        self.pattern = p = PATTERNS[name](device)
        batch, heads = min(p.batch, options.batch), min(p.heads, options.heads)
        key_heads = max(1, heads * (p.key_heads or p.heads) // p.heads)
        self.shape = (batch, heads - heads % key_heads, p.queries or p.length, p.length)
        self.trains = p.queries is None
        shapes = [self.shape[:3], *[(batch, key_heads, p.length)] * 2]
        self.inputs = [
            torch.randn(*shape, p.head_size, device=device).bfloat16().requires_grad_(self.trains)
            for shape in shapes
        ]
        self.leaves = [*self.inputs, *p.learned]
        self.dout = torch.randn_like(self.inputs[0])
        self.blocks = None if p.blocks is None else p.blocks[:, : self.shape[1]]

    def block_mask(self) -> Any:
        p, (batch, heads, queries, keys) = self.pattern, self.shape
        if self.blocks is not None:
            *rows, chosen = self.blocks.shape
            counts, indices = (
                self.blocks.new_full(rows, chosen),
                pad(self.blocks, (0, rows[2] - chosen)),
            )
            empty = torch.zeros_like(counts), torch.zeros_like(indices)
            return rapt.BlockMask.from_kv_blocks(*empty, counts, indices, keys // rows[2])
        if p.mask_mod is None:
            return None
        matrices = batch if p.by_batch else None, heads if p.by_head else None
        return rapt.create_block_mask(p.mask_mod, *matrices, queries, keys, self.device)

    def forward(self, who: str) -> Callable[[], Tensor]:
        mask, inputs = self.block_mask(), self.inputs
        function: Any = rapt.flex_attention
        if who == "flex":
            torch.compiler.reset()  # Past a few shapes, the compiler would give up and run eagerly.
            function = torch.compile(pytorch.flex_attention, dynamic=False)
            mask = mask and pytorch.BlockMask(*mask.as_tuple(flatten=False))
            if self.device.type == "cpu":  # It has no backward there.
                function, inputs = torch.no_grad()(function), [x.detach() for x in inputs]
            elif mask and mask.BLOCK_SIZE[0] < 128:
                function = partial(function, kernel_options=SMALL_TILES)
        is_grouped = inputs[0].shape[1] != inputs[1].shape[1]
        return partial(function, *inputs, self.pattern.score_mod, mask, enable_gqa=is_grouped)

    def results(self, forward: Callable[[], Tensor], dout: Tensor) -> list[Tensor]:
        out = forward()
        return [out, *(torch.autograd.grad(out, self.leaves, dout) if out.requires_grad else ())]

    def formula(self, rows: Tensor) -> Tensor:
        p, (batch, heads, _, keys) = self.pattern, self.shape
        q, k, v = self.inputs[0][:, :, rows].float(), *(x.float() for x in self.inputs[1:])
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
        b, h, j = (torch.arange(n, device=self.device) for n in (batch, heads, keys))
        positions = (b.view(-1, 1, 1, 1), h.view(-1, 1, 1), rows[:, None], j)
        scores = q @ k.mT * p.head_size**-0.5
        scores = scores if p.score_mod is None else p.score_mod(scores, *positions)
        visible = (
            torch.ones_like(j, dtype=torch.bool) if p.mask_mod is None else p.mask_mod(*positions)
        )
        if self.blocks is not None:
            size = keys // self.blocks.shape[2]
            visible = (self.blocks[:, :, rows // size, :, None] == j // size).any(-2)
        is_empty = ~visible.any(-1, keepdim=True)
        weights = scores.where(visible | is_empty, -torch.inf).softmax(-1)
        return weights.masked_fill(is_empty, 0) @ v

    def error(self, forward: Callable[[], Tensor]) -> float:
        """Only the sampled rows get an incoming gradient, so the formula gives every gradient."""
        rows = torch.randperm(self.shape[2], device=self.device)[:SAMPLED_ROWS]
        dout = torch.zeros_like(self.dout).index_copy(2, rows, self.dout[:, :, rows])
        out, *gradients = self.results(forward, dout)
        exact = self.results(partial(self.formula, rows), dout[:, :, rows].float())
        # A gradient may cancel to nothing, as that of a term does which a whole row shares.
        errors = [
            (x.detach() - y.detach()).abs().max() / y.detach().abs().max().clamp(min=float(i > 3))
            for i, (x, y) in enumerate(zip([out[:, :, rows], *gradients], exact, strict=False))
        ]
        return torch.stack(errors).max().item()


def builder(who: str, pattern: Pattern, device: torch.device) -> Call:
    create: Any = (
        rapt.create_block_mask if who == "rapt" else torch.compile(pytorch.create_block_mask)
    )
    return partial(create, pattern.mask_mod, None, None, pattern.length, pattern.length, device)


class Measurement:
    """Runs each contender once, for its error and the time of its first call."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name = name
        self.problem = Problem("documents-64k" if name == BUILD else name, options)
        self.calls: dict[str, Call] = {}
        self.errors: dict[str, float] = {}
        self.first: dict[str, float] = {}
        for who in ("rapt", "flex") if options.peer else ("rapt",):
            self.errors[who] = self.first[who] = torch.nan
            try:
                (self.add_build if name == BUILD else self.add_attention)(who)
            except Exception as error:
                print(f"{name}: {who} failed: {error!r}"[:600], file=sys.stderr)

    def end_first_call(self, who: str, start: float) -> None:
        if self.problem.device.type == "cuda":
            torch.cuda.synchronize()
        self.first[who] = time.perf_counter() - start

    def add_build(self, who: str) -> None:
        problem, start = self.problem, time.perf_counter()
        call = builder(who, problem.pattern, problem.device)
        built: Any = call()
        self.end_first_call(who, start)
        self.errors[who] = float(not built.to_dense().equal(problem.block_mask().to_dense()))
        self.calls[f"{who} forward"] = call

    def add_attention(self, who: str) -> None:
        problem, start = self.problem, time.perf_counter()
        forward = problem.forward(who)
        training = partial(problem.results, forward, problem.dout)
        trains = len(training()) > 1
        self.end_first_call(who, start)
        self.errors[who] = problem.error(forward)
        self.calls |= {f"{who} forward": forward} | (
            {f"{who} training": training} if trains else {}
        )

    def report(self) -> tuple[str, dict[str, float]]:
        """A line of the table, and the gains in it."""
        times, line, gains = race(self.calls, self.problem.device), f"{self.name:20}", {}
        for kind in KINDS:
            ours, theirs = times.get(f"rapt {kind}"), times.get(f"flex {kind}")
            line += "".join(f"{x:10.0f}" if x else " " * 10 for x in (ours, theirs))
            if ours and theirs:
                gains[kind] = theirs / ours
            line += f"{gains[kind]:6.2f}x" if kind in gains else " " * 7
        for values, digits in ((self.first, 2), (self.errors, 4)):
            line += "".join(f"{x:8.{digits}f}" for x in values.values()).ljust(16)
        return (line.rstrip() if self.is_right() else f"{line}  WRONG"), gains

    def is_right(self) -> bool:
        return self.errors["rapt"] <= TOLERANCE


def compile_in_parallel(names: list[str], options: argparse.Namespace) -> None:
    """Other processes fill the disk caches of both compilers."""
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    sizes = [f"--{x}={getattr(options, x)}" for x in ("device", "batch", "heads")]
    command = [sys.executable, __file__, "--no-timing", *sizes, *["--peer"] * options.peer]
    with ThreadPoolExecutor(options.jobs) as pool:
        for name in names:
            pool.submit(subprocess.run, [*command, name], env=environment)


def main() -> int:
    families = FAMILIES | {BUILD: "mask-build"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="patterns or families; by default all")
    parser.add_argument("--peer", action="store_true", help="also time compiled FlexAttention")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--batch", type=int, default=sys.maxsize, help="at most this many sequences"
    )
    parser.add_argument("--heads", type=int, default=sys.maxsize, help="at most this many heads")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile kernels first")
    parser.add_argument("--no-timing", action="store_true", help="only make and check first calls")
    options = parser.parse_args()
    known = {*families, *families.values()}
    if unknown := set(options.names) - known:
        parser.error(f"{', '.join(unknown)} is none of {', '.join(sorted(known))}")
    names = [x for x in families if {x, families[x]} & set(options.names or known)]
    if options.jobs > 1:
        compile_in_parallel(names, options)

    if not options.no_timing:
        columns = "".join(f"{kind:>10}{'flex':>10}{'gain':>7}" for kind in KINDS)
        print(f"{'microseconds':20}{columns}{'first':>8}{'flex':>8}{'error':>8}{'flex':>8}")
    all_right = True
    gains: dict[str, list[float]] = {}
    for name in names:
        measurement = Measurement(name, options)
        all_right &= measurement.is_right()
        if options.no_timing:
            first, error = measurement.first["rapt"], measurement.errors["rapt"]
            print(f"{name}: first call {first:.2f} s, error {error:.4f}", flush=True)
        else:
            line, found = measurement.report()
            print(line, flush=True)
            for kind, gain in found.items():
                gains.setdefault(f"{families[name]} {kind}", []).append(gain)
        del measurement  # Its tensors, before the next are made.
    for name, each in gains.items():
        print(f"{name}: geometric mean {statistics.geometric_mean(each):.2f}x")
    return int(not all_right)


if __name__ == "__main__":
    sys.exit(main())
