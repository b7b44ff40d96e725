"""Races Rapt against PyTorch's fastest back end on random shapes, and lists the worst first.

Rapt runs through `rapt.attention` and through `rapt.scaled_dot_product_attention`. With --sdpa, the
calls vary more widely, from tiny ones to decoding, and only the latter races PyTorch's default
back end. The exit status is 1 if Rapt's results are wrong on any shape.
"""

import argparse
import contextlib
import math
import os
import random
import statistics
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import rapt
from rapt import _sdpa, accuracy
from rapt.bench import Entry, Workload, precompile, race, report
from rapt.bench.attention import AttentionWorkload
from rapt.bench.workload import Forward, parse_shape

ROUTES = ("rapt", "rapt-sdpa")
SDPA_RACE = ("rapt-sdpa", "sdpa")
PEERS = {"cuda": ("cudnn", "fa2", "efficient"), "cpu": ("sdpa",)}

PACE = 5  # Bursts of 2 ms, 4 ms apart.

# A shape's training step takes at most about 2 ms on an H100.
MOST_FLOPS = 8e11
MOST_ELEMENTS = 2**26  # Of q or k, or of a mask or bias.


class RandomWorkload(AttentionWorkload):
    """Adds tensors with their heads first, masks of 0 and -inf, and Rapt's SDPA function."""

    def __init__(
        self, device: torch.device, bhsd: bool = False, additive: bool = False, **fields: Any
    ) -> None:
        # The peers refuse such a shape, but PyTorch's own switch serves both SDPA functions.
        self.deterministic = fields.pop("deterministic", False)
        super().__init__(device, **fields)
        self.arguments["deterministic"] = self.deterministic
        self.bhsd = bhsd
        if additive:
            zero = self.arguments["q"].new_zeros(())
            self.arguments["bias"] = zero.where(self.arguments.pop("mask"), -math.inf)
            self.shape.mask, self.shape.bias = "", True
        if bhsd:
            for name in "qkv":
                x = self.arguments[name]
                self.arguments[name] = _heads_first(x).requires_grad_(x.requires_grad)
            self.inputs = list(accuracy.learned(self.arguments).values())
            self.dout = _heads_first(self.dout) if self.inputs else self.dout

    def forward(self, contender: str) -> Forward:
        if contender == "rapt-sdpa":
            if self.shape.shortest:
                raise NotImplementedError("packed")
            return partial(_through_rapt, super().forward("sdpa"))
        if contender == "rapt" and self.bhsd:
            swapped = self.arguments | {x: self.arguments[x].transpose(1, 2) for x in "qkv"}
            return lambda: rapt.attention(**swapped, layout="bhsd").transpose(1, 2)
        return super().forward(contender)


def _heads_first(x: Tensor) -> Tensor:
    return x.detach().transpose(1, 2).contiguous().transpose(1, 2)


def _through_rapt(forward: Forward) -> Tensor:
    """Unlike `rapt.enable`, this cannot fall back to PyTorch."""
    name = "scaled_dot_product_attention"
    with mock.patch.object(torch.nn.functional, name, getattr(rapt, name)):
        return forward()


class SdpaWorkload(RandomWorkload):
    def compile(self) -> None:
        """Compiles what `_through_rapt` runs, which threads may not call at once."""
        arguments = dict(self.arguments)
        if "bias" in arguments:
            arguments["mask"] = _sdpa.visible_in(arguments["bias"], arguments["q"].transpose(1, 2))
        rapt.explain(**arguments)


@dataclass(frozen=True)
class RandomEntry(Entry):
    def build(self, device: torch.device) -> RandomWorkload:
        kind = SdpaWorkload if self.family == "sdpa" else RandomWorkload
        return kind(device, **parse_shape(self.shape))


@contextlib.contextmanager
def _prepared(entry: RandomEntry, device: torch.device) -> Iterator[Workload]:
    workload = entry.build(device)
    torch.use_deterministic_algorithms(workload.deterministic)
    try:
        yield workload
    finally:
        torch.use_deterministic_algorithms(False)


