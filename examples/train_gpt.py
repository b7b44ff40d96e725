"""Trains a small GPT on this project's source code, with Rapt and without.

The model is plain PyTorch. One copy gets `rapt.fuse` and runs under `rapt.enable()`. Both start
from the same weights and see the same batches, one step each in turn.
"""

import argparse
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange  # type: ignore[import-untyped]

import rapt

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


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).type_as(x)


class Attention(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.qkv = nn.Linear(size.width, 3 * size.width, bias=False)
        self.project = nn.Linear(size.width, size.width, bias=False)
        angles = torch.arange(size.context)[:, None] * torch.logspace(0, -4, HEAD_SIZE // 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x: Tensor) -> Tensor:
        packed = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE))
        q, k, v = (part.transpose(1, 2) for part in packed.unbind(2))
        q, k = rotate(q, self.cos, self.sin), rotate(k, self.cos, self.sin)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.project(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size.width
        self.first_norm, self.attention = RMSNorm(width), Attention(size)
        self.second_norm = RMSNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.first_norm(x))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class Trainer:
    def __init__(self, size: Size, device: str, steps: int) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Embedding(VOCABULARY, size.width),
            *(Block(size) for _ in range(size.layers)),
            RMSNorm(size.width),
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
    trainers = {name: Trainer(size, device, steps) for name in ("Rapt", "PyTorch")}
    print(rapt.fuse(trainers["Rapt"].model))
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(
        f"{size.layers} layers of width {size.width}, batches of {size.batch} x {size.context} "
        f"bytes out of {len(text):,}, on {where}"
    )

    windows = text.unfold(0, size.context + 1, 1)
    for _ in (bar := trange(steps, unit="step", mininterval=0.5)):
        tokens = windows[torch.randint(len(windows), (size.batch,))].to(device).long()
        with rapt.enable():
            trainers["Rapt"].step(tokens)
        trainers["PyTorch"].step(tokens)
        losses = {name: f"{x.recent_loss():.3f}" for name, x in trainers.items()}
        bar.set_postfix(losses, refresh=False)

    print(f"\n{'':10} {'first loss':>11} {'last loss':>11} {'median step':>12}")
    for name, x in trainers.items():
        milliseconds = 1e3 * statistics.median(x.seconds)
        print(f"{name:10} {x.losses[0]:11.4f} {x.recent_loss():11.4f} {milliseconds:9.1f} ms")


if __name__ == "__main__":
    main()
