"""Trains a small GPT on this project's source code, with Rapt's attention and with PyTorch's.

Both models start from the same weights and see the same batches, one step each in turn.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange  # type: ignore[import-untyped]

import rapt

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

HEAD_SIZE = 64
VOCABULARY = 256  # Bytes.


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    context: int
    batch: int
    learning_rate: float


SIZES = {
    "cpu": Size(layers=2, width=128, context=512, batch=3, learning_rate=3e-3),
    "cuda": Size(layers=4, width=256, context=4096, batch=8, learning_rate=1e-3),
}


def rapt_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return rapt.attention(q, k, v, causal=True)


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, size: Size, attention: Attention) -> None:
        super().__init__()
        width = size.width
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        angles = torch.arange(size.context)[:, None, None] * torch.logspace(0, -4, HEAD_SIZE // 2)
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], -1))
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], -1))

    def rotate(self, x: Tensor) -> Tensor:
        return x * self.cos.to(x.dtype) + x.roll(HEAD_SIZE // 2, -1) * self.sin.to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE)).unbind(2)
        x = x + self.project(self.attention(self.rotate(q), self.rotate(k), v).flatten(2))
        return x + self.mlp(x)


class Trainer:
    def __init__(self, size: Size, attention: Attention, device: str, steps: int) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Embedding(VOCABULARY, size.width),
            *(Block(size, attention) for _ in range(size.layers)),
            nn.LayerNorm(size.width),
            nn.Linear(size.width, VOCABULARY),
        ).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), size.learning_rate, fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / 20, 1 - step / steps)
        )
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, tokens: Tensor) -> None:
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            loss = F.cross_entropy(
                self.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
            )
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        self.losses.append(loss.item())  # Waits for the GPU.
        self.seconds.append(time.perf_counter() - start)

    def recent_loss(self) -> float:
        return statistics.mean(self.losses[-20:])


def project_source() -> Tensor:
    root = Path(__file__).resolve().parents[1]
    files = (path for folder in ("include", "src", "python") for path in (root / folder).rglob("*"))
    sources = sorted(x for x in files if x.suffix in (".hpp", ".cpp", ".cuh", ".cu", ".py"))
    return torch.frombuffer(bytearray().join(x.read_bytes() for x in sources), dtype=torch.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps is {steps}, but must be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    size, text = SIZES[device], project_source()
    trainers = {
        "Rapt": Trainer(size, rapt_attention, device, steps),
        "PyTorch": Trainer(size, pytorch_attention, device, steps),
    }
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(
        f"{size.layers} layers of width {size.width}, batches of {size.batch} x {size.context} "
        f"bytes out of {len(text):,}, on {where}"
    )

    windows = text.unfold(0, size.context + 1, 1)
    for _ in (bar := trange(steps, unit="step", mininterval=0.5)):
        tokens = windows[torch.randint(len(windows), (size.batch,))].to(device).long()
        for trainer in trainers.values():
            trainer.step(tokens)
        losses = {name: f"{x.recent_loss():.3f}" for name, x in trainers.items()}
        bar.set_postfix(losses, refresh=False)

    print(f"\n{'attention':10} {'first loss':>11} {'last loss':>11} {'median step':>12}")
    for name, x in trainers.items():
        milliseconds = 1e3 * statistics.median(x.seconds)
        print(f"{name:10} {x.losses[0]:11.4f} {x.recent_loss():11.4f} {milliseconds:9.1f} ms")


if __name__ == "__main__":
    main()
