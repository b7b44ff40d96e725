"""Models how sharded attention scales, on one GPU.

It times all that one rank does in a causal training step, with transfers that take no time, and
adds the time for which links of a given bandwidth would keep that rank waiting.
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.distributed import _all_to_all
from rapt.distributed._ranks import Ranks, Transfer
from rapt.distributed._ring import Ring
from rapt.distributed._schedule import Geometry, Side

HEADS, KEY_HEADS, HEAD_SIZE = 32, 8, 128
HEAD_BYTES = 2 * HEAD_SIZE  # Of one token.
CASES = [(32768, 8), (131072, 8), (131072, 32), (1048576, 32)]  # Tokens and ranks.
TIMED_ALONE = 131072  # One GPU's time for more tokens is scaled from its time for these.


@functools.cache
def noise(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


class Unconnected(Ranks):
    """A rank in the middle of a group, for which everything has already arrived."""

    def __init__(self, count: int) -> None:
        self.rank, self.count = count // 2, count

    def all_to_all(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        return [x.contiguous() for x in stacks]

    def exchange(self, *, send: Sequence[Tensor], receive: Sequence[Any], **rest: Any) -> Transfer:
        incoming = [noise(*shape) for shape in receive]
        return Transfer([], [x.contiguous() for x in send], incoming, rest["like"].device)


def milliseconds(attend: Callable[..., Tensor], tokens: int) -> tuple[float, float]:
    """Forward and backward: the medians of three steps that follow a first."""
    shapes = [(1, tokens, heads, HEAD_SIZE) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
    inputs = [torch.randn_like(noise(*shape), requires_grad=True) for shape in shapes]
    steps = [[torch.cuda.Event(enable_timing=True) for _ in range(3)] for _ in range(4)]
    for start, middle, end in steps:
        start.record()
        out = attend(*inputs)
        middle.record()
        torch.autograd.grad(out, inputs, noise(*out.shape))
        end.record()
    torch.cuda.synchronize()
    forward, backward = ([x[i].elapsed_time(x[i + 1]) for x in steps[1:]] for i in (0, 1))
    return statistics.median(forward), statistics.median(backward)


@functools.cache
def alone(tokens: int) -> float:
    if tokens > TIMED_ALONE:
        return alone(TIMED_ALONE) * (tokens / TIMED_ALONE) ** 2
    return sum(milliseconds(functools.partial(rapt.attention, causal=True), tokens))


def ring(tokens: int, count: int, links: list[float]) -> list[float]:
    """A rank's time without transfers, and then with each link, of so many bytes a millisecond."""
    geometry = Geometry(count, Side(tokens), Side(tokens), q_offsets=(0,), right=0)
    attend = functools.partial(Ring(Unconnected(count), geometry, {}).attend, sinks=None)
    forward, backward = milliseconds(lambda *x: attend(*x)[0], tokens // count)

    def waiting(transfer: float) -> float:
        """A step hides the next keys, and in backward the last step's gradients too."""
        exposed = max(0, transfer - forward / count) + max(0, 2 * transfer - backward / count)
        return (count - 1) * exposed + transfer

    size = tokens // count * 2 * KEY_HEADS * HEAD_BYTES
    return [forward + backward + x for x in (0, *(waiting(size / link) for link in links))]


def all_to_all(tokens: int, count: int, links: list[float]) -> list[float]:
    """As `ring`. No transfer is hidden."""
    attend = functools.partial(_all_to_all.attend, Unconnected(count))
    work = sum(milliseconds(lambda *x: attend(x, {"causal": True}, ())[0], tokens // count))
    heads = 2 * HEADS + 2 * math.lcm(KEY_HEADS, count)
    size = 2 * tokens // count * heads * HEAD_BYTES * (count - 1) / count
    return [work, *(work + size / link for link in links)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--links", type=float, nargs="+", default=[450, 50], help="GB/s each way, for each GPU"
    )
    links = parser.parse_args().links
    if min(links) <= 0:
        parser.error(f"--links holds {min(links)}, but a bandwidth must be positive")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")

    titles = ["Tokens", "Ranks", "Strategy", "One GPU, ms", "One rank, ms"]
    print(*titles, *(f"Speed-up at {link:g} GB/s" for link in links), sep=" | ")
    for tokens, count in CASES:
        whole = alone(tokens)
        for strategy in (ring, all_to_all):
            work, *modelled = strategy(tokens, count, [link * 1e6 for link in links])
            figures = (f"{x:.1f}" for x in (whole, work, *(whole / time for time in modelled)))
            print(tokens, count, strategy.__name__, *figures, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