def _spread(rng: random.Random, low: int, high: int) -> int:
    """Every octave is as likely as any other."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _draw_fields(rng: random.Random, s: int, sk: int) -> dict[str, Any]:
    def sometimes(chance: float, value: Any = True) -> Any:
        return value if rng.random() < chance else None

    h = rng.choice([1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 40])
    fields = {
        "b": _spread(rng, 1, 512),
        "h": h,
        "hk": sometimes(0.3, h // math.gcd(h, rng.choice([2, 4, 8]))),
        "s": s,
        "sk": sk if sk != s else None,
        "d": rng.choice([32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 256]),
        "dtype": sometimes(0.5, "float16"),
        "causal": sk == s and sometimes(0.45),
        "dropout": sometimes(0.2, 0.1),
    }
    if sk == s and fields["b"] > 1 and sometimes(0.15):
        return fields | {"shortest": rng.randint(1, s)}
    return fields | {
        "window": fields["causal"] and sometimes(0.2, _spread(rng, 8, s)),
        "mask": sometimes(0.2, rng.choice(["padding", "padding", "documents"])),
        "bias": sometimes(0.15),
        "bhsd": sometimes(0.5),
    }


def _fits(fields: dict[str, Any], share: float) -> bool:
    b, h, s, d = (fields[name] for name in "bhsd")
    sk = fields.get("sk", s)
    # With these, PyTorch is given a matrix and visits every score.
    matrix = fields.keys() & {"window", "mask", "bias"}
    flops = 14 * b * h * s * sk * d / (2 if "causal" in fields and not matrix else 1)
    cells = bool(matrix) * s * sk * (b if "mask" in fields else 1) * (h if "bias" in fields else 1)
    elements = max(b * h * max(s, sk) * d, cells)
    return flops <= share * MOST_FLOPS and elements <= math.sqrt(share) * MOST_ELEMENTS


def draw(seed: int, count: int, share: float = 1) -> list[RandomEntry]:
    """Lengths are drawn first, so the bound on the work, times `share`, thins out only the rest."""
    rng = random.Random(seed)
    longest = int(30_000 * math.sqrt(share))

    def length() -> int:
        drawn = _spread(rng, 17, longest)
        return max(64, drawn // 64 * 64) if rng.random() < 0.15 else drawn

    entries = []
    for _ in range(count):
        s = length()
        sk = length() if rng.random() < 0.25 else s
        while True:
            fields = {name: x for name, x in _draw_fields(rng, s, sk).items() if x}
            if _fits(fields, share):
                break
        entries.append(_entry("random", fields))
    return entries


def _entry(family: str, fields: dict[str, Any]) -> RandomEntry:
    shape = " ".join(name if x is True else f"{name}={x}" for name, x in fields.items())
    return RandomEntry(family, shape, shape)


def draw_sdpa_calls(seed: int, count: int, share: float = 1) -> list[RandomEntry]:
    """All three types, 1 to 16,384 queries and 16 to 65,536 keys, with at most one mask or bias."""
    rng = random.Random(seed)
    most_queries, most_keys = (int(n * math.sqrt(share)) for n in (16_384, 65_536))

    def draw_lengths() -> tuple[int, int]:
        kind = rng.random()
        if kind < 0.5:
            return (s := _spread(rng, 16, most_queries)), s
        s = 1 if kind < 0.7 else _spread(rng, 1, most_queries)
        return s, _spread(rng, 16, most_keys)

    entries: list[RandomEntry] = []
    while len(entries) < count:
        s, sk = draw_lengths()
        dtype = rng.choice(["bfloat16", "bfloat16", "float16", "float32"])
        masked: dict[str, Any] = {"mask": rng.choice(["padding", "padding", "documents"])}
        extra: dict[str, Any] = rng.choice(
            [{}, {}, {}, masked, masked | {"additive": True}, {"bias": True}]
            + 3 * [{"causal": True}] * (s == sk)
        )
        inference = s == 1 or rng.random() < 0.25
        for _ in range(100):
            drawn = _draw_fields(rng, s, sk)
            kept = ("b", "h", "hk", "s", "sk", "bhsd")
            fields: dict[str, Any] = {name: drawn.get(name) for name in kept}
            fields |= extra | {
                "d": rng.choice([16, 32, 48, 64, 64, 64, 80, 96, 128, 128, 128, 192, 256]),
                "dtype": dtype,
                "dropout": not inference and drawn["dropout"],
                "deterministic": rng.random() < 0.15,
                "inference": inference,
            }
            fields = {name: x for name, x in fields.items() if x}
            # Without a fused kernel, PyTorch stores the scores.
            plain = dtype == "float32" and "hk" in fields
            scores = plain * fields["b"] * fields["h"] * s * sk
            if _fits(fields, share / (4 if dtype == "float32" else 1)) and scores < MOST_ELEMENTS:
                entries.append(_entry("sdpa", fields))
                break
    return entries


def rehearse(workload: Workload, entry: Entry, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Runs every contender once. Returns those that take the shape, and what Rapt got wrong."""
    contenders, wrong = [], []
    for contender in names:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # SDPA explains a refusal before it raises.
                forward = workload.forward(contender)
                for call in workload.passes(forward).values():
                    call()
        except RuntimeError:
            if contender == "rapt" or (contender in ROUTES and "shortest" not in entry.shape):
                raise
            continue
        contenders.append(contender)
        if contender in ROUTES:
            wrong += [f"{contender}: {text}" for text in workload.check(contender, forward)]
    return contenders, wrong


