"""The patterns that `functions.py` times. Each takes a device, and makes its tensors there."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, device


@dataclass
class Pattern:
    batch: int
    heads: int
    length: int
    head_size: int
    key_heads: int | None = None
    queries: int | None = None  # If it is given, the pattern is for inference.
    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    by_batch: bool = False  # Whether `mask_mod` reads b.
    by_head: bool = False
    learned: tuple[Tensor, ...] = ()
    blocks: Tensor | None = None  # (1, heads, query blocks, n): the key blocks that each sees.


Make = Callable[[device], Pattern]
PATTERNS: dict[str, Make] = {}
FAMILIES: dict[str, str] = {}  # Of each pattern.


def family(name: str) -> Callable[[Make], Make]:
    def add(make: Make) -> Make:
        key = make.__name__.replace("_", "-")
        PATTERNS[key], FAMILIES[key] = make, name
        return make

    return add


def spread(count: int, low: int, high: int) -> Tensor:
    """Integers that fill a range evenly in no order: multiples of the golden ratio."""
    fractions = torch.arange(1, count + 1, dtype=torch.float64) * 0.6180339887 % 1
    return (low + (high - low) * fractions).int()


def document_of_each_token(length: int, shortest: int, longest: int, on: device) -> Tensor:
    return (
        torch.repeat_interleave(spread(length // shortest, shortest, longest))[:length].int().to(on)
    )


def parameter(on: device, *shape: int) -> Tensor:
    return torch.randn(shape, device=on, requires_grad=True)


def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def is_near(i: Tensor, j: Tensor, extent: int, reach: int) -> Tensor:
    """Along one axis of a neighbourhood, which moves inwards at the edges."""
    return (i.clamp(reach, extent - 1 - reach) - j).abs() <= reach


def chosen_blocks(heads: int, blocks: int, chosen: int, on: device) -> Tensor:
    return torch.rand(1, heads, blocks, blocks, device=on).topk(chosen).indices.sort().values.int()


@family("score-fn")
def alibi_fn(on: device) -> Pattern:
    slope = torch.linspace(-0.5, -8, 16, device=on).exp2()
    return Pattern(
        4, 16, 4096, 128, score_mod=lambda x, b, h, i, j: x + slope[h] * (j - i), mask_mod=causal
    )


@family("score-fn")
def softcap_fn(on: device) -> Pattern:
    return Pattern(
        4, 16, 4096, 128, score_mod=lambda x, b, h, i, j: 30 * torch.tanh(x / 30), mask_mod=causal
    )


@family("learned-fn")
def distance_table(on: device) -> Pattern:
    table = parameter(on, 16, 257)

    def score(x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return x + table[h, (j - i).clamp(-128, 128) + 128]

    return Pattern(16, 16, 1024, 64, score_mod=score, learned=(table,))


@family("learned-fn")
def forget_gate(on: device) -> Pattern:
    gates = parameter(on, 4, 16, 4096), parameter(on, 4, 16, 4096)

    def score(x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return x + gates[0][b, h, i] - gates[1][b, h, j]

    return Pattern(4, 16, 4096, 64, score_mod=score, mask_mod=causal, learned=gates)


@family("learned-fn")
def graph_table(on: device) -> Pattern:
    table, hops = parameter(on, 16, 32), torch.randint(32, (64, 256, 256), device=on).int()

    def score(x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return x + table[h, hops[b, i, j]]

    return Pattern(64, 16, 256, 64, score_mod=score, learned=(table,))


@family("mask-fn")
def documents_64k(on: device) -> Pattern:
    document = document_of_each_token(65536, 128, 8192, on)

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (document[i] == document[j]) & (j <= i)

    return Pattern(1, 16, 65536, 128, key_heads=4, mask_mod=mask)


@family("mask-fn")
def documents_window(on: device) -> Pattern:
    document = document_of_each_token(49152, 64, 2048, on)

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (document[i] == document[j]) & (j <= i) & (i - j < 1024)

    return Pattern(1, 6, 49152, 128, mask_mod=mask)


@family("mask-fn")
def prefix_lm(on: device) -> Pattern:
    prefix = spread(8, 256, 3072).to(on)
    return Pattern(
        8, 16, 4096, 64, mask_mod=lambda b, h, i, j: (j <= i) | (j < prefix[b]), by_batch=True
    )


@family("mask-fn")
def block_diffusion(on: device) -> Pattern:
    """2,048 noisy tokens are followed by their clean copies. Both are in blocks of 32."""

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        own, other = i % 2048 // 32, j % 2048 // 32
        among_noisy = (i < 2048) & (j < 2048) & (own == other)
        return among_noisy | ((j >= 2048) & ((other < own) | ((i >= 2048) & (other == own))))

    return Pattern(4, 16, 4096, 128, mask_mod=mask)


@family("mask-fn")
def neighbourhood_2d(on: device) -> Pattern:
    """13 x 13 in an image of 128 x 128."""

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return is_near(i // 128, j // 128, 128, 6) & is_near(i % 128, j % 128, 128, 6)

    return Pattern(4, 8, 16384, 64, mask_mod=mask)


@family("mask-fn")
def global_local(on: device) -> Pattern:
    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return ((i - j).abs() <= 256) | (i < 64) | (j < 64)

    return Pattern(2, 12, 16384, 64, mask_mod=mask)


@family("blocks")
def blocks_128(on: device) -> Pattern:
    return Pattern(1, 8, 32768, 128, blocks=chosen_blocks(8, 256, 32, on))


@family("blocks")
def blocks_64(on: device) -> Pattern:
    return Pattern(1, 12, 24576, 128, blocks=chosen_blocks(12, 384, 48, on))


@family("untuned")
def dilated_window(on: device) -> Pattern:
    """Each head has a dilation of 1, 2, 4 or 8, and sees 256 keys."""

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        step = 1 << (h % 4)
        return (j <= i) & (i - j < 256 * step) & ((i - j) % step == 0)

    return Pattern(2, 12, 8192, 64, mask_mod=mask, by_head=True)


@family("untuned")
def tiled_video(on: device) -> Pattern:
    """7 x 11 x 11 in a video of 16 x 32 x 48, whose tokens are stored in tiles of 4 x 4 x 8."""

    def place(n: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tile, within = n // 128, n % 128
        return (
            tile // 48 * 4 + within // 32,
            tile // 6 % 8 * 4 + within // 8 % 4,
            tile % 6 * 8 + within % 8,
        )

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        (t, y, x), (key_t, key_y, key_x) = place(i), place(j)
        return is_near(t, key_t, 16, 3) & is_near(y, key_y, 32, 5) & is_near(x, key_x, 48, 5)

    return Pattern(1, 12, 24576, 128, mask_mod=mask)


@family("untuned")
def tree_decoding(on: device) -> Pattern:
    """A tree of 48 draft tokens follows each cache of up to 6,000 keys."""
    ancestors = torch.eye(48, dtype=torch.bool)
    for node in range(1, 48):
        ancestors[node] |= ancestors[(node - 1) // 3]
    ancestors, cached = ancestors.to(on), spread(16, 1000, 6000).to(on)

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        node = j - cached[b]
        return (node < 0) | ((node < 48) & ancestors[i, node.clamp(0, 47)])

    return Pattern(16, 32, 6144, 128, key_heads=8, queries=48, mask_mod=mask, by_batch=True)


@family("untuned")
def t5_buckets(on: device) -> Pattern:
    table = parameter(on, 32, 12)

    def score(x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        distance = (j - i).abs()
        # The half keeps each boundary away from an integer, where rounding would choose the side.
        far = 8 + (torch.log((distance.clamp(min=8) + 0.5) / 8) * (8 / math.log(16))).int()
        return (
            x
            + table[(j > i).int() * 16 + torch.where(distance < 8, distance, far.clamp(max=15)), h]
        )

    return Pattern(8, 12, 2048, 64, score_mod=score, learned=(table,))


@family("untuned")
def swin_table(on: device) -> Pattern:
    """Windows of 16 x 16, with a bias for each offset in two dimensions."""
    table = parameter(on, 8, 31, 31)

    def score(x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return x + table[h, i // 16 - j // 16 + 15, i % 16 - j % 16 + 15]

    return Pattern(128, 8, 256, 32, score_mod=score, learned=(table,))


@family("untuned")
def capped_window(on: device) -> Pattern:
    """Gemma 2's local layers."""

    def score(x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return 50 * torch.tanh(x / 50)

    return Pattern(
        1,
        16,
        8192,
        256,
        key_heads=8,
        score_mod=score,
        mask_mod=lambda b, h, i, j: (j <= i) & (i - j < 4096),
    )


@family("untuned")
def padded_chunks(on: device) -> Pattern:
    """Llama 4's chunks, which start after each sequence's left padding."""
    padding = spread(4, 0, 3000).to(on)

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        same_chunk = (i - padding[b]) // 2048 == (j - padding[b]) // 2048
        return same_chunk & (j <= i) & (j >= padding[b])

    return Pattern(4, 20, 10000, 128, key_heads=4, mask_mod=mask, by_batch=True)


@family("untuned")
def text_and_images(on: device) -> Pattern:
    """Causal, but the tokens of an image see each other. Every other run of tokens is an image."""
    run = document_of_each_token(4 * 6000, 100, 900, on).view(4, 6000)

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) | ((run[b, i] == run[b, j]) & (run[b, i] % 2 == 1))

    return Pattern(4, 16, 6000, 96, mask_mod=mask, by_batch=True)


@family("untuned")
def shared_prompt(on: device) -> Pattern:
    """Many answers follow one prompt of 1,500 tokens, as in reinforcement learning."""
    answer = document_of_each_token(20000, 200, 1800, on)

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & ((j < 1500) | (answer[i] == answer[j]))

    return Pattern(1, 28, 20000, 128, key_heads=4, mask_mod=mask)


@family("untuned")
def scaled_sinks(on: device) -> Pattern:
    """Four sink tokens and a window, with a learned temperature that grows with the position."""
    temperature = torch.full((16,), 0.2, device=on, requires_grad=True)

    def score(x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return x * (temperature[h] * torch.log(i + 2.0))

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & ((j < 4) | (i - j < 1020))

    return Pattern(2, 16, 12000, 128, score_mod=score, mask_mod=mask, learned=(temperature,))