@dataclass(frozen=True)
class Timing:
    shape: str
    kind: str  # "forward" or "training"
    route_us: dict[str, float]
    peer: str
    peer_us: float

    @property
    def ratio(self) -> float:
        """Of Rapt's slower route."""
        return self.peer_us / max(self.route_us.values())

    @property
    def is_clearly_slower(self) -> bool:
        return max(self.route_us.values()) > max(1.03 * self.peer_us, self.peer_us + 1)


def measure(
    workload: Workload, entry: Entry, device: torch.device, contenders: Sequence[str]
) -> list[Timing]:
    """One timing for each pass, or none if PyTorch has no fused kernel for the shape."""
    passes = {name: workload.passes(workload.forward(name)) for name in contenders}
    peers = [name for name in contenders if name not in ROUTES]
    routes = [name for name in contenders if name in ROUTES]
    timings = []
    for kind in passes[routes[0]] if peers else ():
        us = race({name: calls[kind] for name, calls in passes.items()}, device, pace=PACE)
        peer = min(peers, key=us.__getitem__)
        timings.append(Timing(entry.shape, kind, {x: us[x] for x in routes}, peer, us[peer]))
    return timings


def show(timings: Sequence[Timing]) -> None:
    print(f"{'ratio':>6} {'pass':9}{'rapt us':>9}{'as SDPA':>9}{'peer us':>9} {'peer':10}shape")
    for row in sorted(timings, key=lambda row: row.ratio):
        ours = "".join(f"{row.route_us[x]:9.1f}" if x in row.route_us else 9 * " " for x in ROUTES)
        print(f"{row.ratio:5.2f}x {row.kind:9}{ours}{row.peer_us:9.1f} {row.peer:10}{row.shape}")
    for kind in dict.fromkeys(row.kind for row in timings):
        ratios = [row.ratio for row in timings if row.kind == kind]
        print(
            f"{kind}: geometric mean {statistics.geometric_mean(ratios):.2f}x, "
            f"slower on {sum(ratio < 1 for ratio in ratios)} of {len(ratios)} shapes"
        )
    print(
        f"both: geometric mean {statistics.geometric_mean(row.ratio for row in timings):.2f}x, "
        f"{sum(row.is_clearly_slower for row in timings)} slower by over 3% and 1 us"
    )


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--count", type=int, help="shapes (default: 40, or 120 with --sdpa)")
    parser.add_argument("--sdpa", action="store_true", help="race the two SDPA functions")
    options = parser.parse_args(arguments)
    if options.count is None:
        options.count = 120 if options.sdpa else 40
    if options.count < 1:
        parser.error(f"--count is {options.count}, but must be at least 1")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    share = 1 if device.type == "cuda" else 1e-3
    entries = (draw_sdpa_calls if options.sdpa else draw)(options.seed, options.count, share)
    names = SDPA_RACE if options.sdpa else (*ROUTES, *PEERS[device.type])
    # Deterministic mode would refuse PyTorch's GEMMs, and charge both sides for filling tensors.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    print(report.machine(device), flush=True)
    precompile(entries, device)
    timings, failed = [], False
    for entry in entries:
        with _prepared(entry, device) as workload:
            contenders, wrong = rehearse(workload, entry, names)
            found = [] if wrong else measure(workload, entry, device, contenders)
        if wrong:
            failed = True
            print(f"Rapt is wrong on {entry.shape}:", *wrong, sep="\n  ")
        elif found:
            timings += found
        else:
            print(f"PyTorch has no fused kernel for {entry.shape}")
    show(timings)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
